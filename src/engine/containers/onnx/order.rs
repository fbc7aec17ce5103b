//! Puts a graph's nodes in an order in which they can run. ONNX asks for that, but ONNX Runtime
//! takes any order, so tools that edit graphs often leave another.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;

use super::model::Node;
use super::wire::damaged;
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;

/// Nodes that are in such an order stay as they are.
pub fn sorted(nodes: Vec<Arc<Node>>) -> Result<Vec<Arc<Node>>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for output in node.outputs.iter().filter(|name| !name.is_empty()) {
            if producers.insert(output.as_str(), index).is_some() {
                return Err(damaged(format!("two nodes compute `{}`", excerpt(output))));
            }
        }
    }
    let mut consumers = vec![Vec::new(); nodes.len()];
    let mut missing = vec![0usize; nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        for &producer in node.reads().into_iter().filter_map(|name| producers.get(name)) {
            consumers[producer].push(index);
            missing[index] += 1;
        }
    }
    let mut ready =
        BinaryHeap::from_iter((0..nodes.len()).filter(|&it| missing[it] == 0).map(Reverse));
    let mut ordered = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        ordered.push(nodes[index].clone());
        for &consumer in &consumers[index] {
            missing[consumer] -= 1;
            ready.extend((missing[consumer] == 0).then_some(Reverse(consumer)));
        }
    }
    match missing.iter().position(|&count| count > 0) {
        None => Ok(ordered),
        Some(index) => Err(damaged(format!(
            "the node `{}` waits for a value that depends on itself",
            excerpt(&nodes[index].name)
        ))),
    }
}
