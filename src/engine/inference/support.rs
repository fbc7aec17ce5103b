//! Finds the operators of a graph that the embedded runtime lacks.

use std::collections::BTreeSet;
use std::sync::Arc;

use rten::{LoadErrorKind, ModelOptions};

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::containers::onnx::fields::model::OPSET_IMPORT;
use crate::engine::containers::onnx::{self, Graph, Message, Model, Node, Value};
use crate::engine::io::{Content, SourceExt};

/// So many different kinds of node are tried. A released model has under a hundred.
const MAX_KINDS: usize = 10_000;
/// The runtime has these. They hold graphs or tensors, so they are not tried.
const CONTAINERS: [&str; 4] = ["Constant", "ConstantOfShape", "If", "Loop"];

fn is_random(node: &Node) -> bool {
    node.op.starts_with("Random") || ["Bernoulli", "Multinomial"].contains(&node.standard_op())
}

/// Has the runtime read each kind of node, with its attributes. Nothing is run.
pub fn check_operators(model: &Model) -> Result<()> {
    let mut options = ModelOptions::with_all_ops();
    options.enable_optimization(false);
    let (mut tried, mut problems) = (BTreeSet::new(), BTreeSet::new());
    for node in model.graph.with_nested().into_iter().flat_map(|graph| &graph.nodes) {
        let name = if node.domain.is_empty() {
            node.op.clone()
        } else {
            format!("{}.{}", node.domain, node.op)
        };
        if is_random(node) {
            return Err(Fault::UnsupportedOperator.because(format!(
                "the graph draws random numbers with `{}`, so two runs cannot be compared; export its \
                 deterministic form, or quantize without `samples`",
                names::excerpt(&name)
            )));
        } else if CONTAINERS.contains(&node.standard_op()) || tried.len() == MAX_KINDS {
            continue;
        }
        let alone = alone(model, node)?;
        if tried.insert(alone.clone())
            && let Err(error) = options.load(alone)
            && error.kind() == LoadErrorKind::OperatorInvalid
        {
            let detail = error.to_string();
            problems.insert(if detail.contains("not enabled") {
                name
            } else {
                format!("{name} ({detail})")
            });
        }
    }
    if problems.is_empty() {
        return Ok(());
    }
    Err(Fault::UnsupportedOperator.because(format!(
        "quantd cannot run the operators {}; quantize without `samples`, which needs none of them",
        names::list(&Vec::from_iter(problems))
    )))
}

/// Returns a model of just this node, without its names and any graph or tensor that it holds.
fn alone(model: &Model, node: &Node) -> Result<Vec<u8>> {
    let is_plain = |field: &(u32, Value)| {
        !matches!(field.1, Value::Graph(_) | Value::Tensor(_) | Value::Message(_))
    };
    let attributes =
        node.attributes.iter().filter(|it| it.0.iter().all(is_plain)).cloned().collect();
    let unnamed = |names: &[String]| vec![String::new(); names.len()];
    let (inputs, outputs) = (unnamed(&node.inputs), unnamed(&node.outputs));
    let node =
        Node { attributes, inputs, outputs, ..Node::new(&node.op, &[]).in_domain(&node.domain) };
    let rest = Message(
        model.rest.all(OPSET_IMPORT).map(|import| (OPSET_IMPORT, import.clone())).collect(),
    );
    let graph = Graph { nodes: vec![Arc::new(node)], ..Graph::default() };
    let mut bytes = Vec::new();
    for piece in onnx::assemble(&Model { ir_version: model.ir_version, graph, rest }, None).model {
        if let Content::Fixed(source) = piece.content {
            bytes.extend(source.read_up_to(0, piece.bytes)?);
        }
    }
    Ok(bytes)
}
