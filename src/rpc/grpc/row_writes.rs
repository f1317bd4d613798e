//! The writes of `Tables`. Rows are converted one at a time, and charged as what they become piles up.

use std::collections::HashSet;

use bytes::Bytes;
use prost::Message;
use sha2::{Digest, Sha256};

use super::packed::{self, Part, Reply, TURN_BYTES};
use super::values::{from_row, to_cells, to_comparisons, to_key};
use crate::client::{Condition, Mutation, Outcome, Outcomes, TableClient, WriteOptions, unanswered};
use crate::model::{Result, Table, bail, error};
use crate::proto::{self, mutation::Kind, write_response};
use crate::record::WriterSequence;
use crate::runtime::Permit;

/// Past this, a failure's message is given only with the first of its rows.
const REPEATED_MESSAGES_BYTES: usize = 1 << 20;

/// What a request does.
#[derive(Clone, Copy)]
pub enum Verb {
    /// The same with each of its rows.
    All(Kind),
    /// What each of its mutations says.
    Each(WriteOptions),
}

impl Verb {
    fn number(self) -> u8 {
        match self {
            Self::All(kind) => kind as u8,
            Self::Each(options) => 4 + u8::from(options.atomic) + 2 * u8::from(options.return_rows),
        }
    }
}

pub async fn write(
    client: TableClient,
    (verb, own): (Verb, Option<proto::Writer>),
    request: Bytes,
    mut permit: Permit,
) -> Result<Bytes> {
    if own.is_some_and(|writer| writer.id < 1 || writer.sequence < 0) {
        bail!(InvalidRequest, "a writer needs an id from InitWriter, and a sequence that is not negative");
    }
    // Of the whole request: two requests can differ and still give one bucket the same rows. It is taken before
    // the rows are encoded, so a retry has the same one after a column was added.
    let mut hasher = own.map(|_| Sha256::new_with_prefix([verb.number()]));
    let own = own.map(|proto::Writer { id, sequence }| WriterSequence::new(id, sequence));
    let (table, mut turn_bytes) = (&client.table, 0);
    let mut once = client.begin_write(own, if let Verb::Each(options) = verb { Some(options) } else { None }).await?;
    for (number, encoded) in (1..).zip(packed::rows(&request)) {
        let held_bytes = request.len() + once.size_bytes();
        // Values are in a sorted map, so the order in which they came makes no difference to the digest.
        let mutation = match verb {
            Verb::All(kind) => {
                let row: proto::Row = packed::decode_part(encoded, Part::Row, held_bytes, &mut permit).await?;
                hasher.iter_mut().for_each(|hasher| hasher.update(row.encode_length_delimited_to_vec()));
                unconditional(table, kind, row)
            }
            Verb::Each(_) => {
                let given: proto::Mutation =
                    packed::decode_part(encoded, Part::Mutation, held_bytes, &mut permit).await?;
                hasher.iter_mut().for_each(|hasher| hasher.update(given.encode_length_delimited_to_vec()));
                conditional(table, given)
            }
        };
        mutation.and_then(|mutation| once.add(&mutation)).map_err(|e| e.context(format_args!("row {number}")))?;
        turn_bytes += encoded.len() + table.columns().len();
        if turn_bytes > TURN_BYTES {
            turn_bytes = 0;
            permit.cover(request.len() + once.size_bytes()).await?;
            tokio::task::yield_now().await;
        }
    }
    drop(request);
    permit.cover(2 * once.size_bytes()).await?;
    let digest = hasher.and_then(|hasher| hasher.finalize().first_chunk().copied().map(u64::from_le_bytes));
    let outcomes = once.send(digest).await?;
    permit.cover(2 * outcomes.size_bytes()).await.map_err(unanswered)?;
    reply(&outcomes)
}

fn unconditional(table: &Table, kind: Kind, row: proto::Row) -> Result<Mutation> {
    match kind {
        Kind::Delete => to_key(table, &table.primary_key, row).map(Mutation::delete),
        _ => to_cells(row, table.columns()).map(|cells| Mutation::of_cells(cells, kind == Kind::PartialUpsert)),
    }
}

fn conditional(
    table: &Table,
    proto::Mutation { row, kind, if_absent, if_present, if_all }: proto::Mutation,
) -> Result<Mutation> {
    let kind = Kind::try_from(kind).map_err(|_| error!(InvalidRequest, "the mutation has the unknown kind {kind}"))?;
    let mutation = unconditional(table, kind, row.unwrap_or_default())?;
    Ok(match (if_absent, if_present || !if_all.is_empty()) {
        (true, true) => bail!(InvalidRequest, "if_absent excludes every other condition"),
        (true, false) => mutation.when(Condition::Absent),
        (false, true) => mutation.when(Condition::All(to_comparisons(if_all, table.columns())?)),
        (false, false) => mutation,
    })
}

fn reply(outcomes: &Outcomes) -> Result<Bytes> {
    let (mut reply, mut said) = (Reply::default(), HashSet::new());
    for outcome in outcomes.each() {
        let (mut error, row) = match outcome? {
            Outcome::Applied(row) => (None, row),
            Outcome::ConditionFailed(row) => (Some(error!(ConditionFailed, "the condition does not hold")), row),
            Outcome::Aborted(row) => (Some(error!(Aborted, "another row of the atomic write has failed")), row),
            Outcome::Failed(error) => (Some(error), None),
        };
        if let Some(error) = error.as_mut().filter(|_| reply.size_bytes() > REPEATED_MESSAGES_BYTES) {
            match said.contains(&error.message) {
                true => error.message.clear(),
                false => drop(said.insert(error.message.clone())),
            }
        }
        let row = row.map(|row| from_row(row, outcomes.columns()));
        reply.push(&write_response::Outcome { ok: error.is_none(), error: error.map(Into::into), row });
    }
    Ok(reply.finish())
}
