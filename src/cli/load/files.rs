//! Which files the paths on the command line stand for.

use std::path::{Path, PathBuf};

use crate::cli::input::Exported;
use crate::model::{IoContext, Result, bail};

/// Gives at least one file for each path.
pub fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(if path.is_dir() { files_in(path)? } else { vec![path.clone()] });
    }
    Ok(files)
}

/// A folder's data files, with part-2 before part-10. Jobs leave marks like `_SUCCESS` beside them.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir().at(folder)? {
        let path = entry.at(folder)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') || name.ends_with(Exported::SUFFIX) {
            continue;
        }
        // It may name a partition, or hold the log that says which files count.
        if path.is_dir() {
            bail!(InvalidRequest, "{} is a folder within a folder, which is not read; name the files", path.display());
        }
        if path.metadata().at(&path)?.len() > 0 && (name.contains('.') || !name.starts_with('_')) {
            let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
            let order = runs.map(|run| (run[0].is_ascii_digit().then_some(run.len()), run.to_vec()));
            files.push((Vec::from_iter(order), path.clone()));
        }
    }
    if files.is_empty() {
        bail!(InvalidRequest, "the folder {} has no files to load", folder.display());
    }
    files.sort();
    Ok(files.into_iter().map(|(_, path)| path).collect())
}
