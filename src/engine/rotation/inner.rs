//! Finds the values within a block that one matrix can change, and the next one change back.

use std::collections::HashMap;

use super::axes::stored_axis;
use super::stream::{Bases, Basis, Graph};
use crate::engine::math::{Binary, Unary};
use crate::engine::spec::{Op, Step, Value, WeightId};
use crate::engine::tensor::can_rotate;

pub struct InnerValues<'a> {
    graph: &'a Graph<'a>,
    /// Maps a value's id to the operations that read it.
    readers: HashMap<usize, Vec<&'a Op>>,
}

impl<'a> InnerValues<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut readers = HashMap::<_, Vec<_>>::new();
        for Step { op, .. } in &graph.steps {
            op.inputs().iter().for_each(|input| readers.entry(input.id).or_default().push(op));
        }
        Self { graph, readers }
    }

    /// Rotates attention's values head by head, which SpinQuant calls R2. Attention only sums the values
    /// of several tokens, so the rotation comes out of it unchanged. Attention with a gate, or whose
    /// values are only a part of a matrix's output, stays as it is.
    pub fn rotate_heads(&self, bases: &mut Bases) {
        for Step { op, output, .. } in &self.graph.steps {
            let Op::Attend { inputs, attention, .. } = op else { continue };
            let width = inputs.values.width / (inputs.keys.width / attention.head_dim);
            if can_rotate(width) && self.sole_reader(*output).is_some() {
                self.assign(bases, [inputs.values, *output], Basis::Heads { width });
            }
        }
    }

    /// Scales the neurons of gated networks, since each is linear in its row of the up projection. An
    /// expert sees too few tokens to tell which of its neurons are large.
    pub fn scale_neurons(&self, bases: &mut Bases) {
        for Step { op, output, .. } in &self.graph.steps {
            if let Op::Elementwise { other: Some((Binary::Multiply, values)), .. } = *op
                && values.width == output.width
                && let Some(site) = self.sole_reader(*output)
                && self.graph.spec.weights[site].expert.is_none()
            {
                self.assign(bases, [values, *output], Basis::Divided { site });
            }
        }
    }

    /// Gives a step's input and its output a basis, if a matrix can make the input in it.
    fn assign(&self, bases: &mut Bases, [input, output]: [Value; 2], basis: Basis) {
        let Some(mut values) = self.projected(input) else { return };
        values.push(output);
        if values.iter().all(|value| !bases.contains_key(&value.id)) {
            bases.extend(values.iter().map(|value| (value.id, basis)));
        }
    }

    /// Whether an axis of a weight, counted from its last, is a whole axis of the stored tensor.
    fn is_whole(&self, weight: WeightId, axis: usize) -> bool {
        stored_axis(&self.graph.spec.weights[weight], axis).is_some()
    }

    /// Returns the matrix that reads a value, if nothing else does.
    fn sole_reader(&self, value: Value) -> Option<WeightId> {
        match self.readers.get(&value.id)?[..] {
            [&Op::Linear { weight, .. }] if self.is_whole(weight, 0) => Some(weight),
            _ => None,
        }
    }

    /// Returns the value with all that it is the sum of, if those are outputs of matrices and biases
    /// that nothing else reads.
    fn projected(&self, value: Value) -> Option<Vec<Value>> {
        (self.readers[&value.id].len() == 1).then_some(())?;
        match *self.graph.producer(value)? {
            Op::Linear { weight, .. } if self.is_whole(weight, 1) => Some(vec![value]),
            Op::Load(bias) if self.graph.spec.weights[bias].is_bias && self.is_whole(bias, 0) => {
                Some(vec![value])
            }
            Op::Elementwise {
                input,
                function: Unary::Identity,
                other: Some((Binary::Add, term)),
            } if term.width == value.width => {
                Some([self.projected(input)?, self.projected(term)?, vec![value]].concat())
            }
            _ => None,
        }
    }
}
