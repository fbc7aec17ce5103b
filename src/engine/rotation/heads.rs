//! Finds where attention's values can be rotated head by head, which SpinQuant calls R2.
//!
//! Attention only sums the values of several tokens, so a rotation of them comes out of it unchanged,
//! and the output projection undoes it. That projection's input then has fewer outliers.

use std::collections::HashMap;

use super::axes::stored_axis;
use super::stream::{Basis, Graph};
use crate::engine::math::{Binary, Unary};
use crate::engine::spec::{Op, Step, Value, WeightId};
use crate::engine::tensor::can_rotate;

type Readers<'a> = HashMap<usize, Vec<&'a Op>>;

/// Adds a basis for the values that can have one. Attention with a gate, or whose values are only a
/// part of a matrix's output, stays as it is.
pub fn add_bases(graph: &Graph, bases: &mut HashMap<usize, Basis>) {
    let mut readers = Readers::new();
    for Step { op, .. } in &graph.steps {
        op.inputs().iter().for_each(|input| readers.entry(input.id).or_default().push(op));
    }
    for Step { op, output, .. } in &graph.steps {
        let Op::Attend { inputs, attention, .. } = op else { continue };
        let width = inputs.values.width / (inputs.keys.width / attention.head_dim);
        let undoes =
            |op: &&Op| matches!(op, Op::Linear { weight, .. } if is_whole(graph, *weight, 0));
        let is_undone = readers.get(&output.id).is_some_and(|all| all.iter().all(undoes));
        let values = projected(graph, &readers, inputs.values);
        if let Some(values) = values.filter(|_| is_undone && can_rotate(width)) {
            let all = values.into_iter().chain([*output]);
            bases.extend(all.map(|value| (value.id, Basis::Heads { width })));
        }
    }
}

/// Whether an axis of a weight, counted from its last, is a whole axis of the stored tensor.
fn is_whole(graph: &Graph, weight: WeightId, axis: usize) -> bool {
    stored_axis(&graph.spec.weights[weight], axis).is_some()
}

/// Returns the value with all that it is the sum of, if those are outputs of matrices and biases that
/// nothing else reads.
fn projected(graph: &Graph, readers: &Readers, value: Value) -> Option<Vec<Value>> {
    (readers[&value.id].len() == 1).then_some(())?;
    match *graph.producer(value)? {
        Op::Linear { weight, .. } if is_whole(graph, weight, 1) => Some(vec![value]),
        Op::Load(bias) if is_whole(graph, bias, 0) => Some(vec![value]),
        Op::Elementwise { input, function: Unary::Identity, other: Some((Binary::Add, term)) }
            if term.width == value.width =>
        {
            let terms = [projected(graph, readers, input)?, projected(graph, readers, term)?];
            Some([&terms.concat()[..], &[value]].concat())
        }
        _ => None,
    }
}
