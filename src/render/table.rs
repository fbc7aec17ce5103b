//! Tables as aligned text, Markdown and CSV. Users' text stays text in each.

use crate::engine::report::four_digits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Text,
    Markdown,
    Csv,
}

impl Style {
    /// Makes text safe to show: no control characters, no markup, and no spreadsheet formula.
    pub fn escape(self, text: &str) -> String {
        if self == Self::Csv {
            let formula = text.trim_start().starts_with(['=', '+', '-', '@'])
                || text.starts_with(['\t', '\r']);
            return if formula { format!("'{text}") } else { text.to_owned() };
        }
        let characters: Vec<char> = text.chars().collect();
        let mut escaped = String::with_capacity(text.len());
        for (index, &character) in characters.iter().enumerate() {
            let is_word = |at: Option<usize>| {
                at.and_then(|at| characters.get(at)).is_some_and(|c| c.is_alphanumeric())
            };
            match character {
                _ if character.is_control() => escaped.extend(character.escape_default()),
                _ if self == Self::Text => escaped.push(character),
                '_' if is_word(index.checked_sub(1)) && is_word(Some(index + 1)) => {
                    escaped.push('_')
                }
                '<' => escaped.push_str("&lt;"),
                '>' => escaped.push_str("&gt;"),
                '&' => escaped.push_str("&amp;"),
                '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '@' => {
                    escaped.extend(['\\', character])
                }
                _ => escaped.push(character),
            }
        }
        escaped
    }
}

/// CSV prints a value in full, and the other styles round it for reading.
pub enum Cell {
    Text(String),
    Bytes(i64),
    /// The value is shown with this many decimals and this unit.
    Fixed(f64, usize, &'static str),
    /// The value is shown with four significant digits.
    Precise(f64),
    Missing,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn shape(extents: &[u64]) -> Self {
        Self::Text(extents.iter().map(u64::to_string).collect::<Vec<_>>().join("x"))
    }

    pub fn bytes(bytes: Option<u64>) -> Self {
        bytes.map_or(Self::Missing, |bytes| Self::Bytes(bytes as i64))
    }

    pub fn fixed(value: Option<f64>, decimals: usize, unit: &'static str) -> Self {
        value.map_or(Self::Missing, |value| Self::Fixed(value, decimals, unit))
    }

    pub fn precise(value: Option<f64>) -> Self {
        value.map_or(Self::Missing, Self::Precise)
    }

    pub fn render(&self, style: Style) -> String {
        match (self, style) {
            (Self::Text(text), _) => style.escape(text),
            (Self::Bytes(bytes), Style::Csv) => bytes.to_string(),
            (Self::Fixed(value, ..) | Self::Precise(value), Style::Csv) => format!("{value:?}"),
            (Self::Bytes(bytes), _) => decimal_bytes(*bytes),
            (Self::Fixed(value, decimals, unit), _) => format!("{value:.decimals$}{unit}"),
            (Self::Precise(value), _) => four_digits(*value),
            (Self::Missing, _) => "N/A".to_owned(),
        }
    }
}

fn decimal_bytes(bytes: i64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.iter().find(|(size, _)| bytes.abs() as f64 >= *size) {
        Some((size, unit)) => format!("{:.2} {unit}", bytes as f64 / size),
        None => format!("{bytes} B"),
    }
}

pub struct Table {
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn render(&self, style: Style) -> String {
        match style {
            Style::Text => self.aligned(),
            Style::Markdown => self.markdown(),
            Style::Csv => self.csv(),
        }
    }

    /// Yields the headings and then the rows. Each line is made when it is needed, since all together would
    /// be large.
    fn lines(&self, style: Style) -> impl Iterator<Item = Vec<String>> {
        let headings = self.headings.iter().map(|heading| (*heading).to_owned()).collect();
        let line = move |row: &Vec<Cell>| row.iter().map(|cell| cell.render(style)).collect();
        std::iter::once(headings).chain(self.rows.iter().map(line))
    }

    fn left_aligned(&self) -> Vec<bool> {
        let is_text =
            |column: usize| self.rows.iter().all(|row| matches!(row[column], Cell::Text(_)));
        (0..self.headings.len()).map(is_text).collect()
    }

    fn aligned(&self) -> String {
        let (left_aligned, mut widths) = (self.left_aligned(), vec![0; self.headings.len()]);
        for line in self.lines(Style::Text) {
            for (width, cell) in widths.iter_mut().zip(line) {
                *width = cell.chars().count().max(*width);
            }
        }
        let pad = |(column, cell): (usize, &String)| match (
            left_aligned[column],
            widths[column].min(120),
        ) {
            (true, width) => format!("{cell:<width$}"),
            (false, width) => format!("{cell:>width$}"),
        };
        let join =
            |line: Vec<String>| line.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ");
        self.lines(Style::Text).map(|line| join(line).trim_end().to_owned() + "\n").collect()
    }

    fn markdown(&self) -> String {
        let rule = |left: bool| if left { "---" } else { "--:" }.to_owned();
        let mut lines = self.lines(Style::Markdown);
        let start =
            lines.next().into_iter().chain([self.left_aligned().into_iter().map(rule).collect()]);
        start.chain(lines).map(|line| format!("| {} |\n", line.join(" | "))).collect()
    }

    fn csv(&self) -> String {
        let mut writer = csv::Writer::from_writer(Vec::new());
        // The lines are of one length and are text, and a vector takes any write.
        let _ = self.lines(Style::Csv).try_for_each(|line| writer.write_record(line));
        String::from_utf8(writer.into_inner().unwrap_or_default()).unwrap_or_default()
    }
}
