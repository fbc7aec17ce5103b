//! The model card of a published result: what was done, and then the original's own card.

use serde_json::json;

use super::metadata::FrontMatter;
use super::package::README;
use super::{Address, Package, PackagedFile, is_hub_id};
use crate::engine::base::error::Result;
use crate::engine::base::text;
use crate::engine::checkpoint::{Folder, InputFile, base_of_lone_adapter, side_files};
use crate::engine::options::{Format, Options, Runtime};
use crate::engine::report::{Location, Report};
use crate::render::report::{format_of, headline, summary};
use crate::render::{Cell, Style, Table, bullet_list, code_block, outputs};
use crate::transfer::sources::split_hub_file;

/// This describes the model that a result was made from.
#[derive(Default)]
pub struct Origin {
    readme: String,
    /// This is the original's id on the Hub.
    base_model: Option<String>,
    has_adapter: bool,
}

pub struct Card<'a> {
    pub title: &'a str,
    pub origin: &'a Origin,
    /// These have digests in place of the user's texts.
    pub options: &'a Options,
    pub report: &'a Report,
    pub files: &'a [PackagedFile],
    pub address: &'a Address,
}

fn hub_id(source: &str) -> Option<String> {
    let (repository, _) = split_hub_file(source.strip_prefix("hf://")?);
    let id = repository.split('@').next()?.trim_end_matches('/');
    is_hub_id(id).then(|| id.to_owned())
}

impl Origin {
    /// The original's id is the one `given`, or that of its `source`, or the one that its adapter names.
    pub fn of(
        model: Vec<InputFile>,
        adapter: &[InputFile],
        given: Option<&str>,
        source: &str,
    ) -> Result<Self> {
        let model = Folder::classify(model)?;
        let readme = model.side_files.iter().find(|file| file.path.eq_ignore_ascii_case(README));
        let readme = readme.map(side_files::read_whole).transpose()?.unwrap_or_default();
        let named = base_of_lone_adapter(adapter)?.as_deref().and_then(hub_id);
        Ok(Self {
            readme: text::normalize_line_ends(&text::decode(&readme).text),
            base_model: given.map(str::to_owned).or_else(|| hub_id(source)).or(named),
            has_adapter: !adapter.is_empty(),
        })
    }
}

impl Card<'_> {
    /// Returns all that is published: the result's files, this card and a manifest.
    pub fn package(&self) -> Result<Package> {
        Ok(Package::new(self.files.to_vec(), self.render()?))
    }

    /// A result always gives the same card, so the card has neither times nor ids.
    fn render(&self) -> Result<String> {
        let Self { title, origin, report, .. } = self;
        let (metadata, text) = FrontMatter::split(&origin.readme);
        let base = origin.base_model.as_deref().map(|id| Style::Markdown.escape(id));
        let merged = if origin.has_adapter { " with an adapter merged in" } else { "" };
        let warnings = report.warnings.iter().map(|warning| &warning.message);
        let sections = [
            ("Quality", headline(report).map(|line| line + "\n").unwrap_or_default()),
            ("Run it", self.command().as_deref().map(code_block).unwrap_or_default()),
            ("Recipe", self.recipe().render(Style::Markdown)),
            ("Size and quality", summary(report, Style::Markdown)),
            ("Outputs", outputs::table(report, Style::Markdown)),
            ("Warnings", bullet_list(Style::Markdown, warnings)),
            ("The original's card", text.trim().lines().flat_map(|line| [line, "\n"]).collect()),
        ];
        let sections = sections.iter().filter(|(_, body)| !body.is_empty());
        Ok(format!(
            "---\n{}---\n\n# {}\n\nThis is {}{merged}, quantized by quantd.\n{}",
            self.revised(metadata).to_yaml()?,
            Style::Markdown.escape(title),
            base.as_deref().unwrap_or("a model"),
            String::from_iter(sections.map(|(heading, body)| format!("\n## {heading}\n\n{body}")))
        ))
    }

    /// Updates the original's metadata, and removes its benchmark results, which this model has not earned.
    fn revised(&self, mut metadata: FrontMatter) -> FrontMatter {
        metadata.set("model-index", None);
        metadata.remove_local_paths();
        if let Some(base) = &self.origin.base_model {
            let relation = if self.origin.has_adapter { "finetune" } else { "quantized" };
            metadata.set("base_model", Some(base));
            metadata.set("base_model_relation", Some(relation));
        }
        metadata.set("library_name", self.library(metadata.get("library_name")));
        metadata.set("quantized_by", Some("quantd"));
        metadata
    }

    /// The Hub shows how to load a model with this library, so it has to be one that can.
    fn library(&self, original: Option<&str>) -> Option<&'static str> {
        let loads = |runtime| {
            self.report.runtimes.iter().any(|fit| fit.runtime == runtime && fit.reason.is_none())
        };
        match (format_of(self.report, self.options), original) {
            (Format::Gguf, _) => Some("gguf"),
            (Format::Mlx, _) => Some("mlx"),
            (Format::Onnx, _) => Some("onnx"),
            _ if !loads(Runtime::Transformers) => loads(Runtime::Vllm).then_some("vllm"),
            (_, Some("sentence-transformers")) => Some("sentence-transformers"),
            _ => Some("transformers"),
        }
    }

    /// Lists the options that say what was made, and any others that differ from their defaults.
    fn recipe(&self) -> Table {
        // The card names what `auto` came to, so that the same options make the same result on another
        // worker.
        let mut used = self.options.clone();
        used.format = format_of(self.report, self.options);
        used.effort = self.report.effort.unwrap_or(used.effort);
        used.calibration_tokens =
            used.calibration_tokens.or(self.report.calibration.as_ref().map(|it| it.tokens));
        if !used.needs_calibration_text() {
            (used.calibration, used.calibration_tokens) = (None, None);
        }
        let options = json!(used);
        let usual = json!(Options { signed_scales: Some(false), ..Options::default() });
        let given = options.as_object().into_iter().flatten();
        let given = given.filter(|(key, value)| {
            ["scheme", "format", "effort"].contains(&key.as_str()) || usual[key] != **value
        });
        let rows = given.map(|(key, value)| {
            vec![
                Cell::text(key),
                Cell::text(value.as_str().map_or(value.to_string(), str::to_owned)),
            ]
        });
        Table { headings: vec!["Option", "Value"], rows: rows.collect() }
    }

    fn command(&self) -> Option<String> {
        let location = hub_id(&self.address.to_string()).map_or(Location::here(), Location::Hub);
        let paths = Vec::from_iter(self.files.iter().map(|file| file.path.as_str()));
        self.report.command_at(self.options.runtime, &paths, &location)
    }
}
