//! A report's charts. They are plain boxes, so that their text keeps its size on any screen.

use maud::{Markup, html};

use super::groups::{Group, largest};
use super::{percent, text};
use crate::render::{Cell, bytes};

const MAX_BARS: usize = 10;
const MAX_COLUMNS: usize = 96;

/// Returns `part` of `whole` as a CSS length.
pub fn share(part: f64, whole: f64) -> String {
    format!("{:.2}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

fn chart(title: &str, legend: &[(&str, &str)], is_empty: bool, body: Markup) -> Markup {
    html! {
        figure.card {
            figcaption {
                h2 { (title) }
                @for (class, label) in legend { span.legend { i class=(class) {} (label) } }
            }
            @if is_empty { p.note { "No tensor has anything to show here." } } @else { (body) }
        }
    }
}

fn bar(label: &str, fills: Markup, value: &str) -> Markup {
    html! { span.label title=(label) { (label) } span.track { (fills) } span.value { (value) } }
}

fn fill(class: &str, part: f64, whole: f64) -> Markup {
    html! { i class=(class) style={ "width:" (share(part, whole)) } {} }
}

const ERROR_LEGEND: [(&str, &str); 2] = [("strong", "all its weights"), ("faint", "worst tensor")];

pub fn error_by_layer(layers: &[Group]) -> Markup {
    let span = |chunk: &[Group]| match chunk {
        [first, .., last] => Group::sum(format!("{} to {}", first.label, last.label), chunk),
        _ => chunk[0].clone(),
    };
    let columns: Vec<_> =
        layers.chunks(layers.len().div_ceil(MAX_COLUMNS).max(1)).map(span).collect();
    let top = columns.iter().map(|column| column.worst_error).fold(0.0, f64::max);
    let body = html! {
        div.plot {
            div.axis { span { (percent(top)) } span { (percent(top / 2.0)) } span { "0" } }
            div.columns {
                @for column in &columns {
                    div title={ (column.label) ": " (percent(column.error())) ", at worst " (percent(column.worst_error)) } {
                        i.faint style={ "height:" (share(column.worst_error, top)) } {}
                        i.strong style={ "height:" (share(column.error(), top)) } {}
                    }
                }
            }
            div.ends { @for end in layers.first().into_iter().chain(layers.last()) { span { (end.label) } } }
        }
    };
    chart("Relative error by layer", &ERROR_LEGEND, columns.is_empty(), body)
}

pub fn divergence_by_sequence(divergences: &[f64]) -> Markup {
    let mut sorted = divergences.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let top = sorted.first().copied().unwrap_or(0.0);
    let shown = |divergence: f64| text(Cell::Precise(divergence));
    let body = html! {
        div.plot {
            div.axis { span { (shown(top)) } span { (shown(top / 2.0)) } span { "0" } }
            div.columns {
                @for &divergence in &sorted {
                    div title=(shown(divergence)) { i.strong style={ "height:" (share(divergence, top)) } {} }
                }
            }
            div.ends { span { "worst" } span { "best" } }
        }
    };
    chart("KL divergence of each sequence", &[], sorted.is_empty(), body)
}

pub fn error_by_kind(kinds: &[Group]) -> Markup {
    let kinds = largest(kinds, MAX_BARS, Group::error);
    let top = kinds.iter().map(|kind| kind.worst_error).fold(0.0, f64::max);
    let fills = |kind: &Group| html! { (fill("faint", kind.worst_error, top)) (fill("strong", kind.error(), top)) };
    let body = html! { div.bars { @for kind in &kinds { (bar(&kind.label, fills(kind), &percent(kind.error()))) } } };
    chart("Relative error by kind of tensor", &ERROR_LEGEND, kinds.is_empty(), body)
}

pub fn bytes_by_kind(kinds: &[Group], output_bytes: u64) -> Markup {
    let mut headers = Group::sum("headers and padding".into(), []);
    headers.output_bytes =
        output_bytes.saturating_sub(kinds.iter().map(|kind| kind.output_bytes).sum());
    let mut kinds = largest(kinds, MAX_BARS - 1, |kind| kind.output_bytes as f64);
    kinds.push(headers);
    let top = kinds.iter().map(|kind| kind.original_bytes.max(kind.output_bytes)).max().unwrap_or(0)
        as f64;
    let fills = |kind: &Group| {
        html! {
            (fill("faint", kind.original_bytes as f64, top)) (fill("strong", kind.output_bytes as f64, top))
        }
    };
    let body = html! { div.bars { @for kind in &kinds { (bar(&kind.label, fills(kind), &bytes(kind.output_bytes))) } } };
    chart("Where the bytes went", &[("strong", "after"), ("faint", "before")], false, body)
}

pub fn codes_by_kind(kinds: &[Group]) -> Markup {
    let size = |kind: &Group| kind.sign_shares().map_or(0.0, |_| kind.output_bytes as f64);
    let groups = [
        vec![Group::sum("all quantized weights".into(), kinds)],
        largest(kinds, MAX_BARS - 1, size),
    ]
    .concat();
    let rows: Vec<_> =
        groups.iter().filter_map(|group| Some((&group.label, group.sign_shares()?))).collect();
    let fills = |[negative, zero, _]: [f64; 3]| {
        html! {
            (fill("strong", 1.0, 1.0)) (fill("faint", negative + zero, 1.0)) (fill("other", negative, 1.0))
        }
    };
    let body = html! {
        div.bars { @for (label, shares) in &rows { (bar(label, fills(*shares), &format!("{} zero", percent(shares[1])))) } }
    };
    chart(
        "Share of codes",
        &[("other", "negative"), ("faint", "zero"), ("strong", "positive")],
        rows.is_empty(),
        body,
    )
}
