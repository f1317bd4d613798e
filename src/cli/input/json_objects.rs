//! Cuts JSON text into its top-level objects: one a line, spread over lines, or in one array.

use serde_json::{Map, Value as Json};

use super::text_stream::{TextStream, row_too_large};
use crate::model::text::quote;
use crate::model::{Error, Result, bail, error, limits};

pub(super) struct JsonObjects {
    text: TextStream,
    raw: String,
    in_array: bool,
    /// The line on which the last object starts.
    pub line: u64,
}

impl JsonObjects {
    pub fn new(text: TextStream) -> Self {
        Self { text, raw: String::new(), in_array: false, line: 0 }
    }

    pub fn read(&mut self) -> Result<Option<Map<String, Json>>> {
        if !self.find_object()? {
            return Ok(None);
        }
        self.line = self.text.line();
        let complete = self.cut_object()?;
        match serde_json::from_str(&self.raw) {
            Ok(object) => Ok(Some(object)),
            Err(error) if error.is_eof() && !complete => {
                Err(row_too_large().context(format_args!("line {}", self.line)))
            }
            Err(error) => Err(self.syntax_error(&error)),
        }
    }

    fn find_object(&mut self) -> Result<bool> {
        loop {
            let (line, next) = (self.text.line(), self.text.peek()?.chars().next());
            match next {
                None if self.in_array => bail!(InvalidRecord, "line {line}: the file ends before its array is closed"),
                None => return Ok(false),
                Some('{') => return Ok(true),
                Some('[') if !self.in_array => self.in_array = true,
                Some(']') if self.in_array => self.in_array = false,
                Some(c) if c.is_whitespace() || matches!(c, ',' | '\u{feff}') => {}
                Some(_) => {
                    let rest = self.text.peek()?.lines().next().unwrap_or_default();
                    bail!(InvalidRecord, "line {line}: expected a JSON object, found {}", quote(rest));
                }
            }
            self.text.consume(next.map_or(0, char::len_utf8));
        }
    }

    /// Copies text to `raw` up to the matching brace or the end. False if the row limit comes first.
    fn cut_object(&mut self) -> Result<bool> {
        self.raw.clear();
        let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
        loop {
            let chunk = self.text.peek()?;
            let end = chunk.bytes().position(|byte| {
                match byte {
                    _ if escaped => escaped = false,
                    b'\\' => escaped = in_string,
                    b'"' => in_string = !in_string,
                    b'{' if !in_string => depth += 1,
                    b'}' if !in_string => depth -= 1,
                    _ => {}
                }
                depth == 0
            });
            let length = end.map_or(chunk.len(), |end| end + 1);
            if self.raw.len() + length > limits::ROW_BYTES {
                return Ok(false);
            }
            self.raw.push_str(&chunk[..length]);
            self.text.consume(length);
            if end.is_some() || length == 0 {
                return Ok(true);
            }
        }
    }

    fn syntax_error(&self, error: &serde_json::Error) -> Error {
        if error.is_eof() {
            return error!(InvalidRecord, "line {}: the JSON object is never closed", self.line);
        }
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        match (self.line, error.line().saturating_sub(1) as u64, error.column()) {
            (start, 0, column) => error!(InvalidRecord, "line {start}, column {column}: invalid JSON: {cause}"),
            (start, below, column) => error!(
                InvalidRecord,
                "line {start}: the object that starts here is invalid JSON: {cause} at line {}, column {column}",
                start + below
            ),
        }
    }
}
