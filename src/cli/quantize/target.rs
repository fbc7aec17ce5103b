//! What `--output` stands for: a place on this machine, or destinations to publish to.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde_json::json;

use super::Arguments;
use crate::cli::output::Output;
use crate::cli::{Exit, terminal};
use crate::engine::options::Fields;
use crate::engine::plan::Plan;
use crate::engine::report::Location;
use crate::transfer::publish::Publishing;

pub struct OutputTarget {
    /// A result that this process is to publish waits in a temporary folder.
    pub output: Output,
    /// This has no destination if the result stays on this machine.
    pub publishing: Publishing,
    is_written_here: bool,
    /// This is the path as the user gave it, for messages.
    place: PathBuf,
    is_announced: bool,
}

impl OutputTarget {
    /// `label` is present if the result is one of several.
    pub fn prepare(arguments: &Arguments, label: Option<&str>) -> anyhow::Result<Self> {
        let Arguments { output: given, overwrite, base_model, json, .. } = arguments;
        let destination = given.to_str().filter(|text| text.contains("://"));
        ensure!(
            destination.is_some() || !(*overwrite || base_model.is_some()),
            "--overwrite and --base-model apply to an --output that is published, such as s3://bucket/prefix"
        );
        let fields = [
            ("destination", json!(destination)),
            ("overwrite", json!(overwrite)),
            ("base_model", json!(base_model)),
        ];
        let mut publishing = Publishing::read(&mut Fields::new(
            fields.map(|(key, value)| (key.to_owned(), value)),
        )?)?;
        if let Some(label) = label {
            publishing = publishing.labelled(label)?;
        }
        let place = match (destination, label) {
            (Some(_), _) => {
                std::env::temp_dir().join(format!("quantd-result-{}", uuid::Uuid::now_v7()))
            }
            (None, Some(label)) => Output::labelled(given, label),
            (None, None) => given.clone(),
        };
        let is_written_here = destination.is_none() || arguments.server.is_none();
        Ok(Self {
            output: Output::prepare(&place)?,
            publishing,
            is_written_here,
            place,
            is_announced: !json,
        })
    }

    pub fn is_published(&self) -> bool {
        self.publishing.destination.is_some()
    }

    /// Returns `None` for a result that is published, whose card says how to run it.
    pub fn location(&self) -> Option<Location> {
        let kind = if self.output.is_file() { Location::File } else { Location::Folder };
        (!self.is_published()).then(|| kind(self.place.to_string_lossy().into_owned()))
    }

    pub fn scratch(&self) -> &Path {
        self.output.scratch()
    }

    pub fn check(&self, plan: &Plan) -> anyhow::Result<()> {
        self.publishing.check_plan(plan)?;
        if !self.is_written_here {
            return Ok(());
        }
        let files = plan.files.iter().map(|file| (file.path.as_str(), plan.bounded(file.bytes())));
        self.output.check(&Vec::from_iter(files))
    }

    /// Moves the result to its place on this machine.
    pub fn keep(self) -> anyhow::Result<()> {
        let is_published = self.is_published();
        let place = self.output.commit()?;
        if is_published {
            terminal::note(&format!("The result is kept in {}", place.display()));
        } else if self.is_announced {
            terminal::note(&format!("Wrote {}", self.place.display()));
        }
        Ok(())
    }
}

/// Moves the `finished` results to their places once the work has ended, be it in a failure. After a
/// signal none is kept, since it would be in the way of the same command.
pub fn keep_all<T>(finished: Vec<OutputTarget>, ending: anyhow::Result<T>) -> anyhow::Result<T> {
    let is_signal = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Exit::Interrupted));
    if ending.as_ref().is_err_and(is_signal) {
        return ending;
    }
    // A result that cannot be moved is no reason to lose the others.
    let kept = Vec::from_iter(finished.into_iter().map(OutputTarget::keep));
    ending.and_then(|ended| kept.into_iter().collect::<anyhow::Result<()>>().map(|()| ended))
}
