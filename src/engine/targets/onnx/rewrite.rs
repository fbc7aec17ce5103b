//! Makes the quantized graph. Every value of the float graph that is still computed keeps its name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::convolutions::{self, Kernel, Ranges, Rounded};
use super::forms::Form;
use super::network::{Network, Use, Weight};
use super::stored::{RoundedRows, StoredWeight};
use crate::engine::base::error::Result;
use crate::engine::containers::onnx::fields::model::OPSET_IMPORT;
use crate::engine::containers::onnx::manifest::{Manifest, PREFIX, Step};
use crate::engine::containers::onnx::{
    Builder, Constant, Graph, MICROSOFT, Model, Names, Node, Value,
};
use crate::engine::io::{Content, Part, Piece};
use crate::engine::recipe::Action;

impl Network {
    /// Lists the convolutions that these `actions` have compute in integers.
    fn integer_convolutions(&self, actions: &[Action]) -> Vec<&Node> {
        let weights = self.weights.iter().zip(actions);
        let sites =
            weights.filter(|it| Form::of(it.1) == Form::Integers).flat_map(|it| &it.0.sites);
        sites.filter(|site| site.kind == Use::Convolution).map(|site| &*site.node).collect()
    }

    /// Lists the values whose ranges [`Self::rewrite`] needs.
    pub fn rounded_values(&self, actions: &[Action]) -> Vec<String> {
        convolutions::rounded_values(self, &self.integer_convolutions(actions))
            .into_iter()
            .collect()
    }

    /// Returns the model in which each weight has had its action. The data of those constants are
    /// parts of the plan's tensors.
    pub fn rewrite(&self, actions: &[Action], ranges: &Ranges) -> Result<Model> {
        let mut rewriter = Rewriter {
            network: self,
            actions,
            ranges,
            in_place: convolutions::rounded_in_place(self, &self.integer_convolutions(actions)),
            stored: HashMap::new(),
            sites: HashMap::new(),
            dropped: HashSet::new(),
            manifest: Manifest::default(),
        };
        let (mut model, names) = (Model::clone(&self.model), Names::new(PREFIX));
        model.graph.change_each(&mut |graph| {
            rewriter.graph(graph, &names);
            Ok(())
        })?;
        if !rewriter.stored.is_empty() {
            rewriter.manifest.add_to(&mut model);
        }
        let mut nodes = model.graph.with_nested().into_iter().flat_map(|graph| &graph.nodes);
        let uses_microsoft = nodes.any(|node| node.domain == MICROSOFT);
        drop(nodes);
        if uses_microsoft && model.rest.entry(OPSET_IMPORT, MICROSOFT).is_none() {
            model.rest.add_entry(OPSET_IMPORT, MICROSOFT, Value::Varint(1));
        }
        Ok(model)
    }
}

struct Rewriter<'a> {
    network: &'a Network,
    actions: &'a [Action],
    ranges: &'a Ranges,
    /// See [`convolutions::rounded_in_place`]. Only the main graph has any, and it is rewritten first.
    in_place: HashMap<String, String>,
    /// The keys are the weights' places in the plan.
    stored: HashMap<usize, StoredWeight>,
    /// These nodes, by their numbers, take the codes of a weight.
    sites: HashMap<usize, (usize, Use)>,
    /// These nodes passed on a float weight that is gone.
    dropped: HashSet<usize>,
    manifest: Manifest,
}

/// The nodes of one graph share what has been rounded in it.
#[derive(Default)]
struct RoundedValues {
    rows: HashMap<String, RoundedRows>,
    fixed: HashMap<String, Rounded>,
}

impl Rewriter<'_> {
    fn graph(&mut self, graph: &mut Graph, names: &Names) {
        let (constants, nodes) =
            (std::mem::take(&mut graph.constants), std::mem::take(&mut graph.nodes));
        let builder = &mut Builder::new(graph, names);
        constants.into_iter().for_each(|constant| self.constant(builder, constant));
        let mut in_place = std::mem::take(&mut self.in_place);
        let mut rounded = RoundedValues::default();
        for node in nodes {
            let output = node.outputs.first().cloned().unwrap_or_default();
            match self.sites.get(&node.number) {
                _ if self.dropped.contains(&node.number) => {}
                Some(&(index, Use::Convolution)) => {
                    self.convolution(builder, &node, index, &mut rounded)
                }
                Some(&(index, Use::Product)) => self.product(builder, &node, index, &mut rounded),
                Some(&(index, _)) => self.lookup(builder, &node, index),
                None => builder.graph.nodes.push(node),
            }
            if let Some(range) = in_place.remove(&output) {
                let exact = names.next();
                builder.finish_as(&exact);
                let mut pair = convolutions::round(builder, &exact, self.ranges.get(&range));
                builder.finish_as(&output);
                pair.value.clone_from(&output);
                rounded.fixed.insert(output.clone(), pair);
                self.manifest.values.insert(exact, output);
            }
        }
    }

    fn constant(&mut self, builder: &mut Builder, mut constant: Constant) {
        let Some(&index) = constant.label.as_ref().map(|label| &self.network.by_label[label])
        else {
            return builder.graph.constants.push(constant);
        };
        let (weight, action) = (&self.network.weights[index], &self.actions[index]);
        let Action::Quantize(recipe) = action else {
            let content = Content::Tensor(index, Part::Data);
            constant.data = Some(Piece { bytes: weight.tensor.plain_bytes(), content });
            return builder.graph.constants.push(constant);
        };
        let form = Form::of(action);
        let stored = StoredWeight::add(builder, &constant, (index, weight), (form, &recipe.layout));
        builder.graph.inputs.retain(|input| input.name != constant.name);
        let served = weight.sites.iter().filter(|site| form.serves(site.kind));
        self.sites.extend(served.map(|site| (site.node.number, (index, site.kind))));
        if needs_floats(weight, form) {
            stored.decode(builder, weight);
        } else {
            self.dropped.extend(&weight.aliases);
        }
        self.manifest.weights.insert(weight.tensor.name.clone(), stored.described.clone());
        self.stored.insert(index, stored);
    }

    /// Has the last node that was added compute `output` in place of the `original` product or lookup,
    /// and notes how to restore that.
    fn replace(&mut self, builder: &mut Builder, original: &Node, index: usize, output: &str) {
        let weight = &self.stored[&index].described;
        let is_lookup = original.op == "Gather";
        let mut steps = Vec::<Step>::new();
        let mut matrix = weight.name.clone();
        if weight.is_transposed == is_lookup {
            let transposed = format!("{output}:weight");
            steps.push(("Transpose".into(), vec![matrix], transposed.clone()));
            matrix = transposed;
        }
        steps.push(match is_lookup {
            true => ("Gather".into(), vec![matrix, original.inputs[1].clone()], output.into()),
            false => ("MatMul".into(), vec![original.inputs[0].clone(), matrix], output.into()),
        });
        let last = builder.finish_as(output);
        last.name = format!("{}:{}", last.name, original.name);
        last.rest = original.rest.clone();
        self.manifest.nodes.insert(last.name.clone(), steps);
    }

    fn lookup(&mut self, builder: &mut Builder, node: &Node, index: usize) {
        self.stored[&index].look_up(builder, &node.inputs[1]);
        self.replace(builder, node, index, &node.outputs[0]);
    }

    fn product(
        &mut self,
        builder: &mut Builder,
        node: &Node,
        index: usize,
        rounded: &mut RoundedValues,
    ) {
        let (stored, input, output) = (&self.stored[&index], &node.inputs[0], &node.outputs[0]);
        if stored.form == Form::Nibbles {
            stored.multiply_nibbles(builder, input);
        } else {
            let round = || RoundedRows::new(builder, input, self.network.model.opset());
            let rows = rounded.rows.entry(input.clone()).or_insert_with(round);
            stored.multiply_integers(builder, rows);
        }
        let Some(bias) = node.input(2) else { return self.replace(builder, node, index, output) };
        let product = format!("{output}:product");
        self.replace(builder, node, index, &product);
        let (name, outputs) = (node.name.clone(), vec![output.clone()]);
        builder.graph.nodes.push(Arc::new(Node {
            name,
            outputs,
            ..Node::new("Add", &[&product, bias])
        }));
    }

    fn convolution(
        &mut self,
        builder: &mut Builder,
        node: &Node,
        index: usize,
        rounded: &mut RoundedValues,
    ) {
        let (StoredWeight { codes, scales, described, .. }, input) =
            (&self.stored[&index], &node.inputs[0]);
        let round = || convolutions::round(builder, input, self.ranges.get(input));
        let pair = rounded.fixed.entry(input.clone()).or_insert_with(round);
        let kernel = Kernel { codes, scales, channels: described.rows, bias: node.input(2) };
        let inputs = kernel.inputs(builder, pair, self.network.model.opset());
        let originals = [input, &described.name].into_iter().chain(node.inputs.get(2));
        let replaced = inputs.iter().zip(originals).filter(|(added, original)| added != original);
        self.manifest
            .values
            .extend(replaced.map(|(added, original)| (added.clone(), original.clone())));
        builder.graph.nodes.push(Arc::new(Node { inputs, ..node.clone() }));
    }
}

fn needs_floats(weight: &Weight, form: Form) -> bool {
    weight.has_other_uses || !weight.sites.iter().all(|site| form.serves(site.kind))
}
