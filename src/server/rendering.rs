//! Every form of a report or a comparison, for the API and the command line alike.

use super::html;
use crate::engine::base::names::named_enum;
use crate::engine::compare::{self, Row};
use crate::engine::options::Options;
use crate::engine::report::{Report, Style};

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
            Self::Text => report.render(Style::Text),
            Self::Markdown => report.render(Style::Markdown),
            Self::Csv => report.render(Style::Csv),
            Self::Html => html::report(report, name, options),
        }
    }

    pub fn comparison(self, rows: &[Row], name: Option<&str>) -> String {
        let total = Row::total(rows);
        let table = |style| {
            let total = (style == Style::Csv || !Row::are_alternatives(rows)).then_some(&total);
            compare::table(rows.iter().chain(total), style).render(style)
        };
        let with_warnings = |style: Style| {
            let lines = Row::warning_lines(rows).into_iter();
            let list = String::from_iter(lines.map(|line| format!("- {}\n", style.escape(&line))));
            if list.is_empty() {
                table(style)
            } else {
                format!("{}\nWarnings\n\n{list}", table(style))
            }
        };
        match self {
            Self::Json => {
                serde_json::json!({"rows": rows, "totals": total, "passed": total.passed})
                    .to_string()
            }
            Self::Text => with_warnings(Style::Text),
            Self::Markdown => with_warnings(Style::Markdown),
            Self::Csv => table(Style::Csv),
            Self::Html => html::comparison(rows, name),
        }
    }
}
