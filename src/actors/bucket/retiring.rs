//! A frozen bucket's last word: where its log ends, and which batches it would still recognise.

use super::Bucket;
use crate::model::{Offset, Result, Stage, bail};
use crate::record::WriterSequence;

pub struct Frozen {
    pub final_offset: Offset,
    pub sealed: bool,
    pub writers: Vec<WriterSequence>,
}

impl Bucket {
    /// Every later order is frozen too, so no later leader's log can end anywhere else.
    pub(super) fn frozen(&self) -> Result<Frozen> {
        let (true, Some(order), Some(log)) = (self.is_serving(), self.standing_order(), &self.storage.log) else {
            return Err(self.not_leader());
        };
        if order.lifecycle.stage == Stage::Open || self.high_watermark < log.end() {
            bail!(Unavailable, "bucket {} is not frozen yet, or still has writes to commit", self.id.bucket);
        }
        let (sealed, writers) = (order.lifecycle.stage == Stage::Sealed, log.summary().writers.remembered().collect());
        Ok(Frozen { final_offset: log.end(), sealed, writers })
    }
}
