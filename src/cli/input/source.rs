//! The bytes of a file, readable any number of times, and what kind of bytes they are.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use flate2::read::MultiGzDecoder;

use super::options::{Format, InputOptions};
use super::text_stream::{TextStream, UNDECODABLE, read_failure};
use crate::model::{Error, ErrorCode, IoContext, Result, bail};

const HEAD_BYTES: u64 = 4096;

/// Files that people mistake for loadable ones, by their first bytes.
const OTHER_FORMATS: [(&[u8], &str); 8] = [
    (b"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it through `zstd -dc`"),
    (b"\xfd7zXZ\0", "compressed with xz; pipe it through `xz -dc`"),
    (b"BZh91AY", "compressed with bzip2; pipe it through `bzip2 -dc`"),
    (b"ARROW1\0", "an Arrow file; save it as Parquet"),
    (b"\xff\xfe\0\0", "UTF-32 text; save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32 text; save it as UTF-8"),
];

/// How far the current pass has come: in bytes of the file, or in rows for Parquet.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    done: Arc<AtomicU64>,
    total: Arc<AtomicU64>,
}

impl Progress {
    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    pub(super) fn set(&self, done: u64, total: u64) {
        self.done.store(done, Relaxed);
        self.total.store(total, Relaxed);
    }
}

pub(super) struct Source {
    file: Arc<File>,
    /// Fixed at the start, so that both passes see the same rows of a file that is still growing.
    length: u64,
    gzipped: bool,
    parquet: bool,
    encoding: &'static Encoding,
    encoding_is_guess: bool,
    pub progress: Progress,
}

impl Source {
    pub fn open(path: &Path, options: &InputOptions) -> Result<Self> {
        let file = if path == Path::new("-") { spool(io::stdin().lock())? } else { open_seekable(path)? };
        let length = file.metadata().at(path)?.len();
        let mut source = Self {
            file: Arc::new(file),
            length,
            gzipped: false,
            parquet: false,
            encoding: UTF_8,
            encoding_is_guess: false,
            progress: Progress::default(),
        };
        source.gzipped = source.head()?.starts_with(b"\x1f\x8b");
        let head = source.head()?;
        if let Some((_, what)) = OTHER_FORMATS.iter().find(|(magic, _)| head.starts_with(magic)) {
            bail!(InvalidRecord, "the file is {what}");
        }
        // A header may start with PAR1 too, but no control character follows it there.
        source.parquet = head.starts_with(b"PAR1") && head.iter().take(16).any(|byte| is_binary(*byte));
        let known = Encoding::for_bom(&head).map(|(encoding, _)| encoding).or(options.encoding);
        let known = known.or_else(|| unmarked_utf16(&head));
        let binary = head.iter().filter(|byte| is_binary(**byte)).count() > head.len() / 16 + 2;
        if binary && known.is_none() && !source.parquet && options.format.is_none() {
            bail!(InvalidRecord, "the file is neither text nor Parquet");
        }
        source.encoding = known.unwrap_or(UTF_8);
        source.encoding_is_guess = known.is_none();
        source.progress.set(0, length);
        Ok(source)
    }

    pub fn format(&self, options: &InputOptions) -> Result<Format> {
        if let Some(format) = options.format.or(self.parquet.then_some(Format::Parquet)) {
            return Ok(format);
        }
        let mut text = self.text(options)?;
        let mut start = String::new();
        while start.len() < HEAD_BYTES as usize {
            let chunk = text.peek()?;
            if chunk.is_empty() {
                break;
            }
            start.push_str(chunk);
            let length = chunk.len();
            text.consume(length);
        }
        let is_json = options.separator.is_none() && looks_like_json(&start);
        Ok(if is_json { Format::Jsonl } else { Format::Csv })
    }

    /// The text from the first line that `--skip-lines` leaves.
    pub fn text(&self, options: &InputOptions) -> Result<TextStream> {
        let mut text = TextStream::new(self.bytes(), self.encoding);
        text.skip_lines(options.skip_lines.unwrap_or(0))?;
        Ok(text)
    }

    /// The content as a plain file, for a format that seeks.
    pub fn unpacked(&self) -> Result<File> {
        if self.gzipped { spool(self.bytes()) } else { Ok(self.file.try_clone()?) }
    }

    /// Runs a pass, and runs it again if text that was taken for UTF-8 proves to be Windows-1252.
    pub fn settling_encoding<T>(&mut self, pass: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let mut outcome = pass(self);
        let undecodable = outcome.as_ref().is_err_and(|error| error.code == UNDECODABLE);
        if undecodable && self.encoding_is_guess && self.is_western_text().map_err(read_failure)? {
            self.encoding = WINDOWS_1252;
            outcome = pass(self);
        }
        outcome
            .map_err(|error| if error.code == UNDECODABLE { error.with_code(ErrorCode::InvalidRecord) } else { error })
    }

    /// Any bytes decode as Windows-1252, so other encodings must be ruled out: Western text has its
    /// accents among plain letters, and has no stretch that is valid UTF-8.
    fn is_western_text(&self) -> io::Result<bool> {
        let mut bytes = BufReader::new(self.bytes());
        let mut run = Vec::new();
        loop {
            let chunk = bytes.fill_buf()?;
            for byte in chunk.iter().chain(chunk.is_empty().then_some(&b'\n')) {
                if !byte.is_ascii() {
                    run.push(*byte);
                } else if !run.is_empty() {
                    if str::from_utf8(&run).is_ok() {
                        return Ok(false);
                    }
                    run.clear();
                }
                if run.len() > 3 {
                    return Ok(false);
                }
            }
            match chunk.len() {
                0 => return Ok(true),
                length => bytes.consume(length),
            }
        }
    }

    fn head(&self) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.bytes().take(HEAD_BYTES).read_to_end(&mut head).map_err(read_failure)?;
        Ok(head)
    }

    fn bytes(&self) -> Box<dyn Read> {
        let pass = Pass { file: self.file.clone(), offset: 0, length: self.length, progress: self.progress.clone() };
        if self.gzipped { Box::new(MultiGzDecoder::new(pass)) } else { Box::new(pass) }
    }
}

/// One reading of the file from its start.
struct Pass {
    file: Arc<File>,
    offset: u64,
    length: u64,
    progress: Progress,
}

impl Read for Pass {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.length - self.offset).min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::other("the file shrank while it was being read"));
        }
        self.offset += count as u64;
        self.progress.set(self.offset, self.length);
        Ok(count)
    }
}

fn open_seekable(path: &Path) -> Result<File> {
    let file = File::open(path).at(path)?;
    let metadata = file.metadata().at(path)?;
    if metadata.is_dir() {
        bail!(InvalidRequest, "{} is a folder; name one file", path.display());
    }
    if metadata.is_file() { Ok(file) } else { spool(file) }
}

fn spool(mut stream: impl Read) -> Result<File> {
    let copied = tempfile::tempfile().and_then(|mut file| io::copy(&mut stream, &mut file).map(|_| file));
    copied.map_err(|error| {
        let folder = std::env::temp_dir();
        Error::from(error).context(format_args!("copying the input to {} (set by TMPDIR)", folder.display()))
    })
}

fn is_binary(byte: u8) -> bool {
    byte < 0x1b && !byte.is_ascii_whitespace()
}

/// Digits, separators and Latin letters have a zero in their high byte.
fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let zeros = |side: usize| head.chunks_exact(2).filter(|unit| unit[side] == 0).count();
    let mostly = |high: usize, low: usize| zeros(high) > head.len() / 8 && zeros(low) <= zeros(high) / 8;
    mostly(1, 0).then_some(UTF_16LE).or(mostly(0, 1).then_some(UTF_16BE))
}

/// A header like `[id],[name]` or `{a},{b}` is not JSON.
fn looks_like_json(start: &str) -> bool {
    let is_remark = |line: &&str| line.is_empty() || ["//", "#", "```"].iter().any(|mark| line.starts_with(mark));
    let lines = start.split(['\n', '\r']).map(str::trim).skip_while(is_remark);
    let signs: String = lines.flat_map(str::chars).filter(|c| !c.is_whitespace()).take(2).collect();
    matches!(signs.as_str(), "{\"" | "{'" | "{}" | "{" | "[{" | "[[" | "[\"" | "[]")
}
