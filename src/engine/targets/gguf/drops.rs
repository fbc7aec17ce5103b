//! Which tensors a rule may drop from a GGUF file.
//!
//! llama.cpp takes many tensors for optional. It runs a model without its biases or RoPE's divisors,
//! and with the embedding in place of a missing head, and gives no error.

use super::mixes::layer_of;
use super::projector;
use crate::engine::base::error::Fault;
use crate::engine::base::names;
use crate::engine::checkpoint::differ_anywhere;
use crate::engine::containers::gguf::Metadata;
use crate::engine::io::SourceExt;
use crate::engine::recipe::{Findings, PlannedTensor, dropped_by_rule};
use crate::engine::targets::Request;
use crate::engine::tensor::FloatReader;

const HEAD: &str = "output.weight";

/// Whether the stored head differs from the embedding. A plan from headers alone cannot tell.
fn has_trained_head(tensors: &[PlannedTensor]) -> bool {
    let readable = |name: &str| {
        let tensor = &tensors.iter().find(|planned| planned.tensor.name == name)?.tensor;
        FloatReader::new(tensor).ok()?.view.source.is_fully_readable().then_some(tensor)
    };
    // A head that fails to be read is not known to be a copy.
    readable(HEAD).zip(readable("token_embd.weight")).is_some_and(|(head, table)| {
        head.shape != table.shape || differ_anywhere(head, table).unwrap_or(true)
    })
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
