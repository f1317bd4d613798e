//! When the part of a log that has been trimmed ended, so that a reader can be told what it would miss.

use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::reader::LogRead;
use super::summary_in;
use crate::model::{IoContext, Result};

impl LogRead {
    /// No batch before the segment to be read is later than this. The segment must not begin at offset 0.
    pub fn last_time_before_segment(&self) -> Result<i64> {
        let path = self.path.with_extension("summary");
        if let Some(time_ms) = recorded_time(&path) {
            return Ok(time_ms);
        }
        // The summary of a snapshot names no time, but this file was written after all that it sums up.
        let written = fs::metadata(&path).and_then(|facts| facts.modified()).at(&path)?;
        Ok(written.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64)
    }
}

pub(super) fn recorded_time(summary: &Path) -> Option<i64> {
    Some(summary_in(summary)?.last_time_ms).filter(|time_ms| *time_ms > 0)
}
