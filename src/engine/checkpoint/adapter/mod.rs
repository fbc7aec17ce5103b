//! Merges a LoRA or a DoRA into its base model, so that it computes what PEFT computes with the two.
//! Each changed tensor becomes a view that computes its values as they are streamed.

mod decision;
mod detection;
mod diff;
mod expert_updates;
mod experts;
mod files;
mod names;
mod origin;
mod parts;
mod port;
mod replacements;
mod settings;
mod tables;
mod task;
mod ties;
mod updates;
mod vocabulary;
mod weights;

use std::collections::BTreeSet;

use self::decision::Decision;
use self::detection::{MergeDetector, MergeState};
pub use self::diff::differ_anywhere;
use self::files::Adapter;
pub use self::origin::base_of_lone_adapter;
use self::parts::Parts;
pub use self::port::{AdapterPort, uses_conv1d};
use self::tables::Tables;
use self::ties::Tie;
use self::updates::Updater;
use self::weights::BaseWeights;
use super::config::stated_tie;
use super::{Checkpoint, Folder, Quantization};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::{excerpt, list};

#[derive(Clone)]
pub struct MergedAdapter {
    /// The report shows this account of what the merge changed.
    pub summary: String,
    /// The short name of the base model that it was trained on.
    pub base: Option<String>,
}

/// Refuses an adapter that PEFT can merge, and quantd cannot.
fn unsupported(problem: String) -> Error {
    Fault::UnsupportedAdapter.because(format!(
        "quantd merges LoRA and DoRA, but not this adapter: {problem}. Merge it with PEFT's `merge_and_unload`, and send that"
    ))
}

fn mismatch(problem: String) -> Error {
    Fault::AdapterMismatch.because(format!("the adapter does not fit this base model: {problem}"))
}

/// Merges the adapter that lies in the model's folder, is among its weights, or was sent with them.
/// After an error, the weights are as they were.
pub fn merge(checkpoint: &mut Checkpoint, folder: &Folder, port: AdapterPort) -> Result<()> {
    if checkpoint.is_adapter {
        return Ok(());
    }
    let bundled = &folder.bundled_adapter;
    let explain = |error: Error| match (&bundled.weights, &bundled.nested) {
        _ if !folder.attached_adapter.is_empty() => error,
        (Some(_), _) => decision::offer_weights_alone(error),
        (_, Some((path, _))) => decision::offer_weights_alone(error.in_file(&excerpt(path))),
        _ => error,
    };
    let Some(adapter) = Adapter::take(checkpoint, folder).map_err(explain)? else { return Ok(()) };
    let mut merged = checkpoint.clone();
    let state = apply(checkpoint, &mut merged, &adapter, port).map_err(explain)?;
    match decision::decide(&adapter.location, state)? {
        Decision::Merge(warning) => {
            *checkpoint = merged;
            checkpoint.warnings.extend(warning);
        }
        Decision::LeaveOut(warning) => checkpoint.warnings.push(warning),
    }
    Ok(())
}

fn check_base(checkpoint: &Checkpoint) -> Result<()> {
    let state = match &checkpoint.quantization {
        _ if checkpoint.gguf.is_some() => "is a GGUF file".to_owned(),
        Quantization::Foreign(tool) => format!("is already quantized ({tool})"),
        _ => return Ok(()),
    };
    Err(Fault::AdapterMismatch.because(format!(
        "the adapter's base model {state}, and nothing can be merged into that. Name the 16-bit model \
         that it was made from as the model, and the adapter as `--adapter`, or as `adapter` in a request"
    )))
}

/// Changes a copy of the `base`. Returns whether its weights held the adapter before.
fn apply(
    base: &Checkpoint,
    checkpoint: &mut Checkpoint,
    adapter: &Adapter,
    port: AdapterPort,
) -> Result<MergeState> {
    check_base(base)?;
    let settings = &adapter.settings;
    checkpoint.warnings.extend(origin::check_model_type(base, adapter)?);
    let mut parts = Parts::new(&adapter.tensors, &adapter.extras, settings)?;
    vocabulary::check_embedding_is_plain(&parts, port)?;
    adapter.adopt_files(checkpoint)?;
    task::adopt_head(checkpoint, &mut parts, settings, port)?;
    let mut tables = Tables::find(checkpoint);
    let tie = match &mut tables {
        Some(tables) => Tie::split(checkpoint, tables, &parts, adapter)?,
        None => None,
    };

    let mut weights = BaseWeights::new(checkpoint, tables, tie.as_ref().map(Tie::head), port);
    let mut detector = MergeDetector::default();
    weights.tower = settings.tower();
    if stated_tie(&adapter.trained_config) == Some(false) {
        weights.untie();
    }
    replacements::apply(&mut weights, &parts, adapter)?;
    add_updates(Updater { weights: &mut weights, settings, detector: &mut detector }, &parts)?;
    let changes = weights.write_to(checkpoint)?;
    vocabulary::resize(checkpoint, &changes)?;
    changes.tables.iter().try_for_each(|it| vocabulary::check_tokenizer(base, checkpoint, it))?;
    if adapter.is_readable && !diff::changes_anything(checkpoint, &changes, &parts)? {
        let message = "merging the adapter changes no weight: it is untrained, or its scale is zero. \
                       Send a trained adapter, or the base model without one";
        return Err(Fault::AdapterMismatch.because(message));
    }
    origin::check_depth(checkpoint, &changes, adapter)?;

    let mut count = changes.before.len() + parts.added_head;
    let mut untied = "";
    if let Some(tie) = tie {
        match tie.retie(checkpoint, &changes, settings, port)? {
            true => count -= usize::from(changes.before.contains_key(&tie.head())),
            false => untied = ", and the head is no longer tied to the embedding",
        }
    }
    let base = settings.base().map(origin::short_name);
    let of_base = base.as_ref().map_or(String::new(), |base| format!(" of `{base}`"));
    let extras = Vec::from_iter(BTreeSet::from_iter(parts.files.values()));
    let with = if extras.is_empty() { String::new() } else { format!(", with {},", list(&extras)) };
    let summary =
        format!("an adapter{of_base}{with} is merged into {count} of the tensors{untied}");
    checkpoint.merged_adapter = Some(MergedAdapter { summary, base });
    if adapter.is_readable { detector.detect() } else { Ok(MergeState::Unread) }
}

fn add_updates(mut updater: Updater<'_>, parts: &Parts) -> Result<()> {
    let mut updated = Vec::new();
    let mut experts = expert_updates::ExpertUpdater::default();
    for (module, wrappers) in &parts.factors {
        if !experts.apply(&mut updater, module, wrappers)? {
            updated.push(updater.update_module(module, wrappers)?);
        }
    }
    updater.weights.propagate_to_tied(&updated, updater.settings.keeps_tie())
}
