//! Cursors and page tokens as text. A checksum ends each, since one that is cut short could still be decoded.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;

use crate::model::{Result, Table, bail, error};
use crate::record::crc32c;

/// Tells a table from every other, whatever its name.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Identity {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(int64, tag = 2)]
    created_ms: i64,
}

impl Identity {
    pub fn of(table: &Table) -> Self {
        Self { id: table.stored_id(), created_ms: table.history.created_ms }
    }

    pub fn check(self, kind: &str, table: &Table) -> Result<()> {
        if self != Self::of(table) {
            bail!(
                OffsetOutOfRange,
                "the {kind} is of another table than today's {}; if that one was dropped, all that followed is lost",
                table.path
            );
        }
        Ok(())
    }
}

fn checksum(kind: &str, encoded: &[u8]) -> [u8; 4] {
    (crc32c(kind.as_bytes()) ^ crc32c(encoded)).to_le_bytes()
}

pub(crate) fn seal(kind: &str, message: &impl Message) -> String {
    let mut encoded = message.encode_to_vec();
    encoded.extend(checksum(kind, &encoded));
    BASE64_URL_SAFE_NO_PAD.encode(encoded)
}

pub(crate) fn open<M: Message + Default>(kind: &str, text: &str) -> Result<M> {
    let sealed = BASE64_URL_SAFE_NO_PAD.decode(text.trim()).unwrap_or_default();
    let intact = sealed.split_last_chunk().filter(|(encoded, sum)| **sum == checksum(kind, encoded));
    let message = intact.and_then(|(encoded, _)| M::decode(encoded).ok());
    message.ok_or_else(|| error!(InvalidRequest, "that is not a {kind}, or it has been changed or cut short"))
}
