//! Finds out what a graph does with each of its tensors.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::engine::containers::onnx::{Graph, MICROSOFT, Model, Node};
use crate::engine::tensor::Tensor;

/// What a node does with a weight.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// The node's first input is multiplied by it.
    Product,
    /// The node takes rows of it, as from an embedding.
    Lookup,
    Convolution,
    /// The node has no form that takes codes, so it gets the decoded weight.
    Decoded,
}

pub struct Site {
    pub node: Arc<Node>,
    pub kind: Use,
    /// Whether the stored matrix has a column for each output, and not a row.
    is_transposed: bool,
    pub is_nested: bool,
}

pub struct Weight {
    pub tensor: Tensor,
    /// This is empty for a tensor that is no weight of any node.
    pub sites: Vec<Site>,
    /// Whether something reads it that is not among the sites.
    pub has_other_uses: bool,
    /// These nodes, by their numbers, only pass it on or transpose it.
    pub aliases: Vec<usize>,
    /// The first of the main graph's nodes that reads it, or that holds a graph which does, has
    /// this position. Aliases do not count.
    pub position: usize,
}

pub struct Network {
    pub model: Arc<Model>,
    /// These are in the plan's order.
    pub weights: Vec<Weight>,
    pub by_label: HashMap<String, usize>,
    /// Maps a value of the main graph to the node that reads it, if only one does and the graph
    /// does not return it.
    sole_readers: HashMap<String, Arc<Node>>,
}

impl Weight {
    pub fn is_transposed(&self) -> bool {
        self.sites.first().is_some_and(|site| site.is_transposed)
    }

    pub fn has(&self, kind: Use) -> bool {
        self.sites.iter().any(|site| site.kind == kind)
    }

    pub fn has_only(&self, kind: Use) -> bool {
        !self.has_other_uses && self.sites.iter().all(|site| site.kind == kind)
    }

    /// Returns how many of the leading axes count rows. A stack of matrices has more than one.
    pub fn row_axes(&self) -> usize {
        let is_kernel = self.sites.iter().any(|site| site.node.op.starts_with("Conv"));
        if is_kernel || self.has(Use::Lookup) { 1 } else { self.tensor.shape.len() - 1 }
    }

    /// Returns the shape of the matrix that is quantized, which has a row for each output.
    pub fn matrix(&self) -> [u64; 2] {
        let rows = self.tensor.shape[..self.row_axes()].iter().product();
        let cols = self.tensor.elements() / rows;
        if self.is_transposed() { [cols, rows] } else { [rows, cols] }
    }
}

impl Network {
    /// `tensors` are those that the model's constants name as their labels.
    pub fn new(model: Arc<Model>, tensors: Vec<Tensor>) -> Self {
        let by_label = tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
        let unused = |tensor| Weight {
            tensor,
            sites: Vec::new(),
            has_other_uses: false,
            aliases: Vec::new(),
            position: model.graph.nodes.len(),
        };
        let mut weights = Vec::from_iter(tensors.into_iter().map(unused));
        Survey { by_label: &by_label, weights: &mut weights, scopes: Vec::new() }
            .graph(&model.graph, None);
        for Weight { sites, .. } in &mut weights {
            // The codes are laid out one way, and a lookup cannot do without its own.
            sites.sort_by_key(|site| site.kind != Use::Lookup);
            let first = sites.first().map(|site| site.is_transposed);
            let others = sites.iter_mut().filter(|site| Some(site.is_transposed) != first);
            others.for_each(|site| site.kind = Use::Decoded);
        }
        Self { sole_readers: sole_readers(&model.graph), model, weights, by_label }
    }

    pub fn sole_reader(&self, value: &str) -> Option<&Node> {
        self.sole_readers.get(value).map(|node| &**node)
    }

    pub fn outputs(&self) -> Vec<String> {
        self.model.graph.outputs.iter().map(|output| output.name.clone()).collect()
    }

    pub fn returns(&self, value: &str) -> bool {
        self.model.graph.outputs.iter().any(|output| output.name == value)
    }
}

fn sole_readers(graph: &Graph) -> HashMap<String, Arc<Node>> {
    let mut shared = HashSet::<&str>::from_iter(graph.outputs.iter().map(|it| &*it.name));
    let mut readers = HashMap::new();
    for node in graph.nodes.iter().filter(|node| !node.outputs.is_empty()) {
        for value in node.reads() {
            shared.extend(readers.insert(value.to_owned(), node.clone()).map(|_| value));
        }
    }
    readers.retain(|value, _| !shared.contains(value.as_str()));
    readers
}

/// A value that is a weight, or that is made of its numbers.
#[derive(Clone, Copy)]
struct Alias {
    weight: usize,
    is_transposed: bool,
    /// True once a node has cut, reshaped or cast the weight, which takes its floats.
    is_rearranged: bool,
}

struct Survey<'a> {
    by_label: &'a HashMap<String, usize>,
    weights: &'a mut [Weight],
    /// The innermost graph is last. A name that maps to `None` hides the same name further out.
    scopes: Vec<HashMap<&'a str, Option<Alias>>>,
}

impl<'a> Survey<'a> {
    fn find(&self, value: &str) -> Option<Alias> {
        *self.scopes.iter().rev().find_map(|scope| scope.get(value))?
    }

    /// A nested graph has the position of the main graph's node that holds it.
    fn graph(&mut self, graph: &'a Graph, outer_position: Option<usize>) {
        let mut scope = HashMap::from_iter(graph.inputs.iter().map(|input| (&*input.name, None)));
        for constant in &graph.constants {
            let weight = constant.label.as_ref().map(|label| self.by_label[label]);
            scope.insert(
                &constant.name,
                weight.map(|weight| Alias { weight, is_transposed: false, is_rearranged: false }),
            );
        }
        self.scopes.push(scope);
        for (position, node) in graph.nodes.iter().enumerate() {
            let position = outer_position.unwrap_or(position);
            let alias = self.alias(node).or_else(|| {
                self.node(node, position, outer_position.is_some());
                self.rearranged(node)
            });
            let scope = self.scopes.last_mut().expect("it was pushed above");
            scope.extend(node.outputs.iter().map(|output| (output.as_str(), alias)));
        }
        for output in &graph.outputs {
            if let Some(Alias { weight, .. }) = self.find(&output.name) {
                let weight = &mut self.weights[weight];
                weight.has_other_uses = true;
                weight.position = weight.position.min(outer_position.unwrap_or(usize::MAX));
            }
        }
        self.scopes.pop();
    }

    fn alias(&mut self, node: &Node) -> Option<Alias> {
        let source = self.find(node.input(0)?).filter(|source| !source.is_rearranged)?;
        let weight = &mut self.weights[source.weight];
        let swaps =
            weight.tensor.shape.len() == 2 && node.ints("perm").is_none_or(|it| it == [1, 0]);
        let is_transposed = match node.standard_op() {
            "Identity" => source.is_transposed,
            "Transpose" if swaps => !source.is_transposed,
            _ => return None,
        };
        weight.aliases.push(node.number);
        Some(Alias { is_transposed, ..source })
    }

    fn rearranged(&self, node: &Node) -> Option<Alias> {
        const OPS: [&str; 9] = [
            "Cast",
            "Concat",
            "Identity",
            "Reshape",
            "Slice",
            "Split",
            "Squeeze",
            "Transpose",
            "Unsqueeze",
        ];
        let source = self.find(node.input(0)?).filter(|_| OPS.contains(&node.standard_op()))?;
        let is_matrix = self.weights[source.weight].tensor.shape.len() > 1;
        is_matrix.then_some(Alias { is_transposed: false, is_rearranged: true, ..source })
    }

    fn node(&mut self, node: &'a Arc<Node>, position: usize, is_nested: bool) {
        for (slot, input) in node.inputs.iter().enumerate() {
            let Some(alias) = self.find(input) else { continue };
            let weight = &mut self.weights[alias.weight];
            weight.position = weight.position.min(position);
            let found = match alias.is_rearranged {
                true => {
                    use_of(node, slot, 2).or(use_of(node, slot, 3)).map(|_| (Use::Decoded, false))
                }
                false => use_of(node, slot, weight.tensor.shape.len()),
            };
            match found.filter(|_| node.outputs.iter().any(|output| !output.is_empty())) {
                Some((kind, has_columns)) => {
                    let is_transposed = has_columns != alias.is_transposed;
                    weight.sites.push(Site { node: node.clone(), kind, is_transposed, is_nested });
                }
                None => weight.has_other_uses = true,
            }
        }
        node.graphs().for_each(|graph| self.graph(graph, Some(position)));
    }
}

/// Says what a node does with the tensor in an input `slot`, and whether that has a column for
/// each output. Returns `None` if the tensor is not a weight there.
fn use_of(node: &Node, slot: usize, rank: usize) -> Option<(Use, bool)> {
    let is_set = |name| node.int(name).is_some_and(|value| value != 0);
    let is_scaled =
        ["alpha", "beta"].iter().any(|name| node.float(name).is_some_and(|it| it != 1.0));
    let has_both = node.input(0).is_some() && node.input(1).is_some();
    Some(match (&*node.domain, &*node.op, slot, rank) {
        _ if !has_both => return None,
        ("", "MatMul", 1, 2) => (Use::Product, true),
        ("", "Gemm", 1, 2) if is_scaled || is_set("transA") => (Use::Decoded, !is_set("transB")),
        ("", "Gemm", 1, 2) => (Use::Product, !is_set("transB")),
        ("", "Gather", 0, 2) if !is_set("axis") => (Use::Lookup, false),
        ("", "Conv", 1, 3..) => (Use::Convolution, false),
        ("", "MatMul" | "ConvTranspose", 1, 3..) | ("", "LSTM" | "GRU" | "RNN", 1 | 2, 3) => {
            (Use::Decoded, false)
        }
        (MICROSOFT, "Attention", 1, 2) => (Use::Decoded, true),
        (MICROSOFT, "FusedMatMul" | "FusedGemm", 1, 2) => (Use::Decoded, !is_set("transB")),
        (MICROSOFT, "EmbedLayerNormalization", 2..=4, 2) => (Use::Decoded, false),
        _ => return None,
    })
}
