//! Renders reports and comparisons as JSON, text, Markdown, CSV and HTML.

mod comparison;
mod embeddings;
pub mod html;
pub mod outputs;
pub mod report;
mod table;

pub use table::{Cell, Style, Table};

use crate::engine::base::names::named_enum;
use crate::engine::compare::Row;
use crate::engine::options::Options;
use crate::engine::report::Report;

named_enum! {
    /// The form of a report or a comparison.
    pub enum ReportFormat {
        Json = "json",
        Text = "text",
        Markdown = "markdown",
        Csv = "csv",
        Html = "html",
    }
}

impl ReportFormat {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Text => "text/plain; charset=utf-8",
            Self::Markdown => "text/markdown; charset=utf-8",
            Self::Csv => "text/csv; charset=utf-8",
            Self::Html => "text/html; charset=utf-8",
        }
    }

    pub fn report(self, report: &Report, name: Option<&str>, options: &Options) -> String {
        match self {
            Self::Json => serde_json::json!(report).to_string(),
            Self::Text => report::full(report, Style::Text),
            Self::Markdown => report::full(report, Style::Markdown),
            Self::Csv => report::full(report, Style::Csv),
            Self::Html => html::report(report, name, options),
        }
    }

    pub fn comparison(self, rows: &[Row], name: Option<&str>) -> String {
        match self {
            Self::Json => {
                let total = Row::total(rows);
                serde_json::json!({"rows": rows, "totals": total, "passed": total.passed})
                    .to_string()
            }
            Self::Text => comparison::full(rows, Style::Text),
            Self::Markdown => comparison::full(rows, Style::Markdown),
            Self::Csv => comparison::full(rows, Style::Csv),
            Self::Html => html::comparison(rows, name),
        }
    }
}

pub fn bytes(count: u64) -> String {
    Cell::bytes(Some(count)).render(Style::Text)
}

pub fn bullet_list(style: Style, items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| format!("- {}\n", style.escape(item.as_ref()))).collect()
}

/// Indents the line, so that neither a terminal nor Markdown interprets it.
pub fn code_block(line: &str) -> String {
    format!("    {}\n", Style::Text.escape(line))
}
