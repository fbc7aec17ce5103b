//! A report for people and spreadsheets, worst tensors first.

use super::{
    CalibrationUsed, Cell, ModelQuality, Report, SizeTried, StageTime, Style, Table, TensorReport,
};
use crate::engine::plan::RuntimeFit;

pub fn caveat(is_evaluated: bool) -> &'static str {
    if is_evaluated {
        "Predictions were compared on one text: evaluate the model on your own task too."
    } else {
        "Weight error is not model quality: evaluate the model on your own task."
    }
}

type Column = (&'static str, fn(&TensorReport) -> Cell);

const COLUMNS: [Column; 24] = [
    ("name", |t| Cell::text(&t.fate.name)),
    ("shape", |t| Cell::shape(&t.fate.shape)),
    ("dtype", |t| Cell::text(&t.fate.dtype)),
    ("action", |t| Cell::text(&t.fate.action)),
    ("reason", |t| Cell::text(t.fate.reason.clone().unwrap_or_default())),
    ("scheme", |t| Cell::text(t.fate.scheme.clone().unwrap_or_default())),
    ("original_bytes", |t| Cell::bytes(Some(t.fate.sizes.original_bytes))),
    ("output_bytes", |t| Cell::bytes(Some(t.fate.sizes.output_bytes))),
    ("saved_bytes", |t| Cell::Bytes(t.fate.sizes.saved_bytes)),
    ("compression_ratio", |t| Cell::fixed(t.fate.sizes.compression_ratio, 2, "x")),
    ("reduction_percent", |t| Cell::fixed(t.fate.sizes.reduction_percent, 1, "%")),
    ("bits_per_weight", |t| Cell::fixed(t.fate.sizes.bits_per_weight, 2, "")),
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
const MAIN_COLUMNS: [Column; 8] = [
    ("Tensor", |t| Cell::text(&t.fate.name)),
    ("Shape", |t| Cell::shape(&t.fate.shape)),
    ("Result", |t| Cell::text(t.fate.outcome())),
    ("Before", |t| Cell::bytes(Some(t.fate.sizes.original_bytes))),
    ("After", |t| Cell::bytes(Some(t.fate.sizes.output_bytes))),
    ("Error", |t| Cell::fixed(t.errors.relative_error.map(|error| 100.0 * error), 2, "%")),
    ("SQNR", |t| Cell::fixed(t.errors.sqnr_db, 1, " dB")),
    ("Zeros", |t| Cell::fixed(t.zero_ratio.map(|share| 100.0 * share), 1, "%")),
];

/// Indented, so that neither a terminal nor Markdown reads anything into it.
pub fn code_block(line: &str) -> String {
    format!("    {}\n", Style::Text.escape(line))
}

impl StageTime {
    pub fn describe(&self) -> String {
        format!("{}: {:.2} s", self.stage, self.seconds)
    }
}

impl Report {
    /// `None` unless the result is graded.
    pub fn headline(&self) -> Option<String> {
        self.model_quality.as_ref()?.headline()
    }

    /// What running the model showed, if it was run.
    pub fn model_figures(&self) -> Vec<(&'static str, Cell)> {
        let quality = self.model_quality.iter().flat_map(ModelQuality::figures);
        quality.chain(self.calibration.iter().map(CalibrationUsed::figure)).collect()
    }

    /// `None` for a report of an older release.
    pub fn loads_in(&self) -> Option<String> {
        (!self.runtimes.is_empty())
            .then(|| format!("Loads in: {}", RuntimeFit::loading(&self.runtimes)))
    }

    pub fn render(&self, style: Style) -> String {
        let tensors = self.tensor_table(&COLUMNS, usize::MAX).render(style);
        if style == Style::Csv {
            tensors
        } else {
            self.sections(style, "Tensors, worst first", tensors)
        }
    }

    /// As much as suits a terminal.
    pub fn render_brief(&self) -> String {
        let title = format!(
            "Tensors, the worst {} of {}",
            BRIEF_ROWS.min(self.tensors.len()),
            self.tensors.len()
        );
        self.sections(Style::Text, &title, self.main_columns(BRIEF_ROWS).render(Style::Text))
    }

    /// The worst `count` tensors, with the columns that people look at.
    pub fn main_columns(&self, count: usize) -> Table {
        self.tensor_table(&MAIN_COLUMNS, count)
    }

    fn sections(&self, style: Style, tensors_title: &str, tensors: String) -> String {
        let heading = |title: &str| {
            if style == Style::Markdown {
                format!("## {title}\n\n")
            } else {
                format!("{title}\n\n")
            }
        };
        let list = |items: Vec<String>| {
            items.iter().map(|item| format!("- {}\n", style.escape(item))).collect::<String>()
        };
        let warnings =
            self.warnings.iter().map(|warning| format!("{}: {}", warning.code, warning.message));
        let checks = self
            .checks
            .iter()
            .map(|c| format!("{}: {}", if c.passed { "PASS" } else { "FAIL" }, c.describe()));
        let stages = self.stages.iter().map(StageTime::describe);
        let headline = self.headline().map(|line| style.escape(&line) + "\n");
        let sections = [
            ("Quality", headline.unwrap_or_default()),
            ("Run it", self.command.as_deref().map(code_block).unwrap_or_default()),
            ("Warnings", list(warnings.collect())),
            (
                "Summary",
                format!(
                    "{}\n{}\n",
                    self.summary_table().render(style),
                    caveat(self.model_quality.is_some())
                ),
            ),
            ("Runtimes", list(Vec::from_iter(self.loads_in()))),
            ("Limits", list(checks.collect())),
            ("Sizes tried", list(self.sizes_tried.iter().map(SizeTried::describe).collect())),
            ("Time", list(stages.collect())),
            (tensors_title, tensors),
        ];
        let filled = sections.iter().filter(|(_, body)| !body.is_empty());
        filled.map(|(title, body)| heading(title) + body).collect::<Vec<_>>().join("\n")
    }

    pub fn summary_table(&self) -> Table {
        let (summary, sizes, errors) = (&self.summary, &self.summary.sizes, &self.summary.errors);
        let figures = [
            ("Original size", Cell::bytes(Some(sizes.original_bytes))),
            ("Output size", Cell::bytes(Some(sizes.output_bytes))),
            ("Saved", Cell::Bytes(sizes.saved_bytes)),
            ("Dropped", Cell::bytes(Some(summary.dropped_bytes))),
            ("Compression ratio", Cell::fixed(sizes.compression_ratio, 2, "x")),
            ("Reduction", Cell::fixed(sizes.reduction_percent, 1, "%")),
            ("Bits per weight", Cell::fixed(sizes.bits_per_weight, 2, "")),
            (
                "Tensors quantized",
                Cell::text(format!("{} of {}", summary.quantized_count, summary.tensor_count)),
            ),
            (
                "SQNR",
                if errors.is_exact() {
                    Cell::text("exact")
                } else {
                    Cell::fixed(errors.sqnr_db, 2, " dB")
                },
            ),
            ("Relative error", Cell::precise(errors.relative_error)),
            ("Mean absolute error", Cell::precise(errors.mean_abs_error)),
            ("Max absolute error", Cell::precise(errors.max_abs_error)),
            ("RMSE", Cell::precise(errors.rmse)),
            ("Cosine", Cell::fixed(errors.cosine, 6, "")),
        ];
        let adapter = self.adapter.as_ref().map(|words| ("Adapter", Cell::text(words)));
        let figures = self.model_figures().into_iter().chain(adapter).chain(figures);
        let rows = figures.map(|(name, value)| vec![Cell::text(name), value]).collect();
        Table { headings: vec!["Figure", "Value"], rows }
    }

    fn tensor_table(&self, columns: &[Column], count: usize) -> Table {
        let mut tensors: Vec<_> = self.tensors.iter().collect();
        tensors.sort_by(|a, b| b.errors.badness().total_cmp(&a.errors.badness()));
        let row = |tensor| columns.iter().map(|(_, cell)| cell(tensor)).collect();
        Table {
            headings: columns.iter().map(|(heading, _)| *heading).collect(),
            rows: tensors.into_iter().take(count).map(row).collect(),
        }
    }
}
