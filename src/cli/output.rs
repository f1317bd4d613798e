//! Standard output: aligned tables for people, or one JSON object per line.

use std::io::{BufWriter, ErrorKind, Stdout, Write};

use serde_json::Value as Json;
use unicode_width::UnicodeWidthStr;

/// One long cell does not widen its whole column.
const COLUMN_WIDTH_MAX: usize = 60;

pub struct Output {
    pub json: bool,
    out: BufWriter<Stdout>,
    /// Of the table being printed. They only grow, so a long table needs no second pass.
    widths: Vec<usize>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, out: BufWriter::with_capacity(64 << 10, std::io::stdout()), widths: Vec::new() }
    }

    pub fn line(&mut self, line: impl std::fmt::Display) {
        self.widths.clear();
        check(writeln!(self.out, "{line}"));
    }

    /// Prints `json` for scripts, or `sentence` for people.
    pub fn report(&mut self, json: Json, sentence: impl std::fmt::Display) {
        if self.json { self.line(json) } else { self.line(sentence) }
    }

    /// Prints objects that all have the same keys. Calls in a row continue one table.
    pub fn records(&mut self, records: impl IntoIterator<Item = Json>) {
        if self.json {
            return records.into_iter().for_each(|record| self.line(record));
        }
        let mut rows: Vec<Vec<String>> = Vec::new();
        for record in
            records.into_iter().filter_map(|record| if let Json::Object(cells) = record { Some(cells) } else { None })
        {
            if self.widths.is_empty() {
                self.widths = vec![0; record.len()];
                rows.push(record.keys().map(|key| printable(key)).collect());
            }
            rows.push(record.values().map(cell).collect());
        }
        for row in &rows {
            self.widths
                .iter_mut()
                .zip(row)
                .for_each(|(width, cell)| *width = cell.width().min(COLUMN_WIDTH_MAX).max(*width));
        }
        for row in rows {
            let padded = row
                .iter()
                .zip(&self.widths)
                .map(|(cell, width)| format!("{cell}{}", " ".repeat(width.saturating_sub(cell.width()))));
            check(writeln!(self.out, "{}", padded.collect::<Vec<_>>().join("  ").trim_end()));
        }
    }

    pub fn flush(&mut self) {
        check(self.out.flush());
    }
}

fn cell(value: &Json) -> String {
    match value {
        Json::Null => "NULL".into(),
        Json::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
}

/// Users' text must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

/// A reader such as `head` that has had enough is no error.
fn check(written: std::io::Result<()>) {
    match written {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            eprintln!("tabletd: cannot write to standard output: {error}");
            std::process::exit(2)
        }
    }
}
