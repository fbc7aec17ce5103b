//! Parts the factors of a layer's experts into each expert's own. There are three ways to save them:
//!
//! - A module for each expert and projection, as transformers 4 had them.
//! - A module for each projection, with factors that have an axis of experts, as in mlx-lm and
//!   Tinker. Tinker's experts share a factor whose axis has one entry.
//! - PEFT's `target_parameters`: a wrapper around the experts' module for each stack, the first
//!   parameter innermost. `a` is `[experts * rank, inputs]`, and `b` is `[outputs, rank * experts]`.

use super::experts::{AdaptedExperts, Projection};
use super::parts::Factors;
use super::updates::{Updater, transposed};
use super::weights::Rows;
use super::{mismatch, unsupported};
use crate::engine::base::error::{Error, Result};
use crate::engine::base::names::excerpt;
use crate::engine::tensor::{Tensor, Transform};

/// They are in the order in which a module of experts has them.
const PARAMETERS: [&str; 5] =
    ["gate_up_proj", "up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"];
/// Some earlier versions of PEFT took the stack's outputs for its inputs.
const FIRST_WITH_TRUE_INPUTS: (u64, u64) = (0, 20);

/// Caches the module of experts that was looked up last, since its factors come one after another.
#[derive(Default)]
pub struct ExpertUpdater(Option<(String, Option<AdaptedExperts>)>);

fn shape_mismatch(target: &str, [a, b]: [&Tensor; 2]) -> Error {
    let target = excerpt(target);
    mismatch(format!(
        "its factors of {:?} and {:?} do not fit the experts of `{target}`",
        b.shape, a.shape
    ))
}

impl ExpertUpdater {
    fn experts(
        &mut self,
        updater: &mut Updater<'_>,
        module: &str,
    ) -> Result<Option<&AdaptedExperts>> {
        if self.0.as_ref().is_none_or(|(last, _)| last != module) {
            self.0 = Some((module.to_owned(), AdaptedExperts::find(updater.weights, module)?));
        }
        Ok(self.0.as_ref().and_then(|(_, experts)| experts.as_ref()))
    }

    /// Returns false if the module is no expert's, or the base stores it as the adapter names it.
    pub fn apply(
        &mut self,
        updater: &mut Updater<'_>,
        module: &str,
        wrappers: &[Factors],
    ) -> Result<bool> {
        let (parent, last) = module.rsplit_once('.').unwrap_or_default();
        let (Some(projection), [factors]) = (Projection::named(last), wrappers) else {
            let Some(experts) = self.experts(updater, module)? else { return Ok(false) };
            return by_parameter(updater, experts, module, wrappers).map(|()| true);
        };
        let [a, _] = factors.pair(module)?;
        let numbered =
            parent.rsplit_once('.').and_then(|(it, at)| Some((it, at.parse::<u64>().ok()?)));
        match numbered {
            // Tinker saves empty factors for the gate that some experts lack.
            None if last == "w3"
                && a.elements() == 0
                && self.experts(updater, parent)?.is_some() =>
            {
                Ok(true)
            }
            Some((parent, expert))
                if updater.weights.find(&format!("{module}.weight")).is_none() =>
            {
                let found = self.experts(updater, parent)?.filter(|experts| expert < experts.count);
                let Some(experts) = found else { return Ok(false) };
                update_expert(updater, experts, module, projection, expert, factors).map(|()| true)
            }
            None if a.shape.len() == 3 => {
                let Some(experts) = self.experts(updater, parent)? else { return Ok(false) };
                by_projection(updater, experts, module, projection, factors).map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

fn update_expert(
    updater: &mut Updater<'_>,
    experts: &AdaptedExperts,
    target: &str,
    projection: Projection,
    expert: u64,
    factors: &Factors,
) -> Result<()> {
    let [a, b] = factors.pair(target)?;
    let shape = experts.shape(updater.weights, projection);
    if shape.is_none_or(|[outputs, _]| b.shape.first() != Some(&outputs)) || !b.is_float() {
        return Err(shape_mismatch(target, [a, b]));
    }
    for segment in experts.segments(updater.weights, projection, expert) {
        let b = segment.source_rows.map_or_else(|| Ok(b.clone()), |rows| rows.of(b))?;
        let factors = Factors { b: Some(b), ..factors.clone() };
        updater.update(target, &factors, segment.slot, segment.slot_rows)?;
    }
    Ok(())
}

fn by_projection(
    updater: &mut Updater<'_>,
    experts: &AdaptedExperts,
    module: &str,
    projection: Projection,
    factors: &Factors,
) -> Result<()> {
    let pair = factors.pair(module)?;
    let is_stack = |it: &&Tensor| {
        it.is_float() && it.shape.len() == 3 && [1, experts.count].contains(&it.shape[0])
    };
    if !pair.iter().all(is_stack) {
        return Err(shape_mismatch(module, pair));
    }
    // Tinker calls the first projection `w1` even where it is no gate.
    let is_first = projection == Projection::Gate && !experts.is_gated();
    let projection = if is_first { Projection::Up } else { projection };
    (0..experts.count).try_for_each(|expert| {
        let [a, b] = pair.map(|it| it.transformed(&[Transform::Index(expert % it.shape[0])]));
        let own = Factors { a: Some(a?), b: Some(b?), ..factors.clone() };
        update_expert(updater, experts, module, projection, expert, &own)
    })
}

fn by_parameter(
    updater: &mut Updater<'_>,
    experts: &AdaptedExperts,
    module: &str,
    wrappers: &[Factors],
) -> Result<()> {
    let targeted = Vec::from_iter(updater.settings.targeted_parameters(module));
    let exists = |name: &str| match Projection::named(name) {
        Some(Projection::GateUp) => experts.is_gated(),
        Some(Projection::Up) => !experts.is_gated(),
        Some(_) => true,
        None => updater.weights.find(&format!("{module}.{name}")).is_some(),
    };
    let names =
        Vec::from_iter(PARAMETERS.into_iter().filter(|it| targeted.contains(it) && exists(it)));
    if names.len() != wrappers.len() {
        return Err(mismatch(format!(
            "it has {} pairs of factors for `{}`, and its `target_parameters` name {} of the parameters there",
            wrappers.len(),
            excerpt(module),
            names.len()
        )));
    }
    let is_swapped = is_swapped(updater, experts, &names, wrappers)?;
    for (name, factors) in names.into_iter().zip(wrappers) {
        let target = format!("{module}.{name}");
        let Some(projection) = Projection::named(name) else {
            let bias = updater.weights.find(&target);
            bias.into_iter()
                .try_for_each(|at| updater.update(&target, factors, at.into(), None))?;
            continue;
        };
        let [a, b] = factors.pair(&target)?;
        let rank = match (&a.shape[..], &b.shape[..]) {
            (&[all, _], &[_, same]) if all == same && all % experts.count == 0 => {
                all / experts.count
            }
            _ => 0,
        };
        if rank == 0 || !a.is_float() || !b.is_float() || a.elements().min(b.elements()) == 0 {
            return Err(shape_mismatch(&target, [a, b]));
        }
        for expert in 0..experts.count {
            let own_a = Rows { first: expert * rank, step: 1, count: rank }.of(a)?;
            let own_b = b.transformed(&[Transform::Slice {
                axis: 1,
                range: expert..rank * experts.count,
                step: experts.count,
            }])?;
            let (a, b) = match is_swapped {
                true => (transposed(&own_b)?, transposed(&own_a)?),
                false => (own_a, own_b),
            };
            let own = Factors { a: Some(a), b: Some(b), ..factors.clone() };
            update_expert(updater, experts, &target, projection, expert, &own)?;
        }
    }
    Ok(())
}

/// Whether `a` has the outputs and `b` the inputs. Any stack of matrices that are not square tells.
fn is_swapped(
    updater: &Updater<'_>,
    experts: &AdaptedExperts,
    names: &[&str],
    wrappers: &[Factors],
) -> Result<bool> {
    let told = names.iter().zip(wrappers).find_map(|(name, factors)| {
        let [outputs, inputs] = experts.shape(updater.weights, Projection::named(name)?)?;
        (outputs != inputs).then_some(*factors.a.as_ref()?.shape.last()? == outputs)
    });
    let is_new = updater.settings.peft_version() >= Some(FIRST_WITH_TRUE_INPUTS);
    told.or((is_new || updater.weights.port.has_transposed_experts).then_some(false)).ok_or_else(|| {
        unsupported(
            "its experts' matrices are square, and PEFT before 0.20 saved their factors either way round".into(),
        )
    })
}
