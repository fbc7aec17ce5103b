//! Picks the state dict out of a training checkpoint.

use std::collections::BTreeSet;

use super::walk::PickledTensor;
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::{Reason, Warning, names};
use crate::engine::containers::Weights;
use crate::engine::tensor::Tensor;

/// The `state_key` that takes every tensor, under its whole path.
const EVERYTHING: &str = ".";

/// The dicts that hold a matrix, or if none does, any tensor.
fn candidates(found: &[PickledTensor], tensors: &[Tensor]) -> Vec<String> {
    let holders = |least_rank: usize| {
        let weights = found
            .iter()
            .zip(tensors)
            .filter(|(found, tensor)| !found.in_optimizer && tensor.shape.len() >= least_rank);
        weights.map(|(found, _)| &found.path[..found.holder_len]).collect::<BTreeSet<_>>()
    };
    let holders =
        [2, 1, 0].map(holders).into_iter().find(|holders| !holders.is_empty()).unwrap_or_default();
    holders
        .into_iter()
        .map(|holder| if holder.is_empty() { EVERYTHING } else { holder }.to_owned())
        .collect()
}

/// Gives the chosen tensors their names within the dict, and marks the others as unwanted. If the
/// user has yet to choose among several dicts, all are taken, and `weights` lists them.
pub fn select(
    found: &[PickledTensor],
    tensors: &mut [Tensor],
    state_key: Option<&str>,
    weights: &mut Weights,
) -> Result<()> {
    let candidates = candidates(found, tensors);
    let key =
        state_key.or(candidates.first().map(String::as_str).filter(|_| candidates.len() == 1));
    let prefix =
        key.filter(|&key| key != EVERYTHING).map(|key| format!("{key}.")).unwrap_or_default();
    for (found, tensor) in found.iter().zip(tensors.iter_mut()) {
        match found.path.strip_prefix(&prefix) {
            _ if found.in_optimizer => tensor.unwanted = Some(Reason::OptimizerState),
            None => tensor.unwanted = Some(Reason::OutsideStateDict),
            Some("") => tensor.name = "tensor".into(),
            Some(name) => tensor.name = name.to_owned(),
        }
    }
    if let Some(key) = state_key.filter(|_| tensors.iter().all(|tensor| tensor.unwanted.is_some()))
    {
        let key = names::excerpt(key);
        let candidates = names::list(&candidates);
        let problem =
            format!("there are no weights under `{key}`; the file has them under {candidates}");
        return Err(invalid("state_key", problem));
    }
    if key.is_none() && candidates.len() > 1 {
        weights.state_keys = candidates;
    } else if let Some(key) = prefix.strip_suffix('.').filter(|key| !key.is_empty()) {
        let message = format!("the weights are those under `{key}`");
        weights.warnings.push(Warning::new("state_dict", message));
    }
    Ok(())
}
