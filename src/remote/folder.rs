//! What a folder needs to behave like an object store, where a file is whole as soon as it has a name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use tempfile::TempPath;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::{IO_TIMEOUT, IfTaken};

/// Starts the name under which a file in a folder is written before it is given its own.
pub const STAGING_PREFIX: &str = ".staged-";

/// The path that a staged file was to get. A crash can leave such a file behind.
pub fn staged_for(path: &str) -> Option<String> {
    let (directory, name) = path.rsplit_once('/')?;
    let own_name = name.strip_prefix(STAGING_PREFIX)?.get(Hyphenated::LENGTH + 1..)?;
    Some(format!("{directory}/{own_name}"))
}

/// The contents are durable before the name appears. The name is not, until its directories are synced.
pub fn place(target: &Path, mut contents: impl Read, if_taken: IfTaken) -> io::Result<()> {
    let directory = target.parent().unwrap_or(target);
    let name = target.file_name().unwrap_or_default().display();
    fs::create_dir_all(directory)?;
    let staged = TempPath::try_from_path(directory.join(format!("{STAGING_PREFIX}{}-{name}", Uuid::new_v4())))?;
    let mut file = File::create(&staged)?;
    io::copy(&mut contents, &mut file)?;
    file.sync_all()?;
    // Few of these are read again, and they would push rows out of the page cache.
    let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
    drop(file);
    match if_taken {
        IfTaken::Keep => Ok(staged.persist_noclobber(target)?),
        IfTaken::Replace => Ok(staged.persist(target)?),
    }
}

/// Runs blocking work within a time limit, since a folder may be a network mount that hangs.
pub async fn run(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> opendal::Result<()> {
    let outcome = match tokio::time::timeout(IO_TIMEOUT, tokio::task::spawn_blocking(work)).await {
        Ok(Ok(outcome)) => outcome,
        _ => Err(io::Error::new(io::ErrorKind::TimedOut, "the folder does not answer")),
    };
    outcome.map_err(opendal::raw::new_std_io_error)
}
