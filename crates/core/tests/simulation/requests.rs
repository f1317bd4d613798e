//! One attempt at a write or a lookup, through the server that the client has chosen. The observer judges each answer.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tabletd_core::replica::{Acks, Answer, Content, Read, Request, Sequences, Write};
use tabletd_core::rows::{CheckedAppend, CheckedWrite, WriteMode, historical};
use tabletd_format::model::{BucketId, LeaderEpoch, NodeId, Offset, Original, Result, error};
use tabletd_format::record::{KvBatchBuilder, KvRecord, WriterSequence};

use crate::network::call;
use crate::observer::Milestone;
use crate::runtime::{Millis, OUTSIDE};
use crate::store::{Memory, Unmetered};
use crate::table::{Shape, YESTERDAY, row, stored_key};
use crate::world::World;

const PATIENCE: Millis = 500;

#[derive(Clone)]
pub struct Batch {
    pub writer: WriterSequence,
    pub sequences: Sequences,
    records: Bytes,
}

impl Batch {
    /// Each change is a key, and its note or `None` to delete it.
    pub fn new(
        shape: Shape,
        writer: WriterSequence,
        sequences: Sequences,
        changes: &[(usize, Option<String>)],
    ) -> Self {
        let mut builder = KvBatchBuilder::default();
        for (key, note) in changes {
            let row = note.as_ref().map(|note| row(*key, note));
            builder
                .push(KvRecord { key: if shape == Shape::Log { &[] } else { stored_key(*key) }, row: row.as_deref() });
        }
        Self { writer, sequences, records: builder.finish(1, Some(writer)) }
    }
}

/// The bucket that serves a request by this server's routes, and the partition that it stands in for.
fn resolve(world: &World, server: NodeId) -> (BucketId, Option<Original>) {
    let (mut process, data_bucket) = (world.process(server), world.data_bucket.get());
    let Some((snapshot, historical)) = process.routes.retired_at.zip(world.historical_bucket.get()) else {
        return (data_bucket, None);
    };
    process.lake_floor = process.lake_floor.max(snapshot);
    (historical, Some(Original { id: data_bucket.partition, name: YESTERDAY.into() }))
}

/// With the leader epoch in which the replica answered.
async fn ask(
    world: &World,
    server: NodeId,
    id: BucketId,
    request: Request<Memory>,
) -> Result<(Answer<Memory>, LeaderEpoch)> {
    let running =
        world.running(server, id).ok_or_else(|| error!(UnknownTableOrBucket, "the server has no such bucket"))?;
    let answer = world.ask(server, id, request).await?;
    Ok((answer, running.replied_in.get()))
}

pub async fn write(world: &Rc<World>, server: NodeId, batch: Batch) -> Result<Range<Offset>> {
    let (shared, writer) = (world.clone(), batch.writer);
    let served = async move {
        let (shape, (id, original)) = (shared.setup.shape, resolve(&shared, server));
        let (table, partition) = (shape.table(), if shape == Shape::Retiring { YESTERDAY } else { "" });
        let content = if shape == Shape::Log {
            Content::Append(CheckedAppend::of_rows(table, partition, id, batch.records).unwrap())
        } else {
            let checked = CheckedWrite::new(table, partition, id, batch.records, Vec::new(), WriteMode::Merge).unwrap();
            Content::Merge(match original {
                Some(original) => checked.for_original(original),
                None => checked,
            })
        };
        let write = Write { content, acks: Acks::All, sequences: batch.sequences, permit: Unmetered };
        let (Answer::Written(tabletd_core::replica::Receipt { offsets, .. }), epoch) =
            ask(&shared, server, id, Request::Write(Box::new(write))).await?
        else {
            unreachable!("it is a write's answer")
        };
        let mut observer = shared.observer.borrow_mut();
        let check = observer.era(epoch).on_acknowledged(id, writer, offsets.start);
        observer.judge(server, check);
        observer.reach(Milestone::Acknowledged);
        Ok(offsets)
    };
    let outcome = call(world, (OUTSIDE, server), PATIENCE, served).await;
    world.note(|| format!("     {server} answers {}/{}: {outcome:?}", writer.id, writer.sequence));
    outcome
}

/// Gives the row of `key`. Outside the historical partition, the others are read with it.
pub async fn look_up(world: &Rc<World>, server: NodeId, key: usize, others: Vec<usize>) -> Result<Option<Bytes>> {
    let shared = world.clone();
    // Until an era has taken writes, its leader may yet lose more.
    let known_before = {
        let eras = &world.observer.borrow().eras;
        eras.last().filter(|era| eras.len() == 1 || era.version > 0).map(|era| (eras.len() - 1, era.seen))
    };
    let served = async move {
        let (id, original) = resolve(&shared, server);
        let mut stored = stored_key(key).to_vec();
        if original.is_some() {
            historical::key(YESTERDAY, stored_key(key), &mut stored);
        }
        let others = if original.is_some() { Vec::new() } else { others };
        let keys = [stored].into_iter().chain(others.iter().map(|key| stored_key(*key).to_vec())).map(Bytes::from);
        let lookup = Read::Lookup { keys: keys.collect(), permit: Unmetered };
        let (Answer::Values((values, _)), epoch) = ask(&shared, server, id, Request::Read(lookup)).await? else {
            unreachable!("it is a lookup's answer")
        };
        let row = match (&values[0][..], original) {
            ([], None) => None,
            ([], Some(_)) => shared.lake_rows(server)[key].clone(),
            (_, None) => Some(values[0].slice(2..)),
            (tagged, Some(_)) => historical::value(tagged).map(|value| values[0].slice_ref(&value[2..])),
        };
        let mut observer = shared.observer.borrow_mut();
        if let Some((_, seen)) = known_before.filter(|(era, _)| *era == observer.era_number(epoch)) {
            let other_rows = values[1..].iter().map(|value| (!value.is_empty()).then(|| value.slice(2..)));
            let read = Vec::from_iter([(key, row.clone())].into_iter().chain(others.into_iter().zip(other_rows)));
            let check = observer.era(epoch).on_read(&read, seen);
            observer.judge(server, check);
        }
        observer.reach(Milestone::ReadAnswered);
        Ok(row)
    };
    call(world, (OUTSIDE, server), PATIENCE, served).await
}
