//! The arguments that say which model a job is to take.

use std::path::{Path, PathBuf};

use clap::Args;

use super::input::{self, Input};
use super::terminal::{self, Interrupt};
use crate::engine::checkpoint::{ADAPTER_CONFIG, CONFIG, InputFile, SAMPLES, base_of_lone_adapter};

#[derive(Args)]
pub struct ModelArguments {
    /// A weight file, a model's folder, a tar or zip of one, or a model on the Hub, as
    /// org/name or hf://org/name@revision. An adapter by itself is merged into the base model that it names.
    #[arg(value_hint = clap::ValueHint::AnyPath, value_parser = input::named)]
    pub model: String,

    /// A LoRA or a DoRA to merge into the model, given in any of the same ways.
    #[arg(long, value_hint = clap::ValueHint::AnyPath, value_parser = input::named)]
    pub adapter: Option<String>,

    /// For an ONNX model: an .npz or safetensors file with an array for each of the graph's inputs, and
    /// a sample to a row. The job calibrates on some, and measures the outputs on the others.
    #[arg(long, value_name = "FILE")]
    pub samples: Option<PathBuf>,
}

impl ModelArguments {
    /// Opens the base's files, the adapter's and the samples, as [`Input::open`] does.
    pub async fn open(
        &self,
        whole: bool,
        scratch: &Path,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Input> {
        let open = async |name: &str| Input::open(name, whole, scratch, interrupt).await;
        let input = open(&self.model).await?.with_file(SAMPLES, self.samples.as_deref())?;
        if let Some(adapter) = &self.adapter {
            return Ok(input.with_adapter(open(adapter).await?));
        }
        let Some(base) = named_base(input.files.clone()).await? else { return Ok(input) };
        let base = self.local_base(&base).unwrap_or(base);
        terminal::note(&format!("This is an adapter of {}", base.escape_debug()));
        let base = open(&base).await.map_err(|error| {
            error.context(
                "cannot open its base model; name that as the model, and this as --adapter",
            )
        })?;
        Ok(base.with_adapter(input))
    }

    /// Finds a base model on this machine. A trainer records its path relative to where it ran, which is
    /// the current folder or one above the adapter.
    pub fn local_base(&self, base: &str) -> Option<String> {
        let adapter = Path::new(&self.model).canonicalize().ok()?;
        let path = base.strip_prefix("hf://").unwrap_or(base);
        let mut places = [Path::new("")].into_iter().chain(adapter.ancestors().skip(1).take(3));
        let is_model = |folder: &PathBuf| {
            folder.join(CONFIG).is_file() && !folder.join(ADAPTER_CONFIG).exists()
        };
        let found = places.find_map(|place| Some(place.join(path)).filter(is_model))?;
        Some(found.to_string_lossy().into_owned())
    }
}

/// Returns `None` unless the files are an adapter by itself.
pub async fn named_base(files: Vec<InputFile>) -> anyhow::Result<Option<String>> {
    Ok(tokio::task::spawn_blocking(move || base_of_lone_adapter(&files)).await??)
}
