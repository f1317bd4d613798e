//! Rows in memory. A crash leaves only what was flushed, and the caches forget at random.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use tabletd_core::rows::{Applied, Edits, RowOps};
use tabletd_core::{Fault, FaultKind};
use tabletd_format::model::{Offset, Result, error};

use crate::weather::strikes;

#[derive(Clone, Default)]
pub struct Contents {
    pub applied: Applied,
    pub entries: BTreeMap<Bytes, Bytes>,
}

#[derive(Default)]
pub struct Files {
    /// `None` if there are none.
    pub flushed: Option<Contents>,
    pub is_rotten: bool,
    /// Until they are reopened.
    pub is_stopped: bool,
}

/// What outlives the process.
pub type RowsFiles = Rc<RefCell<Files>>;

#[derive(Clone)]
pub struct Reader {
    contents: Rc<RefCell<Contents>>,
    files: RowsFiles,
}

impl Reader {
    /// As a read that goes to the disk sees them.
    pub fn read(&self) -> Result<Contents, Fault> {
        if self.files.borrow().is_rotten {
            return Err(Fault::new(FaultKind::RowsCorrupt, error!(Damaged, "a block fails its checksum")));
        }
        Ok(self.contents.borrow().clone())
    }

    pub fn flushed_offset(&self) -> Offset {
        self.files.borrow().flushed.as_ref().map_or(0, |flushed| flushed.applied.offset)
    }

    pub fn flush(&self) {
        self.files.borrow_mut().flushed = Some(self.contents.borrow().clone());
    }
}

pub struct Rows {
    reader: Reader,
    /// Like the real row cache, it is believed over the rows.
    cache: BTreeMap<Bytes, Bytes>,
    /// Where the rows stood after each key was last written.
    written_at: BTreeMap<Bytes, Offset>,
}

impl Rows {
    pub fn open(files: &RowsFiles) -> Option<Self> {
        files.borrow_mut().is_stopped = false;
        let contents = Rc::new(RefCell::new(files.borrow().flushed.clone()?));
        Some(Self {
            reader: Reader { contents, files: files.clone() },
            cache: BTreeMap::new(),
            written_at: BTreeMap::new(),
        })
    }

    pub fn contents(&self) -> Contents {
        self.reader.contents.borrow().clone()
    }

    pub fn recount(&mut self) {
        let contents = &mut *self.reader.contents.borrow_mut();
        contents.applied.rows = contents.entries.len() as u64;
    }

    fn check_writable(&self) -> Result<(), Fault> {
        if self.reader.files.borrow().is_stopped {
            return Err(Fault::new(FaultKind::RowsStopped, error!(Storage, "a flush has failed")));
        }
        Ok(())
    }

    pub fn apply_patiently(&mut self, edits: &Edits) -> Result<(), Fault> {
        self.check_writable()?;
        let mut contents = self.reader.contents.borrow_mut();
        edits.each(|key, value| {
            self.cache.remove(key);
            self.written_at.insert(Bytes::copy_from_slice(key), edits.applied.offset);
            match value {
                [] => contents.entries.remove(key),
                value => contents.entries.insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)),
            };
        });
        contents.applied = edits.applied;
        Ok(())
    }
}

impl RowOps for Rows {
    type Reader = Reader;

    fn applied(&self) -> Applied {
        self.reader.contents.borrow().applied
    }

    fn reader(&self) -> Reader {
        self.reader.clone()
    }

    fn visit_cached(
        &self,
        keys: &[&[u8]],
        mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<Vec<usize>, Fault> {
        let (contents, mut unknown) = (self.reader.contents.borrow(), Vec::new());
        for (place, key) in keys.iter().enumerate() {
            match self.cache.get(*key) {
                Some(value) => visit(place, value)?,
                None if strikes(|weather| weather.cold_reads) => unknown.push(place),
                None => visit(place, contents.entries.get(*key).map_or(&[], |value| value))?,
            }
        }
        Ok(unknown)
    }

    fn may_have_changed(&self, keys: &[Bytes], since: Offset) -> bool {
        keys.iter().any(|key| self.written_at.get(key).is_some_and(|offset| *offset > since))
    }

    fn remember(&mut self, keys: &[Bytes], values: &[Bytes]) {
        let found = keys.iter().cloned().zip(values.iter().cloned()).filter(|(_, value)| !value.is_empty());
        self.cache.extend(found);
    }

    fn apply(&mut self, edits: &Edits) -> Result<(), Fault> {
        if strikes(|weather| weather.stalls) {
            return Err(Fault::new(FaultKind::RowsStalled, error!(Overloaded, "writes are stalled")));
        }
        self.apply_patiently(edits)
    }

    fn remove(&mut self, keys: &[Bytes]) -> Result<(), Fault> {
        self.check_writable()?;
        for key in keys {
            self.cache.remove(key);
            self.reader.contents.borrow_mut().entries.remove(key);
        }
        Ok(())
    }

    fn skip_to(&mut self, applied: Applied) {
        self.reader.contents.borrow_mut().applied = applied;
    }
}
