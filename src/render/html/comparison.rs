//! A comparison: size against error, and then its table.

use maud::{Markup, html};

use super::charts::share;
use super::{document, percent, table, tone};
use crate::engine::compare::Row;
use crate::engine::report::Grade;
use crate::render::comparison::{are_alternatives, table as comparison_table, warning_lines};
use crate::render::report::caveat;
use crate::render::{Style, bytes, embeddings, outputs};

/// More labels would hide the points. Each point still has its name as a tooltip.
const MAX_LABELS: usize = 16;
/// A label takes these shares of the plot's width and height.
const LABEL_WIDTH: f64 = 0.25;
const LABEL_HEIGHT: f64 = 0.05;

struct Point {
    label: String,
    bytes: f64,
    error: f64,
    is_broken: bool,
}

/// The plot sets a measure against size.
struct Measure {
    name: &'static str,
    of: fn(&Row) -> Option<f64>,
    show: fn(f64) -> String,
}

const WEIGHT_ERROR: Measure =
    Measure { name: "Relative error", of: |row| row.errors.relative_error, show: percent };
const OUTPUT_ERROR: Measure = Measure {
    name: "Output error",
    of: |row| row.output_quality.as_ref()?.relative_error,
    show: percent,
};
const EMBEDDING_ERROR: Measure = Measure {
    name: "Centred error",
    of: |row| Some(row.embedding_quality.as_ref()?.centred_error),
    show: percent,
};
const DIVERGENCE: Measure = Measure {
    name: "KL divergence",
    of: |row| Some(row.model_quality.as_ref()?.kl_divergence),
    show: |divergence| {
        format!("{divergence:.*}", (1.0 - divergence.log10().floor()).clamp(0.0, 9.0) as usize)
    },
};

pub fn comparison(rows: &[Row], name: Option<&str>) -> String {
    let (title, total) = (name.unwrap_or("Comparison"), Row::total(rows));
    let failed = rows.iter().filter(|row| row.passed == Some(false)).count();
    let sized = || rows.iter().filter(|row| row.quantized_bytes.is_some());
    let is_evaluated = sized().next().is_some() && sized().all(|row| row.model_quality.is_some());
    // Calibration raises the weights' error on purpose.
    let is_calibrated =
        |row: &Row| row.model_quality.as_ref().is_some_and(|it| it.plain_kl_divergence.is_some());
    let (measure, caveat) = if rows.iter().any(|row| row.embedding_quality.is_some()) {
        (&EMBEDDING_ERROR, embeddings::CAVEAT)
    } else if is_evaluated || rows.iter().any(is_calibrated) {
        (&DIVERGENCE, caveat(true))
    } else if rows.iter().any(|row| (OUTPUT_ERROR.of)(row).is_some()) {
        (&OUTPUT_ERROR, outputs::CAVEAT)
    } else {
        (&WEIGHT_ERROR, caveat(false))
    };
    let leaves_out =
        measure.name != WEIGHT_ERROR.name && sized().any(|row| (measure.of)(row).is_none());
    let body = html! {
        header { h1 { (title) } }
        @match total.passed {
            Some(true) => p #verdict.banner.good { strong { "Passed: every target is met" } },
            Some(false) => p #verdict.banner.bad { strong { "Failed: " (failed) " of " (rows.len()) " rows" } },
            None => {},
        }
        @if rows.iter().any(|row| row.grade().is_some()) {
            section #grades.tiles {
                @for (row, grade) in rows.iter().filter_map(|row| Some((row, row.grade()?))).take(MAX_LABELS) {
                    div.card.(tone(grade)) { span.note { (row.name) } b.state { (grade) } span.note { (grade.meaning()) } }
                }
            }
        }
        @for line in warning_lines(rows) { p.banner.warning { (line) } }
        figure.card {
            figcaption {
                h2 { (measure.name) " against size: lower left is better" }
                span.legend { i.strong {} "unbeaten" }
                span.legend { i.faint {} "broken, or another is smaller and closer" }
            }
            (plot(&points(rows, measure), measure))
        }
        @if leaves_out { p.note { "The plot leaves out the rows that were not evaluated." } }
        p.note { (caveat) }
        section.card {
            (table::sortable(&comparison_table(rows.iter(), Style::Text)))
            @if let Some((before, after)) = total.original_bytes.zip(total.quantized_bytes).filter(|_| !are_alternatives(rows)) {
                p.note { "In total " (bytes(before)) " → " (bytes(after)) }
            }
        }
    };
    document(title, body)
}

fn points(rows: &[Row], measure: &Measure) -> Vec<Point> {
    let one_name = rows.iter().all(|row| row.name == rows[0].name);
    let point = |row: &Row| {
        let label = match &row.scheme {
            Some(scheme) if one_name => scheme.clone(),
            Some(scheme) if !row.name.contains(scheme) => format!("{} {scheme}", row.name),
            _ => row.name.clone(),
        };
        let has_high_error = row.warnings.iter().any(|warning| warning.code == "high_error");
        let is_broken = row.grade().map_or(has_high_error, |grade| grade == Grade::Broken);
        Some(Point {
            label,
            is_broken,
            bytes: row.quantized_bytes? as f64,
            error: (measure.of)(row)?,
        })
    };
    let mut points: Vec<_> = rows.iter().filter_map(point).collect();
    points.sort_by(|a, b| a.error.total_cmp(&b.error));
    points
}

/// Errors differ by orders of magnitude, so their axis is logarithmic. Exact results lie on its foot.
fn plot(points: &[Point], measure: &Measure) -> Markup {
    let Some(largest) = points.iter().map(|point| point.bytes).reduce(f64::max) else {
        return html! { p.note { "No row has both a size and an error." } };
    };
    let exponents =
        || points.iter().filter(|point| point.error > 0.0).map(|point| point.error.log10());
    let low = exponents().reduce(f64::min).unwrap_or(-2.0).floor();
    let high = exponents().fold(low + 1.0, f64::max).ceil();
    let width = 1.1 * largest;
    let place = |point: &Point| {
        (point.bytes / width, ((point.error.log10() - low) / (high - low)).max(0.0))
    };
    let mut labels = Vec::<(f64, f64)>::new();
    let mut mark = |point: &Point| {
        let (x, y) = place(point);
        let is_in_the_way = |(other_x, other_y): (f64, f64)| {
            other_x > x && other_x < x + LABEL_WIDTH && (other_y - y).abs() < LABEL_HEIGHT
        };
        let flipped = x > 1.0 - LABEL_WIDTH
            || (x > LABEL_WIDTH && points.iter().map(place).any(is_in_the_way));
        // Points come from the bottom up, so a label only ever has to move up.
        let left = if flipped { x - LABEL_WIDTH } else { x };
        let near = labels.iter().filter(|other| (other.0 - left).abs() < LABEL_WIDTH);
        let label_y = near.map(|other| other.1 + LABEL_HEIGHT).fold(y, f64::max);
        labels.push((left, label_y));
        let is_beaten = point.is_broken
            || points.iter().any(|other| {
                other.bytes <= point.bytes
                    && other.error <= point.error
                    && (other.bytes, other.error) != (point.bytes, point.error)
            });
        let at = |y| format!("left:{};bottom:{}", share(x, 1.0), share(y, 1.0));
        let detail = format!(
            "{}: {}, {}",
            point.label,
            bytes(point.bytes as u64),
            (measure.show)(point.error)
        );
        html! {
            i.point.(if is_beaten { "faint" } else { "strong" }) style=(at(y)) title=(detail) {}
            @if points.len() <= MAX_LABELS {
                i.leader style={ (at(y)) ";height:" (share(label_y - y, 1.0)) } {}
                span.tag.flipped[flipped] style=(at(label_y)) { (point.label) @if point.error == 0.0 { " (exact)" } }
            }
        }
    };
    html! {
        div.plot.tall {
            div.axis { @for exponent in (low as i32..=high as i32).rev() { span { ((measure.show)(10f64.powi(exponent))) } } }
            div.scatter style={ "--lines:" (high - low) } { @for point in points { (mark(point)) } }
            div.ends { @for part in [0.0, 0.5, 1.0] { span { (bytes((part * width) as u64)) } } }
        }
    }
}
