//! Renders a comparison as text, Markdown or CSV.

use std::collections::HashSet;

use super::{Cell, Style, Table, bullet_list};
use crate::engine::base::Warning;
use crate::engine::compare::Row;

pub fn full(rows: &[Row], style: Style) -> String {
    let total = (style == Style::Csv || !are_alternatives(rows)).then(|| Row::total(rows));
    let table = table(rows.iter().chain(&total), style).render(style);
    let warnings = bullet_list(style, warning_lines(rows));
    if warnings.is_empty() || style == Style::Csv {
        return table;
    }
    format!("{table}\nWarnings\n\n{warnings}")
}

/// Returns whether some rows have the same original. Their user will keep one, so people are shown no total.
pub fn are_alternatives(rows: &[Row]) -> bool {
    let mut seen = HashSet::new();
    let sized = rows.iter().filter(|row| row.quantized_bytes.is_some());
    let originals = sized.filter_map(|row| row.original_id.as_ref().or(row.original_path.as_ref()));
    !originals.into_iter().all(|original| seen.insert(original))
}

/// Returns a line for each warning, after the names of the rows that have it.
pub fn warning_lines(rows: &[Row]) -> Vec<String> {
    let mut lines = Vec::<(&Warning, Vec<&str>)>::new();
    for row in rows {
        for warning in &row.warnings {
            match lines.iter_mut().find(|(known, _)| known.message == warning.message) {
                Some((_, names)) => names.push(&row.name),
                None => lines.push((warning, vec![&row.name])),
            }
        }
    }
    let line = |(Warning { code, message, .. }, names): (&Warning, Vec<&str>)| {
        format!("{}: {code}: {message}", names.join(", "))
    };
    lines.into_iter().map(line).collect()
}

/// Each column has one heading for CSV, and one for people.
const COLUMNS: [(&str, &str); 10] = [
    ("name", "Model"),
    ("original_bytes", "Original"),
    ("quantized_bytes", "Quantized"),
    ("reduction_percent", "Reduction"),
    ("sqnr_db", "SQNR"),
    ("relative_error", "Relative error"),
    ("max_bytes", "Target"),
    ("passed", "Result"),
    ("scheme", "Scheme"),
    ("note", "Note"),
];

pub fn table<'a>(rows: impl Iterator<Item = &'a Row>, style: Style) -> Table {
    let is_csv = style == Style::Csv;
    let headings = COLUMNS.map(|(key, title)| if is_csv { key } else { title });
    let cells = |row: &Row| {
        vec![
            Cell::text(&row.name),
            Cell::bytes(row.original_bytes),
            Cell::bytes(row.quantized_bytes),
            Cell::fixed(row.reduction_percent, 1, "%"),
            Cell::fixed(row.errors.sqnr_db, 2, " dB"),
            Cell::precise(row.errors.relative_error),
            Cell::bytes(row.max_bytes),
            Cell::text(row.passed.map_or("N/A", |passed| if passed { "PASS" } else { "FAIL" })),
            Cell::text(row.scheme.clone().unwrap_or_default()),
            Cell::text(row.note.clone().unwrap_or_default()),
        ]
    };
    let rows: Vec<_> = rows.collect();
    let mut table =
        Table { headings: headings.to_vec(), rows: rows.iter().copied().map(cells).collect() };
    if rows.iter().any(|row| row.model_quality.is_some()) {
        // People should see the grade first, and programs may count on the places of the other columns.
        let (place, added) = if is_csv {
            (headings.len(), ["kl_divergence", "grade"])
        } else {
            (1, ["Grade", "KL divergence"])
        };
        table.headings.splice(place..place, added);
        for (cells, row) in table.rows.iter_mut().zip(rows) {
            let grade = Cell::text(row.grade().map(|it| it.to_string()).unwrap_or_default());
            let divergence = Cell::precise(row.model_quality.as_ref().map(|it| it.kl_divergence));
            let added = if is_csv { [divergence, grade] } else { [grade, divergence] };
            cells.splice(place..place, added);
        }
    }
    table
}
