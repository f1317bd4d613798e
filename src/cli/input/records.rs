//! Splits delimited text into cells. The `csv` crate cannot serve here: it does not tell which
//! cells were quoted, and it takes an unclosed quote for a cell that runs to the end of the file.

use super::text_stream::TextStream;
use crate::model::{ErrorCode, Result, bail, limits};

/// Leaves room for the empty columns that a spreadsheet saves.
const MAX_CELLS: usize = 4 * limits::COLUMNS + 1;

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub text: &'a str,
    pub quoted: bool,
}

#[derive(Clone, Default)]
pub(super) struct Record {
    /// The line on which the record starts.
    pub line: u64,
    raw: String,
    /// The cells that had doubled quotes, and so are not a slice of `raw`.
    unescaped: String,
    spans: Vec<Span>,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    quoted: bool,
    escaped: bool,
}

impl Record {
    pub fn width(&self) -> usize {
        self.spans.len()
    }

    pub fn raw(&self) -> &str {
        &self.raw
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        self.spans.iter().map(|span| {
            let text = if span.escaped { &self.unescaped } else { &self.raw };
            Cell { text: &text[span.start..span.end], quoted: span.quoted }
        })
    }

    pub fn trimmed(&self) -> impl Iterator<Item = &str> {
        self.cells().map(|cell| trim(cell.text))
    }

    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.trimmed().filter(|text| !text.is_empty())
    }
}

/// `str::trim`, but quick when there is nothing to trim.
#[inline]
pub(super) fn trim(text: &str) -> &str {
    match text.as_bytes() {
        [first, .., last] if first.is_ascii_graphic() && last.is_ascii_graphic() => text,
        [only] if only.is_ascii_graphic() => text,
        _ => text.trim(),
    }
}

pub(super) struct Records {
    text: TextStream,
    separator: u8,
    quotes: bool,
    line_ending: &'static str,
}

impl Records {
    pub fn new(text: TextStream, separator: u8, quotes: bool) -> Self {
        Self { text, separator, quotes, line_ending: "" }
    }

    /// Reads the next record that is not blank.
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        while !self.text.peek()?.is_empty() {
            record.line = self.text.line();
            record.raw.clear();
            record.unescaped.clear();
            record.spans.clear();
            self.line_ending = self.text.read_line(&mut record.raw)?;
            self.split(record)?;
            // DOS programs end a file with Ctrl-Z.
            if record.filled().next().is_some() && record.raw != "\x1a" {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn split(&mut self, record: &mut Record) -> Result<()> {
        let may_be_quoted = self.quotes && record.raw.contains('"');
        let mut start = 0;
        while start <= record.raw.len() {
            if record.spans.len() == MAX_CELLS {
                bail!(TooLarge, "line {}: a table has at most {} columns", record.line, limits::COLUMNS);
            }
            if may_be_quoted && let Some(end) = self.push_quoted(record, start)? {
                start = end + 1;
                continue;
            }
            let rest = &record.raw.as_bytes()[start..];
            let end = start + rest.iter().position(|byte| *byte == self.separator).unwrap_or(rest.len());
            record.spans.push(Span { start, end, quoted: false, escaped: false });
            start = end + 1;
        }
        Ok(())
    }

    /// If the cell at `cell_start` is quoted, adds it and gives the position of its separator.
    fn push_quoted(&mut self, record: &mut Record, cell_start: usize) -> Result<Option<usize>> {
        let opening = self.skip_spaces(&record.raw, cell_start);
        if record.raw.as_bytes().get(opening) != Some(&b'"') {
            return Ok(None);
        }
        let (line, column, first_length) = (record.line, record.spans.len() + 1, record.raw.len());
        let (mut at, mut escaped) = (opening + 1, false);
        let closing = loop {
            match record.raw[at..].find('"').map(|offset| at + offset) {
                Some(quote) if record.raw[quote + 1..].starts_with('"') => (at, escaped) = (quote + 2, true),
                Some(quote) => break quote,
                None => {
                    at = record.raw.len();
                    self.continue_on_next_line(record, column)?;
                }
            }
        };
        let after = self.skip_spaces(&record.raw, closing + 1);
        if record.raw.as_bytes().get(after).is_some_and(|byte| *byte != self.separator) {
            // Most writers of TSV never quote, so there this is a text that begins with a quotation.
            if self.separator == b'\t' && record.raw.len() == first_length {
                return Ok(None);
            }
            bail!(
                InvalidRecord,
                "line {line}, column {column}: a quote is not closed, or text follows the closing quote; \
                 write a quote within quotes as \"\", or pass --no-quotes"
            );
        }
        let (mut start, mut end) = (opening + 1, closing);
        if escaped {
            let text = record.raw[start..end].replace("\"\"", "\"");
            (start, end) = (record.unescaped.len(), record.unescaped.len() + text.len());
            record.unescaped.push_str(&text);
        }
        record.spans.push(Span { start, end, quoted: true, escaped });
        Ok(Some(after))
    }

    fn continue_on_next_line(&mut self, record: &mut Record, column: usize) -> Result<()> {
        let line = record.line;
        if self.line_ending.is_empty() {
            bail!(
                InvalidRecord,
                "line {line}, column {column}: a quote is never closed; close it, or pass --no-quotes"
            );
        }
        record.raw.push_str(self.line_ending);
        self.line_ending = match self.text.read_line(&mut record.raw) {
            Err(error) if error.code == ErrorCode::TooLarge => bail!(
                TooLarge,
                "line {line}, column {column}: a quote is not closed within the row limit of {} MiB",
                limits::ROW_BYTES >> 20
            ),
            ending => ending?,
        };
        Ok(())
    }

    fn skip_spaces(&self, raw: &str, from: usize) -> usize {
        from + raw.as_bytes()[from..].iter().take_while(|byte| **byte == b' ' && self.separator != b' ').count()
    }
}
