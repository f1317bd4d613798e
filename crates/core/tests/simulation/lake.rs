//! Tiers to a model lake, which keeps each snapshot's rows and offsets. The production rules say what to copy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use tabletd_core::Fault;
use tabletd_core::cluster::{Command, LakeMark, TieringReport};
use tabletd_core::replica::{Answer, IfSealed, Input, LogView, Opening, Read, Request};
use tabletd_core::tiering::{self, LogSpan, Step};
use tabletd_format::model::{BucketId, Offset, Result, error};
use tabletd_format::record::Op;

use crate::history::{Violation, show};
use crate::network::call;
use crate::observer::Milestone;
use crate::runtime::{OUTSIDE, sleep, within};
use crate::store::{Memory, Unmetered};
use crate::table::{KeyedRows, Shape, key_number, keyed_rows};
use crate::world::{LakeSnapshot, World};
use crate::{archive, raft};

pub async fn keep_tiering(world: Rc<World>, period: u64) {
    loop {
        sleep(within(100..period)).await;
        if let Err(error) = round(&world).await {
            world.note(|| format!("       tiering fails: {error}"));
        }
    }
}

async fn round(world: &Rc<World>) -> Result<()> {
    let table = world.data_bucket.get().table;
    let epoch = world.cluster().lakes[&table].epoch;
    // As in a table's description, a retired bucket that still uploads its log is left out.
    let buckets = Vec::from_iter(
        world
            .cluster()
            .buckets
            .iter()
            .filter(|(_, bucket)| !bucket.state.is_closing())
            .map(|(id, bucket)| (*id, bucket.state.lifecycle)),
    );
    let before = world.lake.borrow().last().unwrap().clone();
    let (mut next, mut marks) = (LakeSnapshot { rows: before.rows.clone(), offsets: BTreeMap::new() }, Vec::new());
    for (id, lifecycle) in buckets {
        let (known, mut offset) = (before.offsets.get(&id).copied(), 0);
        // A bucket without a leader does not keep the other out of the lake.
        let Ok(log) = span(world, id).await else {
            next.offsets.extend(known.map(|known| (id, known)));
            continue;
        };
        for step in tiering::plan(&lifecycle, known, &log) {
            world.note(|| format!("       tiering {id}: {step:?}"));
            match step {
                Step::Changes(offsets) => offset = copy_changes(world, id, offsets, &mut next.rows).await?,
                Step::Clear => next.rows = KeyedRows::default(),
                Step::Rows { then_changes_from } => {
                    copy_rows(world, id, &mut next.rows).await?;
                    let end = span(world, id).await?.high_watermark;
                    offset = copy_changes(world, id, then_changes_from..end, &mut next.rows).await?;
                }
            }
        }
        next.offsets.insert(id, offset);
        if tiering::is_news(&lifecycle, offset) {
            marks.push(LakeMark { bucket: id, offset, retier: lifecycle.retier });
        }
    }
    if marks.is_empty() && next.offsets == before.offsets {
        return Ok(());
    }
    check(world, &next);
    world.lake.borrow_mut().push(next);
    world.reach(Milestone::Tiered);
    let snapshot = world.lake.borrow().len() as u64 - 1;
    let report = TieringReport { table, epoch, snapshot, marks, cleared: Vec::new(), trouble: String::new() };
    raft::execute(world, OUTSIDE, Command::ReportTiering(report)).await.map(drop)
}

/// Where nothing has been lost, each snapshot has exactly the rows of its offset.
fn check(world: &World, snapshot: &LakeSnapshot) {
    let (mut observer, id) = (world.observer.borrow_mut(), world.data_bucket.get());
    if let ([era], Shape::Lake, Some(offset)) = (&observer.eras[..], world.setup.shape, snapshot.offsets.get(&id))
        && let Some(truth) = era.rows_at(id, *offset).filter(|truth| *truth != snapshot.rows)
    {
        let detail = format!("at offset {offset} it has {:?}, not {:?}", show(&snapshot.rows), show(&truth));
        observer.judge(OUTSIDE, Err((Violation::WrongLake, detail)));
    }
}

/// Has the leader's server run `use_view` on the answer to the read.
async fn read<T: 'static>(
    world: &Rc<World>,
    id: BucketId,
    read: Read<Memory>,
    use_view: impl FnOnce(Answer<Memory>) -> Result<T, (Opening, Fault)> + 'static,
) -> Result<T> {
    let leader = world.cluster().buckets.get(&id).and_then(|bucket| bucket.state.leader);
    let (leader, shared) = (leader.ok_or_else(|| error!(NotLeaderOrFollower, "nobody leads"))?, world.clone());
    let served = async move {
        use_view(shared.ask(leader, id, Request::Read(read)).await?).map_err(|(opening, fault)| {
            shared.tell(leader, id, Input::Fault(opening, fault));
            error!(Damaged, "the read has failed")
        })
    };
    call(world, (OUTSIDE, leader), 600, served).await
}

async fn span(world: &Rc<World>, id: BucketId) -> Result<LogSpan> {
    read(world, id, Read::Offsets { time_ms: None }, |answer| {
        let Answer::Log(view) = answer else { unreachable!("it is a view of the log") };
        Ok(LogSpan { start: view.log_start, high_watermark: view.high_watermark, lost: view.lost })
    })
    .await
}

async fn copy_changes(
    world: &Rc<World>,
    id: BucketId,
    Range { mut start, end }: Range<Offset>,
    rows: &mut KeyedRows,
) -> Result<Offset> {
    while start < end {
        let shared = world.clone();
        let batches = read(world, id, Read::Changes { offset: Some(start), sleeper: Unmetered }, move |answer| {
            let Answer::Log(view) = answer else { unreachable!("it is a view of the log") };
            let LogView { read, archived, opening, .. } = *view;
            let batches =
                archived.map(|read| archive::read(&shared, id, &read)).or_else(|| read.map(|read| read.run()));
            batches.unwrap_or(Ok(Vec::new())).map_err(|fault| (opening, fault))
        });
        let batches = batches.await?;
        start =
            batches.last().ok_or_else(|| error!(Unavailable, "the log ends at offset {start}"))?.header.end_offset();
        for batch in &batches {
            for record in batch.records().map(Result::unwrap).filter(|record| record.op != Op::UpdateBefore) {
                rows[key_number(record.key)] = (record.op != Op::Delete).then(|| batch.bytes.slice_ref(record.row));
            }
        }
    }
    Ok(start)
}

async fn copy_rows(world: &Rc<World>, id: BucketId, rows: &mut KeyedRows) -> Result<()> {
    let contents = read(world, id, Read::Rows(IfSealed::Serve), |answer| {
        let Answer::Rows(view) = answer else { unreachable!("it is a view of the rows") };
        view.reader.read().map_err(|fault| (view.opening, fault))
    });
    for (row, found) in rows.iter_mut().zip(keyed_rows(&contents.await?.entries)) {
        *row = found.or(row.take());
    }
    world.reach(Milestone::RowsRetiered);
    Ok(())
}
