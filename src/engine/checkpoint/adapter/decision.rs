//! Decides whether an adapter is merged, since trainers also save one beside weights that hold it.

use super::detection::MergeState;
use super::files::AdapterLocation;
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::{excerpt, list};

/// transformers' Trainer saves only the adapter in these folders. The weights above them come from
/// the user's script, and may be the base's or merged.
const TRAINER_PREFIX: &str = "checkpoint-";
const ALREADY_MERGED: &str = "the weights hold the adapter already";
const TOO_FAINT: &str = "the weights do not show whether they hold the adapter already";
const TO_MERGE: &str = "name it as `--adapter`, or as `adapter` in a request";

pub enum Decision {
    Merge(Option<Warning>),
    LeaveOut(Warning),
}

pub fn decide(location: &AdapterLocation, state: MergeState) -> Result<Decision> {
    use MergeState::{Merged, Unclear, Unread};
    let refuse = |message: String| Err(Fault::AmbiguousWeights.because(message));
    let leave_out =
        |message: String| Ok(Decision::LeaveOut(Warning::new("adapter_left_out", message)));
    match (location, state) {
        (AdapterLocation::Sent, Merged) => refuse(format!(
            "{ALREADY_MERGED}, so it would be applied twice; send them without it, or send the base model that it was trained on"
        )),
        (AdapterLocation::Nested { folder, .. }, Merged) => leave_out(format!(
            "{ALREADY_MERGED}, so the one in `{}` is not merged again",
            excerpt(folder)
        )),
        (_, Merged) => {
            leave_out(format!("{ALREADY_MERGED}, so the one beside them is not merged again"))
        }
        (AdapterLocation::TorchtuneOutput, Unclear | Unread) => leave_out(format!(
            "torchtune saves such a folder with its weights merged, so the adapter beside them is not merged again; \
             if they are the base model's, move it out, and {TO_MERGE}"
        )),
        (AdapterLocation::TorchtuneDownload, Unclear) => refuse(format!(
            "{TOO_FAINT}, and torchtune leaves `original_repo_id.json` beside both base and merged weights. \
             To merge the adapter, move it out, and {TO_MERGE}. To take the weights as they are, send them without it"
        )),
        (AdapterLocation::Beside, Unclear) => {
            let message =
                format!("{TOO_FAINT}. It is merged; if they do hold it, send them without it");
            Ok(Decision::Merge(Some(Warning::new("adapter_may_apply_twice", message))))
        }
        (AdapterLocation::Nested { folder, .. }, Unread) if folder.starts_with(TRAINER_PREFIX) => {
            leave_out(format!(
                "headers cannot show whether the weights hold the adapter in `{}`; the job is refused unless they do",
                excerpt(folder)
            ))
        }
        (AdapterLocation::Nested { folder, all }, _)
            if all.len() > 1 || folder.starts_with(TRAINER_PREFIX) || state == Unclear =>
        {
            let cause = match state {
                Unclear => TOO_FAINT,
                _ => "quantd cannot tell whether one is to be merged",
            };
            refuse(format!(
                "the folder has adapters besides its weights, {}, and {cause}. To merge one, {TO_MERGE}. \
                 To take the weights as they are, send them without those folders",
                list(all)
            ))
        }
        _ => Ok(Decision::Merge(None)),
    }
}

/// An adapter in the model's folder that cannot be merged cannot be looked for in the weights either.
pub fn offer_weights_alone(error: Error) -> Error {
    match error {
        Error::Input { fault, message } => fault.because(format!(
            "{message}. If the weights hold this adapter already, or are to be taken as they are, send them without any adapter"
        )),
        other => other,
    }
}
