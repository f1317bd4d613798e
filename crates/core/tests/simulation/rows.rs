//! Rows in memory. A crash leaves only what was flushed, and the caches forget at random.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use tabletd_core::rows::{Applied, Cached, Edits, RowOps};
use tabletd_core::{Fault, FaultKind};
use tabletd_format::model::{Offset, error};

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
    cache: RefCell<BTreeMap<Bytes, Bytes>>,
}

impl Rows {
    pub fn open(files: &RowsFiles) -> Option<Self> {
        files.borrow_mut().is_stopped = false;
        let contents = Rc::new(RefCell::new(files.borrow().flushed.clone()?));
        Some(Self { reader: Reader { contents, files: files.clone() }, cache: RefCell::default() })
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
        let (mut contents, cache) = (self.reader.contents.borrow_mut(), self.cache.get_mut());
        edits.each(|key, value| {
            cache.remove(key);
            match value {
                Some(value) => contents.entries.insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)),
                None => contents.entries.remove(key),
            };
        });
        contents.applied = edits.applied;
        Ok(())
    }
}

impl RowOps for Rows {
    type Reader = Reader;
    type Value<'a> = Bytes;

    fn applied(&self) -> Applied {
        self.reader.contents.borrow().applied
    }

    fn reader(&self) -> Reader {
        self.reader.clone()
    }

    fn get_cached<'k>(&self, keys: impl Iterator<Item = &'k [u8]> + Clone) -> Result<Vec<Cached<Bytes>>, Fault> {
        let (contents, cache) = (self.reader.contents.borrow(), self.cache.borrow());
        let get = |key| match cache.get(key) {
            Some(value) => Cached::Found(value.clone()),
            None if strikes(|weather| weather.cold_reads) => Cached::Unknown,
            None => contents.entries.get(key).cloned().map_or(Cached::Absent, Cached::Found),
        };
        Ok(keys.map(get).collect())
    }

    fn remember(&self, key: &[u8], value: &[u8]) {
        self.cache.borrow_mut().insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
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
            self.cache.get_mut().remove(key);
            self.reader.contents.borrow_mut().entries.remove(key);
        }
        Ok(())
    }

    fn skip_to(&mut self, applied: Applied) {
        self.reader.contents.borrow_mut().applied = applied;
    }
}
