//! The folder in which `--resume` keeps a calibration's finished layers.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use serde_json::json;
use tempfile::NamedTempFile;

use super::input::Input;
use super::terminal;
use crate::engine::base::Progress;
use crate::engine::base::error::{Error, Result};
use crate::engine::io::{Fill, LayerStore, Source, open_file};
use crate::engine::options::Options;
use crate::transfer::digests::result_key;
use crate::transfer::fetch::IncomingFile;

/// The folder's name is a digest of all that the result depends on, so no other job resumes from it.
pub struct LayerFolder(PathBuf);

impl LayerFolder {
    pub fn open(
        parent: &Path,
        input: &Input,
        options: &Options,
        calibration_key: &str,
        progress: &Progress,
    ) -> anyhow::Result<Self> {
        let mut digests = BTreeMap::new();
        for file in &input.files {
            // Hashing can be cancelled, but does not count towards the job's progress.
            let incoming = IncomingFile::new(file.clone(), None);
            digests.insert(&file.path, incoming.copy(&Progress::default(), |_| progress.check())?);
        }
        let key = result_key(json!(digests), &[], options, Some(calibration_key));
        let folder = parent.join(format!("quantd-{key}"));
        let made = std::fs::create_dir_all(&folder);
        made.with_context(|| format!("cannot write to `{}`", parent.display()))?;
        Ok(Self(folder))
    }

    pub fn remove(self) -> anyhow::Result<()> {
        let failed =
            || format!("the result is saved, but `{}` cannot be removed", self.0.display());
        std::fs::remove_dir_all(&self.0).with_context(failed)
    }
}

impl LayerStore for LayerFolder {
    fn open(&self, name: &str) -> Result<Option<Arc<dyn Source>>> {
        match open_file(&self.0.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    fn put(&self, name: &str, _: u64, fill: Fill) -> Result<()> {
        let mut file = NamedTempFile::new_in(&self.0)?;
        let written = fill(&mut file).and_then(|()| {
            file.as_file().sync_all()?;
            Ok(file.persist(self.0.join(name)).map(drop).map_err(io::Error::from)?)
        });
        if let Err(Error::Io(error)) = &written {
            terminal::note(&format!(
                "Cannot save the finished layers, so going on without: {error}"
            ));
        }
        written
    }
}
