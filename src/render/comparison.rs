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

/// Such a column is there only if some row's model was run.
type QualityColumn = (&'static str, &'static str, fn(&Row) -> Cell);

const GRADE: QualityColumn =
    ("grade", "Grade", |row| Cell::text(row.grade().map(|it| it.to_string()).unwrap_or_default()));
const DIVERGENCE: QualityColumn = ("kl_divergence", "KL divergence", |row| {
    Cell::precise(row.model_quality.as_ref().map(|it| it.kl_divergence))
});
const EMBEDDINGS: [QualityColumn; 2] = [
    ("embedding_cosine", "Embedding cosine", |row| {
        Cell::fixed(row.embedding_quality.as_ref().and_then(|it| it.mean_cosine), 5, "")
    }),
    ("rank_correlation", "Rank correlation", |row| {
        Cell::fixed(row.embedding_quality.as_ref().map(|it| it.rank_correlation), 4, "")
    }),
];
const OUTPUTS: [QualityColumn; 2] = [
    ("output_error", "Output error", |row| {
        Cell::precise(row.output_quality.as_ref().and_then(|it| it.relative_error))
    }),
    ("top1_agreement", "Top-1 agreement", |row| {
        Cell::fixed(row.output_quality.as_ref().and_then(|it| it.top1_agreement), 3, "")
    }),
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
    let mut added = Vec::new();
    if rows.iter().any(|row| row.model_quality.is_some()) {
        added.push(DIVERGENCE);
    }
    if rows.iter().any(|row| row.output_quality.is_some()) {
        added.extend(OUTPUTS);
    }
    if rows.iter().any(|row| row.embedding_quality.is_some()) {
        added.extend(EMBEDDINGS);
    }
    if !added.is_empty() {
        added.insert(if is_csv { added.len() } else { 0 }, GRADE);
    }
    // People should see the grade first, and programs may count on the places of the other columns.
    let place = if is_csv { headings.len() } else { 1 };
    let titles = added.iter().map(|&(key, title, _)| if is_csv { key } else { title });
    table.headings.splice(place..place, titles);
    for (cells, row) in table.rows.iter_mut().zip(rows) {
        cells.splice(place..place, added.iter().map(|(.., cell)| cell(row)));
    }
    table
}
