//! Reads table files against their block checksums, so that rot is found, and neither uploaded nor loaded.

use std::path::{Path, PathBuf};

use rocksdb::{DB, Options};
use tabletd_core::Fault;
use tabletd_core::rows::RowOps;

use super::{Engine, Tablet};
use crate::model::{IoContext, Result, error};

/// Costs only as much as the named files are large, unless one of them is damaged.
pub fn check_files(engine: &Engine, checkpoint: &Path, names: &[String]) -> Result<(), Fault> {
    let tablet = Tablet::open_read_only(engine, checkpoint)?;
    let tables = Vec::from_iter(names.iter().filter(|name| name.ends_with(".sst")).map(|name| checkpoint.join(name)));
    if tables.is_empty() || are_sound(&tables, checkpoint) == Ok(true) {
        return Ok(());
    }
    // This tells damage from a passing failure to read.
    tablet.reader().count_by_scanning().map(drop)
}

/// The bindings have no call that checks single files. A repair reads each one through, and moves those that fail into
/// `lost`, without saying why. It is given only links, in a folder under `scratch`, and a cache of its own.
pub fn are_sound(tables: &[PathBuf], scratch: &Path) -> Result<bool> {
    let trial = tempfile::tempdir_in(scratch).at(scratch)?;
    let link = |table: &PathBuf| trial.path().join(table.file_name().unwrap_or_default());
    tables.iter().try_for_each(|table| std::fs::hard_link(table, link(table)).at(table))?;
    // It writes too. Where it cannot, what it has moved says nothing about the files.
    DB::repair(&Options::default(), trial.path())
        .map_err(|cause| error!(Storage, "files cannot be checked: {cause}"))?;
    Ok(tables.iter().all(|table| link(table).exists()))
}

#[cfg(test)]
mod tests {
    use tabletd_core::FaultKind;
    use tabletd_core::rows::Edits;

    use super::*;
    use crate::record::{ChangeBatchBuilder, Op};
    use crate::runtime::{MemoryBudget, files};

    #[test]
    fn rot_is_found_in_the_named_files_and_no_others_are_read() {
        let (engine, root) = (Engine::new(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
        let (mut tablet, mut changes) = (
            Tablet::open(&crate::kv::Tablets::new(engine.clone(), 1).home(1), &root.path().join("kv")).unwrap(),
            ChangeBatchBuilder::with_capacity(0),
        );
        (0..100u8).for_each(|key| _ = changes.push(Op::Insert, &[key], &[key; 500]));
        tablet
            .apply(
                &Edits::of(
                    tablet.applied(),
                    tabletd_core::rows::Stamp::None,
                    [&changes.finish(1, 0, Default::default(), 0, None)],
                )
                .unwrap(),
            )
            .unwrap();
        let checkpoint = root.path().join("checkpoint");
        tablet.reader().checkpoint(&checkpoint).unwrap();
        let check_whole = || check_files(&engine, &checkpoint, &files::list(&checkpoint).unwrap());
        assert_eq!(check_whole(), Ok(()));

        let mut names = files::list(&checkpoint).unwrap();
        names.sort_by_key(|name| (name.ends_with(".sst"), checkpoint.join(name).metadata().unwrap().len()));
        let rows = checkpoint.join(names.pop().unwrap());
        let mut bytes = std::fs::read(&rows).unwrap();
        bytes[20_000] ^= 1;
        std::fs::write(rows, bytes).unwrap();
        assert_eq!(check_files(&engine, &checkpoint, &names), Ok(()));
        assert_eq!(check_whole().unwrap_err().kind, FaultKind::RowsCorrupt);
    }
}
