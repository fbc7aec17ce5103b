//! Which rows of the planned tensors multiply each of the model's inputs.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::PlannedModel;
use crate::engine::recipe::{Action, Order, PlannedTensor};
use crate::engine::spec::WeightId;
use crate::engine::tensor::Transform;

/// A whole tensor, or one expert of a stack.
pub struct Reader {
    /// Its place in the plan.
    pub tensor: usize,
    /// Counted through all axes but the last.
    pub rows: Range<u64>,
    pub columns: Columns,
}

/// How a stored matrix's columns relate to the input's.
#[derive(PartialEq)]
pub enum Columns {
    Same,
    /// For each of the input's columns, the stored one.
    Permuted(Arc<[u32]>),
    /// The input's columns are the stored rows.
    Transposed,
}

impl Columns {
    /// `steps` make a weight of a tensor of this shape.
    pub fn of(steps: &[Transform], shape: &[u64]) -> Self {
        let mut shape = shape.to_vec();
        for step in steps {
            match step {
                Transform::Transpose => return Self::Transposed,
                Transform::Permute { axis, order } if axis + 1 == shape.len() => {
                    return Self::Permuted(order.clone());
                }
                _ => shape = step.shape_after(&shape),
            }
        }
        Self::Same
    }

    pub fn of_input(&self, column: u32) -> u32 {
        match self {
            Self::Permuted(stored) => stored[column as usize],
            Self::Same | Self::Transposed => column,
        }
    }

    /// A figure for each stored column, from one for each of the input's. Empty if transposed.
    pub fn stored(&self, figures: &[f32]) -> Vec<f32> {
        if *self == Self::Transposed {
            return Vec::new();
        }
        let mut stored = figures.to_vec();
        (0..)
            .zip(figures)
            .for_each(|(column, &figure)| stored[self.of_input(column) as usize] = figure);
        stored
    }
}

impl PlannedModel {
    /// For each of the spec's inputs, its readers whose scales the plan would search.
    pub fn readers(&self, tensors: &[PlannedTensor]) -> Vec<Vec<Reader>> {
        let mut seen = HashSet::new();
        let mut of_input = |weights: &[WeightId]| {
            let readers = weights.iter().filter_map(|&weight| self.reader(weight, tensors));
            readers.filter(|reader| seen.insert((reader.tensor, reader.rows.start))).collect()
        };
        self.original.spec().inputs.iter().map(|input| of_input(&input.readers)).collect()
    }

    /// `None` if the weight is not searched, or if its blocks straddle the matrices of a stack.
    pub(super) fn reader(&self, weight: WeightId, tensors: &[PlannedTensor]) -> Option<Reader> {
        let stored = &self.stored[weight];
        let PlannedTensor { tensor, action, .. } = &tensors[stored.index];
        let cols = tensor.shape[tensor.shape.len() - 1];
        let height = tensor.shape[tensor.shape.len() - 2];
        match action {
            Action::Blocks(_) => {}
            Action::Quantize(recipe) if recipe.method.search => {
                let Order::Tiles(tiles) = Order::of(&recipe.layout)? else { return None };
                let is_aligned = tiles.rows == height || height.is_multiple_of(tiles.block_rows);
                (tiles.cols == cols && is_aligned).then_some(())?;
            }
            _ => return None,
        }
        let rows = match stored.place.steps.first() {
            Some(Transform::Index(slot)) => slot * height..(slot + 1) * height,
            _ => 0..tensor.elements() / cols,
        };
        Some(Reader {
            tensor: stored.index,
            rows,
            columns: Columns::of(&stored.place.steps, &tensor.shape),
        })
    }
}
