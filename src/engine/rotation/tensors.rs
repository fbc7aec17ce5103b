//! Applies the changes of a model's weights to the tensors that store them.

use std::collections::HashMap;
use std::sync::Arc;

use super::axes::stored_axis;
use super::refusal;
use super::stream::{Basis, Change};
use crate::engine::base::error::Result;
use crate::engine::io::Floats;
use crate::engine::model::{Model, Random};
use crate::engine::scheme::FloatType;
use crate::engine::spec::Weight;
use crate::engine::tensor::{ComputedBands, Function, Rotation, Rotations, Tensor, Transform};

/// What happens to a stored tensor.
#[derive(Clone, Copy, PartialEq)]
enum Rewrite {
    Keep,
    Fill(f32),
    Rotate {
        /// The last axis comes first.
        axes: [Option<Basis>; 2],
        is_transposed: bool,
    },
}

impl Rewrite {
    /// Returns `None` if the weight is stored in a way that the change cannot be applied to.
    fn of(weight: &Weight, change: Change) -> Option<Self> {
        if change == Change::default() {
            return Some(Self::Keep);
        }
        if change.becomes_one {
            return match weight.place.steps[..] {
                [] => Some(Self::Fill(1.0)),
                [Transform::Map(Function::Add(term))] => Some(Self::Fill(1.0 - term)),
                _ => None,
            };
        }
        let mut axes = [None; 2];
        for (axis, basis) in [change.columns, change.rows].into_iter().enumerate() {
            if basis.is_some() {
                axes[stored_axis(weight, axis)?] = basis;
            }
        }
        let is_transposed = weight.place.steps.contains(&Transform::Transpose);
        Some(Self::Rotate { axes, is_transposed })
    }
}

/// Makes each basis's rotation once, for all the tensors that have it.
struct Bases<'a> {
    model: &'a Model,
    known: HashMap<Basis, Arc<Rotation>>,
}

impl Bases<'_> {
    fn rotation(&mut self, basis: Basis) -> Arc<Rotation> {
        if let Some(known) = self.known.get(&basis) {
            return known.clone();
        }
        let with_random_signs = |width: usize| {
            let mut random = Random::default();
            Rotation::new((0..width).map(|_| random.below(2) == 1))
        };
        let rotation = match basis {
            Basis::Heads { width } => with_random_signs(width),
            Basis::Stream { gains: None } => with_random_signs(self.model.spec().hidden),
            Basis::Stream { gains: Some(gains) } => {
                let plain = self.rotation(Basis::Stream { gains: None });
                plain.after_gains(self.model.weights[gains].clone())
            }
        };
        self.known.entry(basis).or_insert(Arc::new(rotation)).clone()
    }
}

/// `changes` has an entry for each of the model's weights, and its head has a tensor of its own. A tensor
/// that will be `cast` to another type is given in F32.
pub fn rewrite(
    tensors: &mut [Tensor],
    model: &Model,
    changes: &[Change],
    cast: Option<FloatType>,
) -> Result<()> {
    let spec = model.spec();
    let mut rewrites = HashMap::new();
    for (id, (weight, &change)) in spec.weights.iter().zip(changes).enumerate() {
        let name = if id == spec.head_weight() { &weight.name } else { &weight.place.tensor };
        let rewrite = Rewrite::of(weight, change);
        if rewrite.is_none_or(|it| *rewrites.entry(name).or_insert(it) != it) {
            return Err(refusal(format!("only a part of `{name}` would have to be rotated")));
        }
    }
    let mut bases = Bases { model, known: HashMap::new() };
    let bands = Arc::new(ComputedBands::default());
    for tensor in tensors.iter_mut().filter(|tensor| tensor.unwanted.is_none()) {
        // Two names for the same values may now stand for different ones.
        tensor.tied_to = None;
        match rewrites.get(&tensor.name) {
            None | Some(Rewrite::Keep) => {}
            Some(&Rewrite::Fill(value)) => {
                let values = Floats(vec![value; tensor.elements() as usize]);
                let filled = Tensor::of_floats(tensor.shape.clone(), values).cast_like(tensor)?;
                (tensor.dtype, tensor.storage) = (filled.dtype, filled.storage);
            }
            Some(&Rewrite::Rotate { axes, is_transposed }) => {
                let [columns, rows] = axes.map(|basis| basis.map(|it| bases.rotation(it)));
                let rotations = Rotations { rows, columns, is_read_by_columns: is_transposed };
                let widens = cast.is_some_and(|float| float.dtype() != tensor.dtype);
                *tensor = tensor.rotated(rotations, widens, &bands)?;
            }
        }
    }
    Ok(())
}
