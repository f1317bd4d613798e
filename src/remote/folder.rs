//! What a folder needs to behave like an object store, where a file is whole as soon as it has a name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_setfl};
use tempfile::TempPath;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::{IO_TIMEOUT, IfTaken};

/// Starts the name under which a file in a folder is written before it is given its own.
pub const STAGING_PREFIX: &str = ".staged-";

const DIRECT_PIECE_BYTES: usize = 1 << 20;
const DIRECT_ALIGNMENT: usize = 4096;

/// The path that a staged file was to get. A crash can leave such a file behind.
pub fn staged_for(path: &str) -> Option<String> {
    let (directory, name) = path.rsplit_once('/')?;
    let own_name = name.strip_prefix(STAGING_PREFIX)?.get(Hyphenated::LENGTH + 1..)?;
    Some(format!("{directory}/{own_name}"))
}

/// The contents are durable before the name appears. The name is not, until its directories are synced.
pub fn place(target: &Path, if_taken: IfTaken, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let directory = target.parent().unwrap_or(target);
    let name = target.file_name().unwrap_or_default().display();
    fs::create_dir_all(directory)?;
    let staged = TempPath::try_from_path(directory.join(format!("{STAGING_PREFIX}{}-{name}", Uuid::new_v4())))?;
    let mut file = File::create(&staged)?;
    fill(&mut file)?;
    file.sync_all()?;
    // Few of these are read again, and they would push rows out of the page cache.
    let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
    drop(file);
    match if_taken {
        IfTaken::Keep => Ok(staged.persist_noclobber(target)?),
        IfTaken::Replace => Ok(staged.persist(target)?),
    }
}

/// Writes past the page cache, where the file system can. One sync of many megabytes would hold up those of the logs.
pub fn write_directly(file: &mut File, mut contents: &[u8]) -> io::Result<()> {
    if contents.len() >= DIRECT_PIECE_BYTES && fcntl_setfl(&file, OFlags::DIRECT).is_ok() {
        let mut buffer = vec![0; DIRECT_PIECE_BYTES + DIRECT_ALIGNMENT];
        let start = buffer.as_ptr().align_offset(DIRECT_ALIGNMENT);
        let aligned = &mut buffer[start..start + DIRECT_PIECE_BYTES];
        while let Some(piece) = contents.get(..DIRECT_PIECE_BYTES) {
            aligned.copy_from_slice(piece);
            // Some mounts take the flag and refuse the write. A real fault is met again below.
            let Ok(written @ 1..) = file.write(aligned) else { break };
            contents = &contents[written..];
        }
        fcntl_setfl(&file, OFlags::empty())?;
    }
    file.write_all(contents)
}

/// Runs blocking work within a time limit, since a folder may be a network mount that hangs.
pub async fn run(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> opendal::Result<()> {
    let outcome = match tokio::time::timeout(IO_TIMEOUT, tokio::task::spawn_blocking(work)).await {
        Ok(Ok(outcome)) => outcome,
        _ => Err(io::Error::new(io::ErrorKind::TimedOut, "the folder does not answer")),
    };
    outcome.map_err(opendal::raw::new_std_io_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_any_size_is_written_whole() {
        let dir = tempfile::tempdir().unwrap();
        for size_bytes in [0, 5, DIRECT_PIECE_BYTES, 2 * DIRECT_PIECE_BYTES + 5] {
            let (path, contents) = (dir.path().join("file"), Vec::from_iter((0..size_bytes).map(|n| (n % 251) as u8)));
            place(&path, IfTaken::Replace, |file| write_directly(file, &contents)).unwrap();
            assert!(fs::read(path).unwrap() == contents, "{size_bytes}");
        }
    }
}
