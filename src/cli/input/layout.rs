//! Finds the separator and the header of delimited text from its first rows.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::names::{clean, fold};
use super::options::{Format, InputOptions};
use super::records::{Record, Records};
use super::source::Source;
use crate::model::{Error, Result, error};

/// The likeliest last: commas also turn up inside the cells of files with another separator.
const SEPARATORS: [u8; 4] = *b",|;\t";
const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;

pub(super) struct Layout {
    pub separator: u8,
    /// The line of the header, or of the first row if there is no header.
    pub first_line: u64,
    /// One for each cell of a row. Empty where the header gives none.
    pub names: Vec<String>,
    /// Whether the writer put a space after each separator.
    pub padded: bool,
}

impl Layout {
    /// `expected_names` are names that the header is likely to hold.
    pub fn detect(source: &Source, options: &InputOptions, expected_names: &[String]) -> Result<Self> {
        let expected: HashSet<_> = expected_names.iter().filter(|_| !options.no_header).map(|n| fold(n)).collect();
        let announced = announced_separator(source, options)?;
        let given = options.separator.or(announced).or((options.format == Some(Format::Tsv)).then_some(b'\t'));
        let sample = |separator| Sample::read(source, options, separator, announced.is_some(), &expected);
        let mut best = sample(given.unwrap_or(SEPARATORS[0]))?;
        for separator in SEPARATORS[1..].iter().filter(|_| given.is_none()) {
            let other = sample(*separator)?;
            if other.usual_width > 1 && other.fitness() >= best.fitness() || other.fitness() > best.fitness() {
                best = other;
            }
        }
        if best.rows.is_empty() {
            return Err(best.failure.unwrap_or_else(|| error!(InvalidRecord, "the file is empty")));
        }
        let position = if options.skip_lines.is_some() { 0 } else { best.header_position(options) };
        let (header, body) = (&best.rows[position], &best.rows[position + 1..]);
        let mut names: Vec<_> = header.trimmed().map(|name| clean(if options.no_header { "" } else { name })).collect();
        if !options.no_header {
            fit_trailing_separator(&mut names, body);
        }
        let padded = header.width() > 1 && header.cells().skip(1).all(|cell| cell.text.starts_with(' '));
        Ok(Self { separator: best.separator, first_line: header.line, names, padded })
    }
}

/// Excel reads a first line like `sep=;`.
fn announced_separator(source: &Source, options: &InputOptions) -> Result<Option<u8>> {
    let mut line = String::new();
    source.text(options)?.read_line(&mut line)?;
    Ok(match line.trim_matches('"').as_bytes() {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator] => Some(*separator),
        _ => None,
    })
}

/// Some writers end every row with a separator but not the header, or the reverse. Only what all
/// rows do counts: in a single row, one more cell means that its values have shifted.
fn fit_trailing_separator(names: &mut Vec<String>, body: &[Record]) {
    let all_have = |width| !body.is_empty() && body.iter().all(|row| row.width() == width);
    if all_have(names.len() + 1) && body.iter().all(|row| row.trimmed().last() == Some("")) {
        names.push(String::new());
    } else if all_have(names.len() - 1) && names.last().is_some_and(String::is_empty) {
        names.pop();
    }
}

/// The first rows, as one separator splits them.
struct Sample {
    separator: u8,
    rows: Vec<Record>,
    /// For each row, how many of the expected names it holds.
    matches: Vec<usize>,
    usual_width: usize,
    failure: Option<Error>,
}

impl Sample {
    fn read(
        source: &Source,
        options: &InputOptions,
        separator: u8,
        skip_first: bool,
        expected: &HashSet<String>,
    ) -> Result<Self> {
        let mut text = source.text(options)?;
        text.skip_lines(skip_first.into())?;
        let mut records = Records::new(text, separator, !options.no_quotes);
        let (mut rows, mut bytes, mut failure) = (Vec::new(), 0, None);
        while rows.len() < SAMPLE_ROWS && (bytes < SAMPLE_BYTES || rows.len() < 2) {
            let mut record = Record::default();
            // A failure may only mean that this is the wrong separator. The full pass meets a real one again.
            if !records.read(&mut record).map_err(|error| failure = Some(error)).unwrap_or(false) {
                break;
            }
            bytes += record.raw().len();
            rows.push(record);
        }
        let count_matches =
            |row: &Record| row.filled().map(fold).collect::<HashSet<_>>().intersection(expected).count();
        let matches = rows.iter().map(count_matches).collect();
        let frequency = |width: &usize| (rows.iter().filter(|row| row.width() == *width).count(), *width);
        let usual_width = rows.iter().map(Record::width).max_by_key(frequency).unwrap_or(0);
        Ok(Self { separator, rows, matches, usual_width, failure })
    }

    /// The right separator lays the expected names bare, and cuts most rows into as many cells.
    fn fitness(&self) -> (usize, usize) {
        let regular = self.rows.iter().filter(|row| row.width() > 1 && row.width() == self.usual_width).count();
        let rows = self.rows.len() + usize::from(self.failure.is_some());
        (self.matches.iter().copied().max().unwrap_or(0), regular * SAMPLE_ROWS / rows.max(1))
    }

    fn header_position(&self, options: &InputOptions) -> usize {
        if options.no_header {
            return 0;
        }
        let is_regular = |row: &Record| row.width() == self.usual_width;
        let fullest = self.rows.iter().filter(|row| is_regular(row)).map(|row| row.filled().count()).max().unwrap_or(0);
        // Titles fill few cells, so after a few full rows the data has begun. Above a narrow table,
        // notes like `Exported,2024-01-15` pass for full rows, so the search goes further there.
        let is_full = |row: &Record| row.filled().count() * 2 > fullest && !row.raw().starts_with("# ");
        let mut full_rows = (0..self.rows.len()).filter(|at| is_full(&self.rows[*at]) && is_regular(&self.rows[*at]));
        let candidates = 0..full_rows.nth(if fullest > 2 { 2 } else { 9 }).map_or(self.rows.len(), |last| last + 1);
        let named = candidates.filter(|at| self.matches[*at] > 0);
        let named = named.max_by_key(|at| (self.matches[*at], is_full(&self.rows[*at]), Reverse(*at)));
        named.or_else(|| self.rows.iter().position(is_full)).unwrap_or(0)
    }
}
