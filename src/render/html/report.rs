//! A job's report.

use maud::{Markup, html};

use super::groups::{self, Group};
use super::{charts, document, percent, table, text, tone};
use crate::engine::options::{Effort, Options};
use crate::engine::report::{
    Check, EmbeddingQuality, ModelQuality, OutputQuality, Report, Summary,
};
use crate::render::report::{
    MAIN_COLUMNS, caveat_of, format_of, headline, loads_in, quality_figures, size_tried,
    stage_time, tensor_table,
};
use crate::render::{Cell, bytes, embeddings, outputs};

pub fn report(report: &Report, name: Option<&str>, options: &Options) -> String {
    let title = name.unwrap_or("Quantization report");
    let written = report
        .tensors
        .iter()
        .filter(|tensor| !["dropped", "tied"].contains(&tensor.decision.action.as_str()));
    let tensors: Vec<_> = written.map(Group::of).collect();
    let kinds = groups::by_kind(&tensors);
    let stages: Vec<_> = report.stages.iter().map(stage_time).collect();
    let grade = report.model_quality.as_ref().and_then(|quality| quality.grade);
    let has_sequences = grade.is_some();
    let grade = grade.or(report.output_quality.as_ref().map(|quality| quality.grade));
    let grade = report.embedding_quality.as_ref().map(|quality| quality.grade).or(grade);
    let is_calibrated = matches!(report.effort, Some(Effort::Calibrated | Effort::Best));
    let body = html! {
        header {
            h1 { (title) }
            p.note { (options.scheme) " · " (format_of(report, options)) " · effort " (report.effort.unwrap_or(options.effort))
                @if let Some(used) = &report.calibration { " on " (used.tokens) " tokens of " (used.text) " text" }
            }
            @if let Some(adapter) = &report.adapter { p #adapter.note { "Adapter: " (adapter) } }
            @if let Some(loading) = loads_in(report) { p #runtimes.note { (loading) } }
            @if !report.sizes_tried.is_empty() {
                p #sizes-tried.note { "Sizes tried" @for size in &report.sizes_tried { br; (size_tried(size)) } }
            }
            @if !stages.is_empty() { p #stages.note { "Time · " (stages.join(" · ")) } }
        }
        @if let Some((grade, headline)) = grade.zip(headline(report)) {
            p #grade.banner.(tone(grade)) { strong { (headline) } }
        }
        @if let Some(command) = &report.command { p #command.card { span.note { "Run it " } code { (command) } } }
        @if grade.is_none() || report.checks.iter().any(Check::is_of_a_limit) { (verdict(report)) }
        @if let Some(quality) = &report.embedding_quality { (embedding_tiles(quality)) }
        @if let Some(quality) = &report.model_quality { (predictions(quality)) }
        @if let Some(quality) = &report.output_quality { (graph_outputs(quality, &outputs::mixes_tried(report))) }
        (summary_tiles(&report.summary))
        @for warning in &report.warnings {
            p.banner.warning { strong { (warning.code) } " " (warning.message) }
        }
        p.note { (caveat_of(report)) }
        div.grid {
            @if has_sequences { (charts::divergence_by_sequence(&report.sequence_kl_divergences)) }
            // Calibration moves weights on purpose, so their error says nothing of its result.
            @if !is_calibrated {
                (charts::error_by_layer(&groups::by_layer(&tensors)))
                (charts::error_by_kind(&kinds))
            }
            (charts::bytes_by_kind(&kinds, report.summary.sizes.output_bytes))
            (charts::codes_by_kind(&kinds))
        }
        section.card {
            h2 { "Tensors, worst first" }
            (table::sortable(&tensor_table(report, &MAIN_COLUMNS, usize::MAX)))
        }
    };
    document(title, body)
}

fn verdict(Report { checks, warnings, .. }: &Report) -> Markup {
    let missed = checks.iter().filter(|check| !check.passed).count();
    let is_broken = warnings
        .iter()
        .any(|warning| ["high_error", "high_divergence"].contains(&warning.code.as_str()));
    let (class, words) = match (checks.len(), missed) {
        (all, 1..) => ("bad", format!("Failed: it misses {missed} of its {all} limits")),
        _ if is_broken => ("warning", "Finished, but the weights are badly damaged".to_owned()),
        (0, _) => ("plain", "Finished, with no limits to meet".to_owned()),
        _ => ("good", "Passed: it meets its limits".to_owned()),
    };
    html! {
        section #verdict.banner.(class) {
            strong { (words) }
            @for check in checks { p { (if check.passed { "✓ " } else { "✗ " }) (check.describe()) } }
        }
    }
}

fn predictions(quality: &ModelQuality) -> Markup {
    let [divergence, agreement, perplexity, (_, evaluated)] = quality_figures(quality);
    let details =
        ["from the original; 0 is no change".into(), "same next token".into(), text(evaluated)];
    let figures = [divergence, agreement, perplexity].into_iter().zip(details);
    tiles(figures.map(|((label, value), detail)| (label, text(value), detail)))
}

fn embedding_tiles(quality: &EmbeddingQuality) -> Markup {
    let figures = embeddings::figures(quality).into_iter();
    tiles(figures.map(|(label, value, detail)| (label, text(value), detail.to_owned())))
}

fn graph_outputs(quality: &OutputQuality, mixes: &[String]) -> Markup {
    let [error, agreement, (_, samples)] = outputs::figures(quality);
    let details = ["relative, in the worst output".into(), text(samples)];
    let figures = [error, agreement].into_iter().zip(details);
    html! {
        (tiles(figures.map(|((label, value), detail)| (label, text(value), detail))))
        section #outputs.card {
            h2 { "Outputs" }
            (table::plain(&outputs::each_output(quality)))
            @if !mixes.is_empty() { p #mixes-tried.note { "Mixes tried" @for mix in mixes { br; (mix) } } }
        }
    }
}

/// Each tile has a label, a value and a detail.
fn tiles(figures: impl IntoIterator<Item = (&'static str, String, String)>) -> Markup {
    html! {
        section.tiles { @for (label, value, detail) in figures { div.card { span.note { (label) } b { (value) } span.note { (detail) } } } }
    }
}

fn summary_tiles(
    Summary { sizes, errors, dropped_bytes, tensor_count, quantized_count, .. }: &Summary,
) -> Markup {
    let change = sizes.reduction_percent.map(|less| {
        format!("{:.1}% {}", less.abs(), if less < 0.0 { "larger" } else { "smaller" })
    });
    let dropped =
        (*dropped_bytes > 0).then(|| format!(", besides {} left out", bytes(*dropped_bytes)));
    tiles([
        (
            "Size",
            format!("{} → {}", bytes(sizes.original_bytes), bytes(sizes.output_bytes)),
            change.into_iter().chain(dropped).collect(),
        ),
        (
            "Bits a weight",
            text(Cell::fixed(sizes.bits_per_weight, 2, "")),
            format!("{quantized_count} of {tensor_count} tensors quantized"),
        ),
        match (errors.relative_error, errors.sqnr_db) {
            (Some(error), Some(decibels)) => {
                ("Relative error", percent(error), format!("{decibels:.1} dB signal to noise"))
            }
            _ => (
                "Relative error",
                if errors.is_exact() { "None" } else { "N/A" }.to_owned(),
                String::new(),
            ),
        },
    ])
}
