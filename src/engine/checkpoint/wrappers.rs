//! Takes off what training wrapped around a model, which shows in its tensors' names.

use std::collections::BTreeSet;

use crate::engine::base::{Warning, names};
use crate::engine::tensor::Tensor;

/// Of `torch.compile`, FSDP and activation checkpointing. They may wrap any module.
const ANYWHERE: [&str; 3] = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
/// Of DDP, Lightning and PEFT. They wrap the whole model.
const AROUND: [&str; 3] = ["module.", "_forward_module.", "base_model.model."];

/// Some versions of transformers add one of these to the names each time that they save a model.
const REPEATED: [&str; 2] = ["language_model.language_model.", "model.model."];
/// They then also put the towers within the language model.
const TOWERS: [&str; 6] = [
    "visual.",
    "vision_tower.",
    "audio_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "embed_audio.",
];

/// Returns whether there were any.
fn undo_repeats(tensors: &mut [&mut Tensor], twice: &str) -> bool {
    let once = &twice[..twice.len() / 2];
    let is_repeated =
        |name: &str| name.starts_with(twice) || name.starts_with(&format!("model.{twice}"));
    let has_any = tensors.iter().any(|tensor| is_repeated(&tensor.name));
    for tensor in tensors.iter_mut().filter(|_| has_any) {
        tensor.rename(|name| {
            let mut name = name.to_owned();
            while is_repeated(&name) {
                name = name.replacen(twice, once, 1);
            }
            let within = name.strip_prefix("model.language_model.");
            let tower = within.filter(|rest| TOWERS.iter().any(|tower| rest.starts_with(tower)));
            tower.map_or(name.clone(), |tower| format!("model.{tower}"))
        });
    }
    has_any
}

/// The wrapper that all the names begin with.
fn outermost(tensors: &[&mut Tensor], has_own_code: bool) -> Option<&'static str> {
    let all_have = |prefix: &&str| tensors.iter().all(|tensor| tensor.name.starts_with(prefix));
    // A training script's own attribute, around a model that has one of the same name.
    let is_doubled =
        !has_own_code && tensors.iter().any(|tensor| tensor.name.starts_with("model.model."));
    AROUND.into_iter().chain(is_doubled.then_some("model.")).find(all_have)
}

/// Returns a warning if there were any. A model that `has_own_code` may nest its modules as it likes.
pub fn take_off(tensors: &mut [Tensor], has_own_code: bool) -> Option<Warning> {
    let mut wanted = Vec::from_iter(tensors.iter_mut().filter(|tensor| tensor.unwanted.is_none()));
    let mut found = BTreeSet::new();
    for wrapper in ANYWHERE {
        for tensor in wanted.iter_mut().filter(|tensor| tensor.name.contains(wrapper)) {
            tensor.rename(|name| name.replace(wrapper, ""));
            found.insert(wrapper);
        }
    }
    while let Some(wrapper) = outermost(&wanted, has_own_code).filter(|_| !wanted.is_empty()) {
        for tensor in &mut wanted {
            tensor.rename(|name| name.strip_prefix(wrapper).unwrap_or(name).to_owned());
        }
        found.insert(wrapper);
    }
    if !has_own_code {
        found.extend(REPEATED.into_iter().filter(|repeated| undo_repeats(&mut wanted, repeated)));
    }
    let listed = names::list(&Vec::from_iter(&found));
    let message =
        format!("training left {listed} in the tensors' names, and the result's are without");
    (!found.is_empty()).then(|| Warning::new("wrappers_removed", message, Vec::new()))
}

/// For weights that are not for transformers, whose names only their owner's code can judge.
pub fn warn_of(tensors: &[Tensor]) -> Option<Warning> {
    let is_used = |wrapper: &&str| tensors.iter().any(|tensor| tensor.name.contains(wrapper));
    let message = |wrapper| {
        format!(
            "the tensors' names have `{wrapper}` from training, and keep it since no `config.json` has a `model_type`"
        )
    };
    ANYWHERE
        .into_iter()
        .find(is_used)
        .map(|wrapper| Warning::new("wrapped_names", message(wrapper), Vec::new()))
}
