//! Everything that the log's batches add up to, besides their rows. It is stored beside each
//! segment, so that opening a log reads only the last one.

use serde::{Deserialize, Serialize};

use super::{EpochHistory, Writers};
use crate::model::{LostOffsets, Offset, Result, bail, error};
use crate::record::{BatchHeader, crc32c};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogSummary {
    pub end: Offset,
    pub last_time_ms: i64,
    pub epochs: EpochHistory,
    pub writers: Writers,
    #[serde(default, skip_serializing_if = "LostOffsets::is_empty")]
    pub lost: LostOffsets,
}

impl LogSummary {
    pub fn check_next(&self, header: &BatchHeader) -> Result<()> {
        if header.base_offset != self.end || Some(header.leader_epoch) < self.epochs.last() {
            let BatchHeader { base_offset, leader_epoch, .. } = header;
            bail!(Damaged, "a batch at offset {base_offset}, epoch {leader_epoch}, cannot follow offset {}", self.end);
        }
        Ok(())
    }

    pub fn record(&mut self, header: &BatchHeader) {
        self.epochs.record(header.leader_epoch, header.base_offset);
        self.writers.record(header);
        if header.is_placeholder {
            self.lost.record(header.base_offset..header.end_offset());
        }
        self.end = header.end_offset();
        self.last_time_ms = header.time_ms;
    }

    /// The summary at an earlier offset. It lacks writers' batches that later ones have pushed
    /// out, which makes no difference once those later ones are replayed.
    pub fn rewound(&self, end: Offset) -> Self {
        let (epochs, writers) = (self.epochs.before(end), self.writers.before(end));
        Self { end, last_time_ms: 0, epochs, writers, lost: self.lost.within(0..end) }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("plain data");
        bytes.splice(..0, crc32c(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let json = bytes.split_first_chunk().filter(|(checksum, json)| **checksum == crc32c(json).to_le_bytes());
        json.and_then(|(_, json)| serde_json::from_slice(json).ok())
            .ok_or_else(|| error!(Damaged, "a log summary is damaged"))
    }
}
