//! Renders a comparison as text, Markdown or CSV.

use super::{Style, bullet_list};
use crate::engine::compare::{Row, table};

pub fn full(rows: &[Row], style: Style) -> String {
    let total = (style == Style::Csv || !Row::are_alternatives(rows)).then(|| Row::total(rows));
    let table = table(rows.iter().chain(&total), style).render(style);
    let warnings = bullet_list(style, Row::warning_lines(rows));
    if warnings.is_empty() || style == Style::Csv {
        return table;
    }
    format!("{table}\nWarnings\n\n{warnings}")
}
