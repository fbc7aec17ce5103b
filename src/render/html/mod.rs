//! Reports and comparisons as single files that need nothing else, and the web page's own files.

mod charts;
mod comparison;
mod groups;
mod report;
mod table;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

pub use comparison::comparison;
pub use report::report;

use super::{Cell, Style};
use crate::engine::report::Grade;

pub const STYLE: &str = include_str!("style.css");
const TABLE_SCRIPT: &str = include_str!("table.js");

/// The document's policy lets it run its one script and load nothing, wherever the file is opened.
fn document(title: &str, body: Markup) -> String {
    let script = STANDARD.encode(Sha256::digest(TABLE_SCRIPT));
    let policy =
        format!("default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script}'");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(policy);
                title { (title) " · quantd" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                main { (body) }
                script { (PreEscaped(TABLE_SCRIPT)) }
            }
        }
    };
    page.into_string()
}

/// Returns the CSS class that gives a grade its colour.
fn tone(grade: Grade) -> &'static str {
    match grade {
        Grade::Excellent | Grade::Good => "good",
        Grade::Fair | Grade::Poor => "warning",
        Grade::Broken => "bad",
    }
}

fn text(cell: Cell) -> String {
    cell.render(Style::Text)
}

/// Formats a ratio with three significant digits.
fn percent(ratio: f64) -> String {
    let value = 100.0 * ratio;
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}%", decimals as usize)
}
