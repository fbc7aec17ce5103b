//! How an ONNX result's outputs differ from the original's, in words and in tables.

use super::{Cell, Style, Table, bytes};
use crate::engine::report::{Grade, MixTried, OutputQuality, Report, four_digits};

pub const CAVEAT: &str =
    "Outputs were compared on held-out samples: evaluate the model on your own task too.";
const CSV_COLUMNS: [&str; 6] =
    ["grade", "output_error", "centred_error", "output_cosine", "top1_agreement", "mix_bytes"];

pub fn agreement(share: Option<f64>) -> Cell {
    Cell::fixed(share.map(|share| 100.0 * share), 1, "%")
}

/// States the grade in a sentence, with the figures that it rests on.
pub fn headline(quality: &OutputQuality) -> String {
    let plain = quality.plain_relative_error.map(four_digits);
    let plain = plain.map(|figure| format!(", against {figure} for plain rounding"));
    let error = quality.relative_error.map(|error| {
        format!(
            " The outputs' relative error is {}{}.",
            four_digits(error),
            plain.unwrap_or_default()
        )
    });
    let same =
        quality.top1_agreement.map(|share| format!(" Top-1 agreement is {:.1}%.", 100.0 * share));
    let centred = quality.outputs.iter().filter_map(|output| output.centred_error).reduce(f64::max);
    // The grade goes by this figure too, so it is named where it explains the grade.
    let centred = centred
        .filter(|&it| Some(Grade::of_outputs(it)) > quality.relative_error.map(Grade::of_outputs))
        .map(|it| format!(" Without each row's mean, it is {}.", four_digits(it)));
    let figures = String::from_iter([error, centred, same].into_iter().flatten());
    format!("Grade {}: {}.{figures}", quality.grade, quality.grade.meaning())
}

pub fn figures(quality: &OutputQuality) -> [(&'static str, Cell); 3] {
    let OutputQuality { samples, calibration_samples, .. } = quality;
    [
        ("Output error", Cell::precise(quality.relative_error)),
        ("Top-1 agreement", agreement(quality.top1_agreement)),
        (
            "Samples",
            Cell::text(format!(
                "{samples} compared, besides {calibration_samples} for calibration"
            )),
        ),
    ]
}

pub fn each_output(quality: &OutputQuality) -> Table {
    let rows = quality.outputs.iter().map(|output| {
        vec![
            Cell::text(&output.name),
            Cell::precise(output.relative_error),
            Cell::precise(output.centred_error),
            Cell::fixed(output.cosine, 6, ""),
            agreement(output.top1_agreement),
        ]
    });
    let headings = vec!["Output", "Relative error", "Centred error", "Cosine", "Top-1 agreement"];
    Table { headings, rows: rows.collect() }
}

/// Returns no text for a job that ran no graph.
pub fn table(report: &Report, style: Style) -> String {
    report.output_quality.iter().map(|quality| each_output(quality).render(style)).collect()
}

pub fn mixes_tried(report: &Report) -> Vec<String> {
    let line = |mix: &MixTried| {
        format!(
            "{}: output error {}, top-1 agreement {}{}",
            bytes(mix.output_bytes),
            Cell::precise(mix.relative_error).render(Style::Text),
            agreement(mix.top1_agreement).render(Style::Text),
            if mix.chosen { " (chosen)" } else { "" }
        )
    };
    report.output_quality.iter().flat_map(|quality| &quality.mixes_tried).map(line).collect()
}

/// A CSV file is one table, so the outputs and the mixes follow the tensors. Their figures have columns of
/// their own, which keeps the sums of the others right.
pub fn append_to_csv(tensors: &mut Table, quality: &OutputQuality) {
    let width = tensors.headings.len();
    let action = tensors.headings.iter().position(|&heading| heading == "action").unwrap_or(1);
    tensors.headings.extend(CSV_COLUMNS);
    tensors.rows.iter_mut().for_each(|row| row.extend(CSV_COLUMNS.map(|_| Cell::Missing)));
    let mut add =
        |name: &str, kind: &str, grade: Cell, figures: [Option<f64>; 4], bytes: Option<u64>| {
            let mut row = Vec::from_iter((0..width).map(|_| Cell::Missing));
            (row[0], row[action]) = (Cell::text(name), Cell::text(kind));
            row.extend(
                [grade].into_iter().chain(figures.map(Cell::precise)).chain([Cell::bytes(bytes)]),
            );
            tensors.rows.push(row);
        };
    let whole = [quality.relative_error, None, None, quality.top1_agreement];
    add("", "all_outputs", Cell::text(quality.grade.to_string()), whole, None);
    for output in &quality.outputs {
        let figures =
            [output.relative_error, output.centred_error, output.cosine, output.top1_agreement];
        add(&output.name, "output", Cell::Missing, figures, None);
    }
    for mix in &quality.mixes_tried {
        let kind = if mix.chosen { "mix_chosen" } else { "mix_tried" };
        let figures = [mix.relative_error, None, None, mix.top1_agreement];
        add("", kind, Cell::Missing, figures, Some(mix.output_bytes));
    }
}
