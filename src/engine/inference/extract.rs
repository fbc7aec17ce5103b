//! Cuts a graph into parts that run one after the other.

use std::collections::{BTreeSet, HashMap};

use super::array::Values;
use crate::engine::containers::onnx::fields::graph::NAME;
use crate::engine::containers::onnx::{Graph, Message, Model, Value, ValueInfo};

/// Returns the model that computes the `wanted` values from those that are `given`, with only the
/// nodes, constants and inputs that this takes.
pub fn extract(model: &Model, given: &Values, wanted: &[&str]) -> Model {
    let mut needed = BTreeSet::from_iter(wanted.iter().copied());
    let mut nodes = Vec::new();
    for node in model.graph.nodes.iter().rev() {
        let is_missing =
            |output: &String| needed.contains(output.as_str()) && !given.contains_key(output);
        if node.outputs.iter().any(is_missing) {
            needed.extend(node.reads());
            nodes.push(node.clone());
        }
    }
    nodes.reverse();
    let constants = model.graph.constants.iter().filter(|it| needed.contains(it.name.as_str()));
    let constants = constants.cloned().collect();
    for output in nodes.iter().flat_map(|node| &node.outputs) {
        needed.remove(output.as_str());
    }
    let inputs = needed.iter().filter(|name| given.contains_key(**name));
    let graph = Graph {
        inputs: inputs.map(|name| ValueInfo::untyped(name)).collect(),
        outputs: wanted.iter().map(|name| ValueInfo::untyped(name)).collect(),
        nodes,
        constants,
        rest: Message(vec![(NAME, Value::text("part"))]),
    };
    Model { graph, ir_version: model.ir_version, rest: model.rest.clone() }
}

/// Knows for how long the graph needs each value that depends on its inputs.
pub struct Lifetimes<'a> {
    /// A value exists before the node at the first position, and is last read at the second.
    spans: HashMap<&'a str, [usize; 2]>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(model: &'a Model) -> Self {
        let nodes = &model.graph.nodes;
        let mut spans: HashMap<_, _> =
            model.required_inputs().map(|it| (&*it.name, [0, 0])).collect();
        for (position, node) in nodes.iter().enumerate() {
            let read = node
                .reads()
                .into_iter()
                .filter_map(|name| spans.get_mut(name).map(|it| it[1] = position));
            if read.count() > 0 {
                let outputs = node.outputs.iter().filter(|name| !name.is_empty());
                spans.extend(outputs.map(|name| (name.as_str(), [position + 1, position])));
            }
        }
        for output in &model.graph.outputs {
            spans.entry(&output.name).and_modify(|span| span[1] = nodes.len());
        }
        // Only tensors can wait between two parts, so a sequence is made again from its inputs.
        let is_sequence = |op: &str| {
            op == "SplitToSequence"
                || (op.starts_with("Sequence") && !["SequenceAt", "SequenceLength"].contains(&op))
        };
        for node in nodes.iter().rev().filter(|node| is_sequence(node.standard_op())) {
            let last = node
                .outputs
                .iter()
                .filter_map(|name| spans.remove(name.as_str()))
                .map(|it| it[1])
                .max();
            for name in node.reads() {
                spans.entry(name).and_modify(|span| span[1] = span[1].max(last.unwrap_or(0)));
            }
        }
        Self { spans }
    }

    pub fn depends_on_inputs(&self, value: &str) -> bool {
        self.spans.contains_key(value)
    }

    /// Lists the values that the nodes from `position` on need of those before it.
    pub fn live_at(&self, position: usize) -> Vec<String> {
        let live =
            self.spans.iter().filter(|(_, [first, last])| (*first..=*last).contains(&position));
        BTreeSet::from_iter(live.map(|(name, _)| (*name).to_owned())).into_iter().collect()
    }
}
