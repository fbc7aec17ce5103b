//! A report for people and spreadsheets, worst tensors first.

use super::{Cell, Style, Table, bullet_list, bytes, code_block, embeddings, outputs};
use crate::engine::data_set::DataSetUsed;
use crate::engine::options::{Format, Options, Runtime};
use crate::engine::plan::RuntimeFit;
use crate::engine::report::{
    CalibrationUsed, Check, ModelQuality, Report, SizeTried, StageTime, Summary, TensorReport,
    four_digits,
};

pub fn caveat(is_evaluated: bool) -> &'static str {
    if is_evaluated {
        "Predictions were compared on one text: evaluate the model on your own task too."
    } else {
        "Weight error is not model quality: evaluate the model on your own task."
    }
}

pub fn caveat_of(report: &Report) -> &'static str {
    if report.embedding_quality.is_some() {
        return embeddings::CAVEAT;
    }
    report
        .output_quality
        .as_ref()
        .map_or(caveat(report.model_quality.is_some()), |_| outputs::CAVEAT)
}

/// An ONNX model stays one, even if the `options` were read before the model was known.
pub fn format_of(report: &Report, options: &Options) -> Format {
    let is_graph = report.runtimes.iter().any(|fit| fit.runtime == Runtime::Ort && fit.loads);
    if is_graph { Format::Onnx } else { options.format }
}

type Column = (&'static str, fn(&TensorReport) -> Cell);

const COLUMNS: [Column; 24] = [
    ("name", |t| Cell::text(&t.decision.name)),
    ("shape", |t| Cell::shape(&t.decision.shape)),
    ("dtype", |t| Cell::text(&t.decision.dtype)),
    ("action", |t| Cell::text(&t.decision.action)),
    ("reason", |t| Cell::text(t.decision.reason.clone().unwrap_or_default())),
    ("scheme", |t| Cell::text(t.decision.scheme.clone().unwrap_or_default())),
    ("original_bytes", |t| Cell::bytes(Some(t.decision.sizes.original_bytes))),
    ("output_bytes", |t| Cell::bytes(Some(t.decision.sizes.output_bytes))),
    ("saved_bytes", |t| Cell::Bytes(t.decision.sizes.saved_bytes)),
    ("compression_ratio", |t| Cell::fixed(t.decision.sizes.compression_ratio, 2, "x")),
    ("reduction_percent", |t| Cell::fixed(t.decision.sizes.reduction_percent, 1, "%")),
    ("bits_per_weight", |t| Cell::fixed(t.decision.sizes.bits_per_weight, 2, "")),
    ("sqnr_db", |t| Cell::fixed(t.errors.sqnr_db, 2, "")),
    ("mean_abs_error", |t| Cell::precise(t.errors.mean_abs_error)),
    ("max_abs_error", |t| Cell::precise(t.errors.max_abs_error)),
    ("rmse", |t| Cell::precise(t.errors.rmse)),
    ("relative_error", |t| Cell::precise(t.errors.relative_error)),
    ("cosine", |t| Cell::fixed(t.errors.cosine, 6, "")),
    ("zero_ratio", |t| Cell::fixed(t.zero_ratio, 4, "")),
    ("positive_ratio", |t| Cell::fixed(t.positive_ratio, 4, "")),
    ("negative_ratio", |t| Cell::fixed(t.negative_ratio, 4, "")),
    ("scale_min", |t| Cell::precise(t.scale_min)),
    ("scale_mean", |t| Cell::precise(t.scale_mean)),
    ("scale_max", |t| Cell::precise(t.scale_max)),
];

const BRIEF_ROWS: usize = 10;
pub const MAIN_COLUMNS: [Column; 8] = [
    ("Tensor", |t| Cell::text(&t.decision.name)),
    ("Shape", |t| Cell::shape(&t.decision.shape)),
    ("Result", |t| Cell::text(t.decision.outcome())),
    ("Before", |t| Cell::bytes(Some(t.decision.sizes.original_bytes))),
    ("After", |t| Cell::bytes(Some(t.decision.sizes.output_bytes))),
    ("Error", |t| Cell::fixed(t.errors.relative_error.map(|error| 100.0 * error), 2, "%")),
    ("SQNR", |t| Cell::fixed(t.errors.sqnr_db, 1, " dB")),
    ("Zeros", |t| Cell::fixed(t.zero_ratio.map(|share| 100.0 * share), 1, "%")),
];

pub fn stage_time(StageTime { stage, seconds }: &StageTime) -> String {
    format!("{stage}: {seconds:.2} s")
}

pub fn size_tried(size: &SizeTried) -> String {
    let held_out = size.held_out_kl_divergence.map(four_digits);
    format!(
        "{}: KL divergence {}{}{}",
        bytes(size.output_bytes),
        four_digits(size.kl_divergence),
        held_out.map(|figure| format!(", and {figure} on held-out text")).unwrap_or_default(),
        if size.chosen { " (chosen)" } else { "" }
    )
}

/// States the grade in a sentence, with the figures that it rests on, if the result is graded.
pub fn headline(report: &Report) -> Option<String> {
    if let Some(quality) = &report.embedding_quality {
        return Some(embeddings::headline(quality));
    }
    let Some(quality) = &report.model_quality else {
        return report.output_quality.as_ref().map(outputs::headline);
    };
    let grade = quality.grade?;
    let plain = quality.plain_kl_divergence.map(four_digits);
    Some(format!(
        "Grade {grade}: {}. Its KL divergence is {}{}, and {} on the worst sequence.",
        grade.meaning(),
        four_digits(quality.kl_divergence),
        plain.map(|figure| format!(", against {figure} for plain rounding")).unwrap_or_default(),
        four_digits(quality.worst_sequence_kl_divergence?)
    ))
}

fn describe_text(tokens: u64, text: &str, data_set: Option<&DataSetUsed>) -> String {
    let what = data_set.map_or(format!("{text} text"), |it| format!("from {}", it.describe()));
    format!("{tokens} tokens, {what}")
}

pub fn quality_figures(quality: &ModelQuality) -> [(&'static str, Cell); 4] {
    let ModelQuality { kl_divergence, original_perplexity, quantized_perplexity, .. } = quality;
    let error = quality.kl_divergence_standard_error;
    let decimals = (1.0 - error.log10().floor()).clamp(2.0, 8.0) as usize;
    let text = describe_text(quality.tokens, &quality.text, quality.data_set.as_ref());
    [
        ("KL divergence", Cell::text(format!("{kl_divergence:.decimals$} ± {error:.decimals$}"))),
        ("Top-1 agreement", Cell::fixed(Some(100.0 * quality.top1_agreement), 1, "%")),
        ("Perplexity", Cell::text(format!("{original_perplexity:.2} → {quantized_perplexity:.2}"))),
        ("Evaluated on", Cell::text(text)),
    ]
}

fn calibration_figure(used: &CalibrationUsed) -> (&'static str, Cell) {
    let mut text = describe_text(used.tokens, &used.text, used.data_set.as_ref());
    let mut routed = Vec::from_iter(used.experts.iter().flat_map(|layer| &layer.tokens));
    routed.sort_unstable();
    if let Some(fewest) = routed.first() {
        let median = routed[routed.len() / 2];
        text += &format!("; an expert got {median} of them at the median, and {fewest} at least");
    }
    ("Calibrated on", Cell::text(text))
}

pub fn loads_in(Report { runtimes, .. }: &Report) -> Option<String> {
    (!runtimes.is_empty()).then(|| format!("Loads in: {}", RuntimeFit::loading(runtimes)))
}

pub fn full(report: &Report, style: Style) -> String {
    let mut tensors = tensor_table(report, &COLUMNS, usize::MAX);
    if let (Some(quality), Style::Csv) = (&report.output_quality, style) {
        outputs::append_to_csv(&mut tensors, quality);
    }
    let tensors = tensors.render(style);
    match style {
        Style::Csv => tensors,
        _ => sections(report, style, "Tensors, worst first", tensors),
    }
}

/// Renders as much of the report as suits a terminal.
pub fn brief(report: &Report) -> String {
    let count = report.tensors.len();
    let title = format!("Tensors, the worst {} of {count}", BRIEF_ROWS.min(count));
    let tensors = tensor_table(report, &MAIN_COLUMNS, BRIEF_ROWS);
    sections(report, Style::Text, &title, tensors.render(Style::Text))
}

fn sections(report: &Report, style: Style, tensors_title: &str, tensors: String) -> String {
    let warnings = report.warnings.iter().map(|it| format!("{}: {}", it.code, it.message));
    let check =
        |it: &Check| format!("{}: {}", if it.passed { "PASS" } else { "FAIL" }, it.describe());
    let sections = [
        ("Quality", headline(report).map(|line| style.escape(&line) + "\n").unwrap_or_default()),
        ("Run it", report.command.as_deref().map(code_block).unwrap_or_default()),
        ("Warnings", bullet_list(style, warnings)),
        ("Summary", summary(report, style)),
        ("Outputs", outputs::table(report, style)),
        ("Runtimes", bullet_list(style, loads_in(report))),
        ("Limits", bullet_list(style, report.checks.iter().map(check))),
        ("Sizes tried", bullet_list(style, report.sizes_tried.iter().map(size_tried))),
        ("Mixes tried", bullet_list(style, outputs::mixes_tried(report))),
        ("Time", bullet_list(style, report.stages.iter().map(stage_time))),
        (tensors_title, tensors),
    ];
    let marker = if style == Style::Markdown { "## " } else { "" };
    let filled = sections.iter().filter(|(_, body)| !body.is_empty());
    Vec::from_iter(filled.map(|(title, body)| format!("{marker}{title}\n\n{body}"))).join("\n")
}

/// Renders the table of the whole model's figures, and the caveat below it.
pub fn summary(report: &Report, style: Style) -> String {
    let Summary { sizes, errors, dropped_bytes, quantized_count, tensor_count, .. } =
        &report.summary;
    let sqnr =
        if errors.is_exact() { Cell::text("exact") } else { Cell::fixed(errors.sqnr_db, 2, " dB") };
    let weight_figures = [
        ("Original size", Cell::bytes(Some(sizes.original_bytes))),
        ("Output size", Cell::bytes(Some(sizes.output_bytes))),
        ("Saved", Cell::Bytes(sizes.saved_bytes)),
        ("Dropped", Cell::bytes(Some(*dropped_bytes))),
        ("Compression ratio", Cell::fixed(sizes.compression_ratio, 2, "x")),
        ("Reduction", Cell::fixed(sizes.reduction_percent, 1, "%")),
        ("Bits per weight", Cell::fixed(sizes.bits_per_weight, 2, "")),
        ("Tensors quantized", Cell::text(format!("{quantized_count} of {tensor_count}"))),
        ("SQNR", sqnr),
        ("Relative error", Cell::precise(errors.relative_error)),
        ("Mean absolute error", Cell::precise(errors.mean_abs_error)),
        ("Max absolute error", Cell::precise(errors.max_abs_error)),
        ("RMSE", Cell::precise(errors.rmse)),
        ("Cosine", Cell::fixed(errors.cosine, 6, "")),
    ];
    let carried = report.tensors.iter().filter(|it| it.decision.is_carried_over()).count();
    let carried = (carried > 0).then(|| format!("{carried} tensors keep the release's codes"));
    let figures = (report.embedding_quality.iter().flat_map(embeddings::figures))
        .map(|(name, value, _)| (name, value))
        .chain(report.model_quality.iter().flat_map(quality_figures))
        .chain(report.output_quality.iter().flat_map(outputs::figures))
        .chain(report.calibration.iter().map(calibration_figure))
        .chain(report.adapter.as_ref().map(|words| ("Adapter", Cell::text(words))))
        .chain(carried.map(|words| ("Carried over", Cell::text(words))))
        .chain(weight_figures);
    let rows = figures.map(|(name, value)| vec![Cell::text(name), value]).collect();
    let table = Table { headings: vec!["Figure", "Value"], rows }.render(style);
    format!("{table}\n{}\n", caveat_of(report))
}

/// Lists the `count` tensors with the largest error.
pub fn tensor_table(report: &Report, columns: &[Column], count: usize) -> Table {
    let mut tensors: Vec<_> = report.tensors.iter().collect();
    tensors.sort_by(|a, b| b.errors.badness().total_cmp(&a.errors.badness()));
    let row = |tensor| columns.iter().map(|(_, cell)| cell(tensor)).collect();
    Table {
        headings: columns.iter().map(|(heading, _)| *heading).collect(),
        rows: tensors.into_iter().take(count).map(row).collect(),
    }
}
