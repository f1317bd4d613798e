//! Crash-safe file operations.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use tempfile::TempPath;

use crate::model::{IoContext, Result};

/// Makes a file's contents, or a directory's entries, durable.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at(path)
}

pub fn sync_parent(path: &Path) -> Result<()> {
    sync(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}

/// Creates a directory and its parents so that they survive a power cut.
pub fn create_dir(path: &Path) -> Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        create_dir(parent)?;
    }
    fs::create_dir_all(path).at(path)?;
    // If it stayed, the next call would take it for durable.
    sync_parent(path).inspect_err(|_| drop(fs::remove_dir(path)))
}

/// After a crash the file has either its old contents or the new ones.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    // One name for every attempt, so that crashes leave no more than one file behind.
    let staged = TempPath::try_from_path(path.with_extension("tmp")).at(path)?;
    let write = |mut file: File| file.write_all(contents).and_then(|()| file.sync_all());
    File::create(&staged).and_then(write).at(&staged)?;
    staged.persist(path).map_err(Into::into).at(path)?;
    sync_parent(path)
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).at(path),
    }
}

/// Removes a file or a whole directory, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.at(path),
    }
}

/// The names in a directory, sorted.
pub fn list(path: &Path) -> Result<Vec<String>> {
    let name = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let mut names = fs::read_dir(path).and_then(|entries| entries.map(name).collect::<Result<Vec<_>, _>>()).at(path)?;
    names.sort();
    Ok(names)
}
