//! Decodes bytes strictly and counts lines, which may end in LF, CRLF or CR.

use std::io::{self, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding};

use crate::model::{Error, ErrorCode, Result, error, limits};

/// Marks a failure that another encoding might not have.
pub(super) const UNDECODABLE: ErrorCode = ErrorCode::Damaged;

const CHUNK_BYTES: u64 = 32 << 10;

pub(super) struct TextStream {
    bytes: Box<dyn Read>,
    decoder: Decoder,
    raw: Vec<u8>,
    text: String,
    consumed: usize,
    /// What comes after `text`, if not more text. A failure waits here until its line is reached.
    end: Option<Result<(), Error>>,
    line: u64,
    after_cr: bool,
}

impl TextStream {
    pub fn new(bytes: Box<dyn Read>, encoding: &'static Encoding) -> Self {
        let decoder = encoding.new_decoder_with_bom_removal();
        Self { bytes, decoder, raw: Vec::new(), text: String::new(), consumed: 0, end: None, line: 1, after_cr: false }
    }

    /// The number of the line that the next character is on.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// Some of the text that comes next. It is empty only at the end.
    pub fn peek(&mut self) -> Result<&str> {
        while self.consumed == self.text.len() {
            match &self.end {
                None => self.decode_chunk(),
                Some(Ok(())) => break,
                Some(Err(error)) => return Err(error.clone().context(format_args!("line {}", self.line))),
            }
        }
        Ok(&self.text[self.consumed..])
    }

    pub fn consume(&mut self, length: usize) {
        for byte in &self.text.as_bytes()[self.consumed..][..length] {
            self.line += u64::from(*byte == b'\r' || (*byte == b'\n' && !self.after_cr));
            self.after_cr = *byte == b'\r';
        }
        self.consumed += length;
    }

    /// Appends a line to `row` and gives its ending, which is empty at the end of the text.
    pub fn read_line(&mut self, row: &mut String) -> Result<&'static str> {
        loop {
            let chunk = self.peek()?;
            if chunk.is_empty() {
                return Ok("");
            }
            let end = chunk.bytes().position(|byte| byte == b'\n' || byte == b'\r');
            let length = end.unwrap_or(chunk.len());
            if row.len() + length > limits::ROW_BYTES {
                return Err(row_too_large().context(format_args!("line {}", self.line)));
            }
            row.push_str(&chunk[..length]);
            self.consumed += length;
            self.after_cr = false;
            if end.is_some() {
                self.consume(1);
                if !self.after_cr {
                    return Ok("\n");
                }
                let has_lf = self.peek()?.starts_with('\n');
                self.consume(has_lf.into());
                return Ok(if has_lf { "\r\n" } else { "\r" });
            }
        }
    }

    pub fn skip_lines(&mut self, count: u64) -> Result<()> {
        for _ in 0..count {
            if self.read_line(&mut String::new())?.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn decode_chunk(&mut self) {
        self.raw.clear();
        self.text.clear();
        self.consumed = 0;
        let read = self.bytes.by_ref().take(CHUNK_BYTES).read_to_end(&mut self.raw);
        let last = matches!(read, Ok(0));
        // No byte decodes to more than three, and the decoder may hold a few from the chunk before.
        self.text.reserve(self.raw.len() * 3 + 32);
        let (decoded, _) = self.decoder.decode_to_string_without_replacement(&self.raw, &mut self.text, last);
        self.end = match read {
            _ if decoded != DecoderResult::InputEmpty => {
                let name = self.decoder.encoding().name();
                let message = format!("the text is not valid {name}; name its encoding with --encoding");
                Some(Err(Error::new(UNDECODABLE, message)))
            }
            Err(error) => Some(Err(read_failure(error))),
            Ok(_) => last.then_some(Ok(())),
        };
    }
}

pub(super) fn row_too_large() -> Error {
    error!(TooLarge, "the row is larger than the limit of {} MiB", limits::ROW_BYTES >> 20)
}

pub(super) fn read_failure(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => error!(InvalidRecord, "the gzip data is cut short"),
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            error!(InvalidRecord, "the gzip data is damaged ({error})")
        }
        _ => error.into(),
    }
}
