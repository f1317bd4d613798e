//! Standard output: aligned tables for people, or one JSON object per line.

use std::io::{BufWriter, ErrorKind, Stdout, Write};

use comfy_table::{ColumnConstraint, Table, Width, presets};
use serde_json::Value as Json;

/// A longer cell pushes the rest of its own row aside.
const WIDTH_MAX: usize = 60;
const GAP: u16 = 2;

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
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().take(WIDTH_MAX).count().max(*width);
            }
        }
        let fits = |row: &Vec<String>| row.iter().all(|cell| cell.chars().nth(WIDTH_MAX).is_none());
        for rows in rows.chunk_by(|row, next| fits(row) && fits(next)) {
            if fits(&rows[0]) { self.align(rows) } else { self.overflow(&rows[0]) }
        }
    }

    fn align(&mut self, rows: &[Vec<String>]) {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).add_rows(rows);
        let needed = table.column_max_content_widths();
        for ((column, width), needed) in table.column_iter_mut().zip(&mut self.widths).zip(needed) {
            *width = usize::from(needed).max(*width);
            column.set_padding((0, GAP)).set_constraint(ColumnConstraint::Absolute(Width::Fixed(*width as u16 + GAP)));
        }
        for line in table.lines() {
            check(writeln!(self.out, "{}", line.trim_end()));
        }
    }

    /// In a table, a long cell would be wrapped, or have every other row padded to its length.
    fn overflow(&mut self, row: &[String]) {
        let line = String::from_iter(row.iter().zip(&self.widths).map(|(cell, width)| format!("{cell:width$}  ")));
        check(writeln!(self.out, "{}", line.trim_end()));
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
