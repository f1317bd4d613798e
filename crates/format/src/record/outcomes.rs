//! What became of each record of a conditional batch: a schema id, and then for each a verdict and a row with its length.

use super::cursor::{Cursor, put_prefixed};
use crate::model::{Error, ErrorCode, Result, bail};

/// A row is `None` if the key has none, or if it was not asked for.
#[derive(Debug, PartialEq)]
pub enum Verdict<'a> {
    /// With the row that resulted.
    Applied(Option<&'a [u8]>),
    /// With the row that failed it.
    ConditionFailed(Option<&'a [u8]>),
    /// For the sake of another record of an atomic batch. With the key's row.
    Aborted(Option<&'a [u8]>),
    /// It cannot be merged. In place of a row it has an error's code and message.
    Refused(Error),
}

impl<'a> Verdict<'a> {
    pub fn begin_list(schema_id: u16) -> Vec<u8> {
        schema_id.to_le_bytes().into()
    }

    pub fn append_to(&self, list: &mut Vec<u8>) {
        let mut put = |kind: u8, payload: &[u8]| {
            list.push(kind);
            put_prefixed(list, payload);
        };
        match self {
            Self::Applied(row) => put(0, row.unwrap_or_default()),
            Self::ConditionFailed(row) => put(1, row.unwrap_or_default()),
            Self::Aborted(row) => put(2, row.unwrap_or_default()),
            Self::Refused(error) => put(3, &[&[error.code as u8], error.message.as_bytes()].concat()),
        }
    }

    /// Gives the schema id, and where the verdicts begin.
    pub fn open_list(list: &'a [u8]) -> Result<(u16, Cursor<'a>)> {
        let mut cursor = Cursor::new(list);
        Ok((u16::from_le_bytes(cursor.array()?), cursor))
    }

    pub fn next_in(list: &mut Cursor<'a>) -> Result<Self> {
        let ([kind], payload) = (list.array()?, list.prefixed()?);
        let row = Some(payload).filter(|row| !row.is_empty());
        Ok(match (kind, payload) {
            (0, _) => Self::Applied(row),
            (1, _) => Self::ConditionFailed(row),
            (2, _) => Self::Aborted(row),
            (3, [code, message @ ..]) => {
                Self::Refused(Error::new(ErrorCode::from_number((*code).into()), String::from_utf8_lossy(message)))
            }
            _ => bail!(Internal, "a write has the unknown outcome {kind}"),
        })
    }
}
