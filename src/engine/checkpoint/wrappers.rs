//! Takes off what training wrapped around a model, which shows in its tensors' names.

use std::collections::BTreeSet;

use crate::engine::base::{Warning, names};
use crate::engine::tensor::Tensor;

/// `torch.compile`, FSDP and activation checkpointing may wrap any module.
const ANYWHERE: [&str; 3] = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
/// DDP, Lightning and PEFT wrap the whole model.
const AROUND: [&str; 3] = ["module.", "_forward_module.", "base_model.model."];

/// Some versions of transformers add one of these to the names each time that they save a model.
const REPEATED: [&str; 2] = ["language_model.language_model.", "model.model."];
/// The versions that repeat a prefix also put the towers within the language model.
const TOWERS: [&str; 6] = [
    "visual.",
    "vision_tower.",
    "audio_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "embed_audio.",
];

/// Returns whether any name had the prefix twice.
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
    // A training script may keep the model in an attribute `model`, which doubles that prefix.
    let is_doubled =
        !has_own_code && tensors.iter().any(|tensor| tensor.name.starts_with("model.model."));
    AROUND.into_iter().chain(is_doubled.then_some("model.")).find(all_have)
}

/// Returns a warning if any name had a wrapper. A model with its own code may nest modules freely.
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
    (!found.is_empty()).then(|| Warning::new("wrappers_removed", message))
}

/// Only warns, since the owner's code may expect these names in weights that are not for transformers.
pub fn warn_of(tensors: &[Tensor]) -> Option<Warning> {
    let is_used = |wrapper: &&str| tensors.iter().any(|tensor| tensor.name.contains(wrapper));
    let wrapper = ANYWHERE.into_iter().find(is_used)?;
    let message = format!(
        "the tensors' names have `{wrapper}` from training, and keep it since no `config.json` has a `model_type`"
    );
    Some(Warning::new("wrapped_names", message))
}
