//! Saves what is valid in a damaged log, once an operator has accepted the loss of the rest.
//!
//! Each segment with damage is copied, with a placeholder for every offset that cannot be read, and the
//! original is kept aside. The log stays poisoned until all is done, so a crash means starting again.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use tabletd_core::log::salvage::{Mender, Sifted};

use super::recovery::segment_bases;
use super::{Log, file_path, stored_summary, syncs};
use crate::model::{IoContext, Offset, Remains, Result};
use crate::runtime::files;

const PAGE_BYTES: usize = 4096;

/// Reads the whole log. `high_watermark` is how far it is known to have reached.
pub fn survey(dir: &Path, high_watermark: Offset) -> Result<Remains> {
    let mut walk = Walk::new(dir, high_watermark)?;
    for place in 0..walk.bases.len() {
        let segment = walk.read(place)?;
        walk.mender.replay(&segment, |_| Ok(()))?;
    }
    Ok(walk.mender.remains())
}

impl Log {
    /// Damaged segments go to `aside`, under names that end in `.damaged`.
    pub fn salvage(dir: &Path, segment_bytes: u64, high_watermark: Offset, aside: &Path) -> Result<Self> {
        let mut walk = Walk::new(dir, high_watermark)?;
        syncs::poison(dir)?;
        for place in 0..walk.bases.len() {
            let segment = walk.read(place)?;
            if segment.base > 0 && stored_summary(dir, segment.base).as_ref() != Some(walk.mender.summary()) {
                files::replace(&file_path(dir, segment.base, "summary"), &walk.mender.summary().encode())?;
            }
            let path = file_path(dir, segment.base, "segment");
            if segment.is_damaged {
                files::create_dir(aside)?;
                fs::hard_link(&path, file_path(aside, segment.base, "damaged")).at(&path)?;
                files::sync(aside)?;
            }
            // After a failed sync, the last segment may be whole in memory alone.
            if segment.is_damaged || place + 1 == walk.bases.len() {
                files::remove(&file_path(dir, segment.base, "index"))?;
                walk.rewrite(&segment, &path)?;
            } else {
                walk.mender.replay(&segment, |_| Ok(()))?;
            }
        }
        files::sync(dir)?;
        syncs::cure(dir)?;
        Self::open(dir, segment_bytes, 0)
    }
}

/// A page that the disk cannot read is damage like any other. It is not zeros, which would pass for a torn write.
pub(super) fn read_around_bad_pages(
    size_bytes: usize,
    read_at: impl Fn(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<Bytes> {
    let mut bytes = vec![0; size_bytes];
    for (page, position) in bytes.chunks_mut(PAGE_BYTES).zip((0..).step_by(PAGE_BYTES)) {
        match read_at(page, position) {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => page.fill(0xff),
            other => other?,
        }
    }
    Ok(bytes.into())
}

/// Goes through the segments in order.
struct Walk<'a> {
    dir: &'a Path,
    bases: Vec<Offset>,
    mender: Mender,
}

impl<'a> Walk<'a> {
    fn new(dir: &'a Path, high_watermark: Offset) -> Result<Self> {
        let bases = segment_bases(dir)?;
        let newest = bases.iter().rev().find_map(|base| stored_summary(dir, *base));
        let mender = Mender::new(bases.first().copied().unwrap_or(0), newest, high_watermark);
        Ok(Self { dir, bases, mender })
    }

    fn read(&mut self, place: usize) -> Result<Sifted> {
        let (base, next_base) = (self.bases[place], self.bases.get(place + 1).copied());
        let path = file_path(self.dir, base, "segment");
        let file = File::open(&path).at(&path)?;
        let size_bytes = file.metadata().at(&path)?.len() as usize;
        let bytes = read_around_bad_pages(size_bytes, |page, position| file.read_exact_at(page, position)).at(&path)?;
        Ok(self.mender.sift(&bytes, base, next_base, stored_summary(self.dir, base)))
    }

    fn rewrite(&mut self, segment: &Sifted, path: &Path) -> Result<()> {
        let staged = path.with_extension("mended");
        let mut file = BufWriter::new(File::create(&staged).at(&staged)?);
        self.mender.replay(segment, |batch| file.write_all(batch).at(&staged))?;
        file.flush().and_then(|()| file.get_ref().sync_all()).at(&staged)?;
        fs::rename(&staged, path).at(path)
    }
}
