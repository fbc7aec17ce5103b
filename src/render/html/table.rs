//! A table that `table.js` sorts, filters and pages. Only one page is ever in the document, so its
//! size does not slow the browser, and the first page is there even where scripts do not run.

use maud::{Markup, PreEscaped, html};
use serde_json::{Value, json};

use crate::render::{Cell, Style, Table};

const PAGE_ROWS: usize = 100;

/// Returns a text, or a figure's text with its value.
fn data(cell: &Cell) -> Value {
    let text = cell.render(Style::Text);
    match cell {
        Cell::Text(_) => json!(text),
        Cell::Bytes(bytes) => json!([text, bytes]),
        Cell::Fixed(value, ..) | Cell::Precise(value) => json!([text, *value as f32]),
        Cell::Missing => json!([text, null]),
    }
}

fn content(Table { headings, rows }: &Table, count: usize, heading: fn(&str) -> Markup) -> Markup {
    let is_figure =
        |column: usize| rows.first().is_some_and(|row| !matches!(row[column], Cell::Text(_)));
    html! {
        thead { tr { @for (column, title) in headings.iter().enumerate() {
            th.figure[is_figure(column)] { (heading(title)) }
        } } }
        tbody { @for row in rows.iter().take(count) {
            tr { @for (column, cell) in row.iter().enumerate() {
                td.figure[is_figure(column)] { (cell.render(Style::Text)) }
            } }
        } }
    }
}

/// A document has one sortable table, so any other is plain.
pub fn plain(table: &Table) -> Markup {
    html! { div.scroll { table { (content(table, usize::MAX, |title| html! { (title) })) } } }
}

pub fn sortable(table @ Table { rows, .. }: &Table) -> Markup {
    let all =
        Vec::from_iter(rows.iter().map(|row| Value::from_iter(row.iter().map(data)).to_string()));
    // With no `<` in it, no name can end the script element or open a comment.
    let all = format!("[{}]", all.join(",")).replace('<', "\\u003c");
    let button = |title: &str| html! { button { (title) } };
    html! {
        div.toolbar {
            input #filter type="search" placeholder="Filter" aria-label="Filter the rows" hidden;
            span #range.note { (rows.len().min(PAGE_ROWS)) " of " (rows.len()) }
            button #previous hidden { "Previous" }
            button #next hidden { "Next" }
        }
        div.scroll { table #sortable data-page=(PAGE_ROWS) { (content(table, PAGE_ROWS, button)) } }
        script #rows type="application/json" { (PreEscaped(all)) }
    }
}
