//! Applies the changes of a model's weights to the tensors that store them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::axes::stored_axis;
use super::refusal;
use super::smoothing::Site;
use super::stream::{Basis, Change};
use crate::engine::base::error::Result;
use crate::engine::io::Floats;
use crate::engine::model::{Model, Random};
use crate::engine::scheme::FloatType;
use crate::engine::spec::{Weight, WeightId};
use crate::engine::tensor::{
    AxisChange, ComputedBands, Function, MatrixChange, Rotation, Tensor, Transform,
};

/// What happens to a stored tensor.
#[derive(Clone, Copy, PartialEq)]
enum Rewrite {
    Keep,
    /// The model adds `offset` to the stored gains, and their norm's output is to have the `basis`.
    Gains {
        offset: f32,
        basis: Basis,
    },
    Matrices {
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
        if let Some(basis) = change.normalized {
            return match weight.place.steps[..] {
                [] => Some(Self::Gains { offset: 0.0, basis }),
                [Transform::Map(Function::Add(offset))] => Some(Self::Gains { offset, basis }),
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
        Some(Self::Matrices { axes, is_transposed })
    }
}

/// Makes what each basis needs once, for all the tensors that have it.
struct AxisChanges<'a> {
    model: &'a Model,
    rotations: HashMap<Basis, Arc<Rotation>>,
    sites: BTreeMap<WeightId, Site>,
}

impl AxisChanges<'_> {
    fn site(&mut self, site: WeightId) -> &mut Site {
        let width = self.model.spec().weights[site].columns();
        self.sites.entry(site).or_insert_with(|| Site::new(width))
    }

    fn with_random_signs(&mut self, basis: Basis, width: usize) -> Arc<Rotation> {
        let mut random = Random::default();
        let draw = || Arc::new(Rotation::new((0..width).map(|_| random.below(2) == 1)));
        self.rotations.entry(basis).or_insert_with(draw).clone()
    }

    fn of(&mut self, basis: Basis) -> AxisChange {
        let model = self.model;
        match basis {
            Basis::Heads { width } => AxisChange::Rotate(self.with_random_signs(basis, width)),
            Basis::Stream { gains } => {
                let plain = self.with_random_signs(Basis::STREAM, model.spec().hidden);
                AxisChange::Rotate(gains.map_or(plain.clone(), |gains| {
                    let fold = || Arc::new(plain.after_gains(model.weights[gains].clone()));
                    self.rotations.entry(basis).or_insert_with(fold).clone()
                }))
            }
            Basis::Divided { site } => AxisChange::Scale(self.site(site).inverses.tensor().into()),
            Basis::Multiplied { site } => AxisChange::Scale(self.site(site).scales.tensor().into()),
        }
    }

    fn gains(&mut self, stored: &Tensor, offset: f32, basis: Basis) -> Tensor {
        if let Basis::Divided { site } = basis {
            let float = FloatType::for_reading(stored.dtype).unwrap_or(FloatType::F32);
            return self.site(site).divide_gains(site, offset, float);
        }
        let ones = Floats(vec![1.0 - offset; stored.elements() as usize]);
        Tensor::of_floats(stored.shape.clone(), ones)
    }
}

/// `changes` has an entry for each of the model's weights. A matrix that will be `cast` to another type
/// is given in F32. Returns the inputs whose scales have to be measured before any tensor is read.
pub fn rewrite(
    tensors: &mut [Tensor],
    model: &Model,
    changes: &[Change],
    cast: Option<FloatType>,
) -> Result<Vec<Site>> {
    let spec = model.spec();
    let mut made = AxisChanges { model, rotations: HashMap::new(), sites: BTreeMap::new() };
    let mut rewrites = HashMap::new();
    for (id, (weight, &change)) in spec.weights.iter().zip(changes).enumerate() {
        // A head that changes has got a tensor of its own.
        let name = if id == spec.head_weight() { &weight.name } else { &weight.place.tensor };
        let rewrite = Rewrite::of(weight, change);
        if rewrite.is_none_or(|it| *rewrites.entry(name).or_insert(it) != it) {
            return Err(refusal(format!("only a part of `{name}` would have to be rotated")));
        }
        if let Some(Basis::Multiplied { site }) = change.columns {
            made.site(site).readers.push(id);
        }
    }
    let is_changed = |name: &String| rewrites.get(name).is_some_and(|it| *it != Rewrite::Keep);
    let bands = Arc::new(ComputedBands::default());
    for tensor in tensors.iter_mut().filter(|tensor| tensor.unwanted.is_none()) {
        tensor.tied_to.take_if(|first| is_changed(first) || is_changed(&tensor.name));
        match rewrites.get(&tensor.name) {
            None | Some(Rewrite::Keep) => {}
            Some(&Rewrite::Gains { offset, basis }) => {
                let gains = made.gains(tensor, offset, basis).cast_like(tensor)?;
                (tensor.dtype, tensor.storage) = (gains.dtype, gains.storage);
            }
            Some(&Rewrite::Matrices { axes, is_transposed }) => {
                let [columns, rows] = axes.map(|basis| basis.map(|it| made.of(it)));
                let change = MatrixChange { rows, columns, is_read_by_columns: is_transposed };
                let widens = cast.is_some_and(|float| float.dtype() != tensor.dtype);
                *tensor = tensor.rotated(change, widens, &bands)?;
            }
        }
    }
    Ok(made.sites.into_values().collect())
}
