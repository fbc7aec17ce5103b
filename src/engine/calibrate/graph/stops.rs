//! Finds where a graph has to stop for its weights to be calibrated.

use std::collections::HashMap;

use crate::engine::containers::onnx::Node;
use crate::engine::inference::Lifetimes;
use crate::engine::plan::{CalibratedMatrix, MAX_CALIBRATED_INPUTS};
use crate::engine::recipe::Action;
use crate::engine::targets::onnx::{Network, Use, Weight};

/// Some weights multiply one value.
pub struct Stop<'a> {
    /// The graph stops before the node at this position.
    pub position: usize,
    /// This is the first of the weights, and its node.
    pub weight: &'a Weight,
    pub node: &'a Node,
    /// The node's output is added to this value, as to a residual stream.
    pub residual: Option<&'a str>,
}

/// The stops are in the graph's order, and each has its entry in `matrices`.
#[derive(Default)]
pub struct Stops<'a> {
    pub(super) stops: Vec<Stop<'a>>,
    pub matrices: Vec<Vec<CalibratedMatrix>>,
}

/// A weight with several uses has no one set of inputs, and a grouped convolution has several matrices.
fn sole_node(weight: &Weight) -> Option<&Node> {
    let [site] = &weight.sites[..] else { return None };
    let is_dense = site.node.int("group").unwrap_or(1) == 1;
    let is_matrix = site.kind == Use::Product || (site.kind == Use::Convolution && is_dense);
    let fits = weight.matrix()[1] <= MAX_CALIBRATED_INPUTS;
    (is_matrix && fits && !site.is_nested && !weight.has_other_uses).then_some(&site.node)
}

/// Follows a product's output past its bias, to the value that it is then added to.
fn residual<'a>(network: &'a Network, lifetimes: &Lifetimes, node: &'a Node) -> Option<&'a str> {
    let mut output = node.outputs[0].as_str();
    loop {
        let sum = network.sole_reader(output).filter(|reader| reader.standard_op() == "Add")?;
        let other = sum.inputs.iter().find(|input| *input != output)?;
        if lifetimes.depends_on_inputs(other) {
            return Some(other);
        }
        output = &sum.outputs[0];
    }
}

impl<'a> Stops<'a> {
    pub fn new(network: &'a Network, actions: &[Action]) -> Self {
        let lifetimes = Lifetimes::new(&network.model);
        let mut weights = Vec::from_iter(network.weights.iter().enumerate());
        weights.retain(|&(index, _)| matches!(actions[index], Action::Quantize(_)));
        weights.sort_by_key(|(_, weight)| weight.position);
        let (mut found, mut by_input) = (Self::default(), HashMap::new());
        for (index, weight) in weights {
            let node =
                sole_node(weight).filter(|node| lifetimes.depends_on_inputs(&node.inputs[0]));
            let Some(node) = node else { continue };
            let is_product = weight.has(Use::Product);
            // Two convolutions of one value may take different patches of it.
            let key = (&node.inputs[0], weight.matrix()[1], (!is_product).then_some(index));
            let stop = *by_input.entry(key).or_insert(found.stops.len());
            if stop == found.stops.len() {
                let residual = residual(network, &lifetimes, node).filter(|_| is_product);
                found.stops.push(Stop { position: weight.position, weight, node, residual });
                found.matrices.push(Vec::new());
            }
            found.matrices[stop].push(CalibratedMatrix::whole(index, weight.matrix()));
        }
        found
    }
}
