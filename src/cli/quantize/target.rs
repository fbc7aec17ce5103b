//! What `--output` stands for: a place on this machine, or destinations to publish to.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde_json::json;

use super::Arguments;
use crate::cli::output::Output;
use crate::cli::terminal;
use crate::engine::options::Fields;
use crate::engine::plan::Plan;
use crate::server::service::Publishing;
use crate::server::store::new_id;

pub struct Target {
    /// A result that this process is to publish waits in a temporary folder.
    pub output: Output,
    /// It has no destination if the result stays on this machine.
    pub publishing: Publishing,
    is_written_here: bool,
    /// As the user knows it.
    shown: Option<PathBuf>,
}

impl Target {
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
            (Some(_), _) => std::env::temp_dir().join(format!("quantd-result-{}", new_id())),
            (None, Some(label)) => Output::labelled(given, label),
            (None, None) => given.clone(),
        };
        let is_written_here = destination.is_none() || arguments.server.is_none();
        let shown = (!json).then(|| place.clone());
        Ok(Self { output: Output::prepare(&place)?, publishing, is_written_here, shown })
    }

    pub fn is_published(&self) -> bool {
        self.publishing.destination.is_some()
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
        match self.shown {
            _ if is_published => {
                terminal::note(&format!("The result is kept in {}", place.display()))
            }
            Some(shown) => terminal::note(&format!("Wrote {}", shown.display())),
            None => {}
        }
        Ok(())
    }
}
