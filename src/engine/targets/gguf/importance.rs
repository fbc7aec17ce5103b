//! Uses an importance matrix that came with the checkpoint.

use super::mixes::layer_of;
use crate::engine::base::error::Fault;
use crate::engine::base::names;
use crate::engine::checkpoint::Imatrix;
use crate::engine::recipe::{Action, Findings, PlannedTensor};

/// Gives each quantized tensor its entry. llama-imatrix makes none for the embeddings or the head.
pub fn attach(tensors: &mut [PlannedTensor], imatrix: &Imatrix, findings: &mut Findings) {
    let (mut used, mut missing, mut mismatched) = (0, Vec::new(), Vec::new());
    for PlannedTensor { tensor, action, .. } in tensors {
        let Action::Blocks(recipe) = action else { continue };
        let rows = tensor.shape[tensor.shape.len() - 2];
        match imatrix.0.get(&tensor.name) {
            Some(entry) if entry.values() == tensor.elements() / rows => {
                recipe.importance = Some(entry.clone());
                used += 1;
            }
            Some(_) => mismatched.push(tensor.name.clone()),
            None => missing.extend(layer_of(&tensor.name).map(|_| tensor.name.clone())),
        }
    }
    if used == 0 || !mismatched.is_empty() {
        let unserved = if mismatched.is_empty() { missing } else { mismatched };
        let message = format!(
            "the importance matrix is another model's: it does not fit {}",
            names::list(&unserved)
        );
        findings.block_for(Fault::InvalidImatrix, message, unserved);
    } else if !missing.is_empty() {
        let message = format!(
            "the importance matrix has no entry for {} tensors, which are searched without one",
            missing.len()
        );
        findings.warn_of("imatrix_incomplete", message, missing);
    }
}
