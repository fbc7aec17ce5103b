//! Which tensors a rule may drop from a GGUF file.
//!
//! llama.cpp takes many tensors for optional. It runs a model without its biases or RoPE's divisors,
//! and with the embedding in place of a missing head, and gives no error.

use super::mixes::layer_of;
use super::projector;
use crate::engine::base::error::Fault;
use crate::engine::base::names;
use crate::engine::containers::gguf::Metadata;
use crate::engine::io::SourceExt;
use crate::engine::recipe::{Findings, PlannedTensor, dropped_by_rule};
use crate::engine::targets::Request;
use crate::engine::tensor::FloatReader;

const HEAD: &str = "output.weight";
const COMPARED_VALUES: u64 = 1 << 18;

/// Whether the stored head differs from the embedding. Training changes every row, or those of added
/// tokens, which come last. A plan from headers alone cannot tell.
fn has_trained_head(tensors: &[PlannedTensor]) -> bool {
    let last_values = |name: &str| {
        let tensor = &tensors.iter().find(|planned| planned.tensor.name == name)?.tensor;
        let reader = FloatReader::new(tensor).ok()?;
        reader.view.source.is_fully_readable().then_some(())?;
        let last = tensor.elements().saturating_sub(COMPARED_VALUES)..tensor.elements();
        Some(reader.read_f32(last, &mut Default::default()).ok()?.to_vec())
    };
    last_values(HEAD)
        .zip(last_values("token_embd.weight"))
        .is_some_and(|(head, table)| head != table)
}

pub fn check(
    request: &Request,
    metadata: &Metadata,
    tensors: &[PlannedTensor],
    findings: &mut Findings,
) {
    let ties_head = request.recognized.as_ref().is_ok_and(|known| known.spec.ties_head);
    let drafts = metadata.setting("nextn_predict_layers").unwrap_or(0);
    let first_draft = metadata.setting("block_count").map(|all| all.saturating_sub(drafts));
    let is_spare = |name: &String| {
        (ties_head && name == HEAD && !has_trained_head(tensors))
            || projector::holds(name)
            || layer_of(name).zip(first_draft).is_some_and(|(layer, first)| layer >= first)
    };
    let (spare, needed): (Vec<_>, Vec<_>) =
        dropped_by_rule(tensors).into_iter().partition(is_spare);
    let message = "the language model computes the same without these tensors, though a llama.cpp that wants its draft layers refuses the file";
    findings.warn_of("dropped_weights", message, spare);
    if !needed.is_empty() {
        let message = format!(
            "a rule drops {}, and llama.cpp would then refuse the file or compute something else; remove the rule",
            names::list(&needed)
        );
        findings.block_for(Fault::MissingTensors, message, needed);
    }
}
