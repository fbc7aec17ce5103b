//! The model card of a published result: what was done, and then the original's own card.

use serde_json::json;

use super::{Address, PackagedFile, is_hub_id};
use crate::engine::base::error::Result;
use crate::engine::base::text;
use crate::engine::checkpoint::{Checkpoint, InputFile, base_of_lone_adapter, side_files};
use crate::engine::options::{Format, Options};
use crate::engine::report::{Cell, Location, Report, Style, Table, caveat, code_block, command};

pub const README: &str = "README.md";

/// What is known of the model that a result was made from.
#[derive(Default)]
pub struct Origin {
    /// Its own card.
    readme: String,
    /// Its id on the Hub.
    base_model: Option<String>,
    has_adapter: bool,
}

pub struct Card<'a> {
    pub title: &'a str,
    pub origin: &'a Origin,
    /// With digests in place of the user's texts.
    pub options: &'a Options,
    pub report: &'a Report,
    pub files: &'a [PackagedFile],
    pub address: &'a Address,
}

fn hub_id(source: &str) -> Option<String> {
    let id = source.strip_prefix("hf://")?.split('@').next()?.trim_end_matches('/');
    is_hub_id(id).then(|| id.to_owned())
}

impl Origin {
    /// Its id is the one `given`, or that of its `source`, or the one that its adapter names.
    pub fn of(
        model: &Checkpoint,
        adapter: &[InputFile],
        given: Option<&str>,
        source: &str,
    ) -> Result<Self> {
        let readme = model.side_files.iter().find(|file| file.path.eq_ignore_ascii_case(README));
        let readme = readme.map(side_files::read_whole).transpose()?.unwrap_or_default();
        let named = base_of_lone_adapter(adapter)?.as_deref().and_then(hub_id);
        Ok(Self {
            readme: text::decode(&readme).text.replace("\r\n", "\n").replace('\r', "\n"),
            base_model: given.map(str::to_owned).or_else(|| hub_id(source)).or(named),
            has_adapter: !adapter.is_empty(),
        })
    }
}

/// A card's YAML metadata, and its text.
fn split(readme: &str) -> (&str, &str) {
    let rest =
        readme.trim_start().strip_prefix("---").map(|rest| rest.trim_start_matches([' ', '\t']));
    let Some(rest) = rest.filter(|rest| rest.starts_with('\n')) else {
        return ("", readme);
    };
    match rest.split_once("\n---") {
        Some((metadata, text)) if metadata.trim() == "{}" => ("", text),
        Some((metadata, text)) if !metadata.trim_start().starts_with('{') => (metadata, text),
        _ => ("", readme),
    }
}

/// The lines of all the top-level entries but those with these keys.
fn without(metadata: &str, keys: &[&str]) -> String {
    let (mut kept, mut is_kept) = (String::new(), true);
    for line in metadata.trim_matches('\n').lines() {
        if !line.is_empty() && !line.starts_with([' ', '\t', '-', '#']) {
            let key = line.split(':').next().unwrap_or_default();
            is_kept = !keys.contains(&key.trim().trim_matches(['"', '\'']));
        }
        if is_kept {
            kept.extend([line, "\n"]);
        }
    }
    kept
}

impl Card<'_> {
    /// The same result gives the same card, so it has neither times nor ids.
    pub fn render(&self) -> String {
        let Self { title, origin, report, .. } = self;
        let (metadata, text) = split(&origin.readme);
        let base = origin.base_model.as_deref().map(|id| Style::Markdown.escape(id));
        let merged = if origin.has_adapter { " with an adapter merged in" } else { "" };
        let warnings = report
            .warnings
            .iter()
            .map(|warning| format!("- {}\n", Style::Markdown.escape(&warning.message)));
        let sections = [
            ("Quality", report.headline().map(|line| line + "\n").unwrap_or_default()),
            ("Run it", self.command().as_deref().map(code_block).unwrap_or_default()),
            ("Recipe", self.recipe().render(Style::Markdown)),
            (
                "Size and quality",
                format!(
                    "{}\n{}\n",
                    report.summary_table().render(Style::Markdown),
                    caveat(report.model_quality.is_some())
                ),
            ),
            ("Warnings", warnings.collect()),
            ("The original's card", text.trim().lines().flat_map(|line| [line, "\n"]).collect()),
        ];
        let sections = sections.iter().filter(|(_, body)| !body.is_empty());
        format!(
            "---\n{}---\n\n# {}\n\nThis is {}{merged}, quantized by quantd.\n{}",
            self.metadata(metadata),
            Style::Markdown.escape(title),
            base.as_deref().unwrap_or("a model"),
            String::from_iter(sections.map(|(heading, body)| format!("\n## {heading}\n\n{body}")))
        )
    }

    /// The original's, less its benchmark results, which this model has not earned.
    fn metadata(&self, original: &str) -> String {
        let library = match self.options.format {
            Format::Gguf => Some("gguf"),
            Format::Mlx => Some("mlx"),
            _ => None,
        };
        let base = self.origin.base_model.as_deref();
        let relation = base.map(|_| if self.origin.has_adapter { "finetune" } else { "quantized" });
        let entries = [
            ("base_model", base),
            ("base_model_relation", relation),
            ("library_name", library),
            ("quantized_by", Some("quantd")),
        ];
        let entries =
            Vec::from_iter(entries.into_iter().filter_map(|(key, value)| Some((key, value?))));
        let replaced = Vec::from_iter(entries.iter().map(|(key, _)| *key).chain(["model-index"]));
        let lines = entries.iter().map(|(key, value)| format!("{key}: {}\n", json!(value)));
        without(original, &replaced) + &String::from_iter(lines)
    }

    /// The options that say what was made, and any others that differ from their defaults.
    fn recipe(&self) -> Table {
        // What the job came to, so that the same options make the same result on another worker.
        let mut used = self.options.clone();
        used.effort = self.report.effort.unwrap_or(used.effort);
        used.calibration_tokens =
            used.calibration_tokens.or(self.report.calibration.as_ref().map(|it| it.tokens));
        if !used.needs_calibration_text() {
            (used.calibration, used.calibration_tokens) = (None, None);
        }
        let (options, usual) =
            (json!(used), json!(Options { signed_scales: Some(false), ..Options::default() }));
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
        command(self.options.runtime, &self.report.runtimes, &paths, &location)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_told_from_text() {
        for (readme, metadata, text) in [
            ("---\nlicense: mit\n---\n# A\n---\n", "license: mit", "# A\n---"),
            ("\n---\n{}\n---\nB", "", "B"),
            ("--- \nlicense: mit \n--- \nE", "license: mit", "E"),
            ("---\n---\nC", "", "C"),
            ("# D\n---\ne: f\n---", "", "# D\n---\ne: f\n---"),
            ("---\nnever closed", "", "---\nnever closed"),
        ] {
            let (found, rest) = split(readme);
            assert_eq!((found.trim(), rest.trim()), (metadata, text));
        }
    }

    #[test]
    fn an_entry_goes_with_all_its_lines() {
        let metadata = "\nbase_model:\n- a/b\n\n- c/d\nlicense: mit\n'model-index':\n  - name: x\ntags:\n- base_model\n";
        assert_eq!(
            without(metadata, &["base_model", "model-index"]),
            "license: mit\ntags:\n- base_model\n"
        );
    }
}
