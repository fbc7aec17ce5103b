//! The arguments that say which model a job is to take.

use std::path::Path;

use clap::Args;

use super::input::Input;
use super::terminal::{self, Interrupt};
use crate::engine::checkpoint::{InputFile, base_of_lone_adapter};

#[derive(Args)]
pub struct Model {
    /// A weight file, a model's folder, a tar or zip of one, or hf://org/name@revision. An adapter by
    /// itself is merged into the base model that it names.
    #[arg(value_hint = clap::ValueHint::AnyPath)]
    pub model: String,

    /// A LoRA or a DoRA to merge into the model, given in any of the same ways.
    #[arg(long, value_hint = clap::ValueHint::AnyPath)]
    pub adapter: Option<String>,
}

impl Model {
    /// The base's files and the adapter's, opened as [`Input::open`] does.
    pub async fn open(
        &self,
        whole: bool,
        scratch: &Path,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Input> {
        let open = async |name: &str| Input::open(name, whole, scratch, interrupt).await;
        let input = open(&self.model).await?;
        if let Some(adapter) = &self.adapter {
            return Ok(input.with_adapter(open(adapter).await?));
        }
        let Some(base) = named_base(input.files.clone()).await? else { return Ok(input) };
        terminal::note(&format!("This is an adapter of {}", base.escape_debug()));
        let base = open(&base).await.map_err(|error| {
            error.context(
                "cannot open its base model; name that as the model, and this as --adapter",
            )
        })?;
        Ok(base.with_adapter(input))
    }
}

/// `None` unless the files are an adapter by itself.
pub async fn named_base(files: Vec<InputFile>) -> anyhow::Result<Option<String>> {
    Ok(tokio::task::spawn_blocking(move || base_of_lone_adapter(&files)).await??)
}
