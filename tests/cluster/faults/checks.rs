//! What must hold whatever has happened.

use std::collections::{BTreeMap, HashMap, HashSet};

use tabletd::{Change, ChangesFrom, Op};

use super::clients::{Kind, Subject};
use super::history::Action;
use crate::support::*;

/// Each batch of a log by its first offset. One that is still being written is left out.
fn batches(mut log: &[u8]) -> BTreeMap<u64, &[u8]> {
    let mut batches = BTreeMap::new();
    while let Some(header) = log.get(..24)
        && let Some(batch) = log.split_off(..(u32::from_le_bytes(header[..4].try_into().unwrap()) as usize).max(24))
    {
        batches.insert(u64::from_le_bytes(header[16..].try_into().unwrap()), batch);
    }
    batches
}

/// Two logs that share a batch are the same before it. That holds at all times, also of what is not committed.
pub fn first_fork(cluster: &Cluster) -> Option<String> {
    let look = || {
        let logs = Vec::from_iter(
            cluster.nodes.range(..C1).flat_map(|(&id, node)| node.logs().into_iter().map(move |log| (id, log))),
        );
        let logs = Vec::from_iter(logs.iter().map(|(id, (bucket, log))| (id, bucket, batches(log))));
        let pairs =
            logs.iter().flat_map(|a| logs.iter().filter(move |b| a.0 != b.0 && a.1 == b.1).map(move |b| (a, b)));
        pairs.into_iter().find_map(|((a, bucket, one), (b, _, other))| {
            let (shared, _) = one.iter().rev().find(|(offset, batch)| other.get(offset) == Some(batch))?;
            let (start, _) = other.first_key_value()?;
            let (fork, _) = one.range(start..shared).find(|(offset, batch)| other.get(offset) != Some(batch))?;
            Some(format!("servers {a} and {b} differ at offset {fork} of bucket {bucket}, yet agree at {shared}"))
        })
    };
    // A log can be cut or trimmed while its files are being read. A fork stays.
    look().filter(|fork| look().as_ref() == Some(fork))
}

/// For a table that nobody writes to any more. Its last reads join its history.
pub async fn check_at_rest(cluster: &Cluster, subject: &Subject) {
    let (name, table) = (&subject.name, &subject.table);
    subject.look_up(table, &Vec::from_iter(subject.history.calls().into_keys())).await.unwrap();
    match subject.kind {
        Kind::Expired => {
            cluster.cli(&format!("lake sync {name}")).ok();
            subject.look_up(table, &Vec::from_iter(subject.history.calls().into_keys())).await.unwrap();
        }
        Kind::Trimmed => {
            let mut changes = table.changes(ChangesFrom::default()).await.unwrap();
            let first = changes.next_batch().await.unwrap();
            assert!(first.is_none_or(|changes| changes[0].offset > 0), "the log of {name} was never trimmed");
            check_table(table).await;
        }
        Kind::Sums | Kind::Registers | Kind::Swaps => {
            check_table(table).await;
            let (mut changes, mut changelog) = (table.changes(ChangesFrom::default()).await.unwrap(), Vec::new());
            while let Some(batch) = changes.next_batch().await.unwrap() {
                changelog.extend(batch);
            }
            check_followed(&subject.followed.lock().unwrap(), &changelog);
            check_applied_once(subject, &changelog);
        }
    }
    let mut mirror = std::mem::take(&mut *subject.mirror.lock().unwrap());
    mirror.check(table).await;
    cluster.cli(&format!("verify {name}")).ok();
}

/// Nothing that the follower saw has changed, and it missed nothing on the way.
fn check_followed(followed: &[Change], changelog: &[Change]) {
    for bucket in HashSet::<u32>::from_iter(changelog.iter().map(|change| change.bucket)) {
        let [seen, mut kept] =
            [followed, changelog].map(|all| all.iter().filter(move |c| c.bucket == bucket).peekable());
        assert!(seen.clone().next().is_some(), "the follower saw nothing of bucket {bucket}");
        seen.for_each(|change| assert_eq!(Some(change), kept.next(), "the follower saw something else"));
    }
}

/// Each acknowledged write is in the changelog once, any other at most once, and nothing else is.
fn check_applied_once(subject: &Subject, changelog: &[Change]) {
    let (mut applied, mut before) = (HashMap::<_, u32>::new(), 0);
    for change in changelog {
        let (key, value) = (number(&change.row[0]) as i32, number(&change.row[1]));
        match change.op {
            Op::UpdateBefore if subject.kind == Kind::Sums => before = value,
            Op::Insert | Op::UpdateAfter => {
                *applied.entry((key, value - std::mem::take(&mut before))).or_default() += 1
            }
            _ => {}
        }
    }
    for (key, calls) in subject.history.calls() {
        for call in calls {
            if let Action::Add(value) | Action::Put(value) | Action::Swap(_, value) = call.action {
                let times = applied.remove(&(key, value)).unwrap_or(0);
                assert!(
                    times == 1 || (times == 0 && call.ended.is_none()),
                    "key {key}: {call:?} was applied {times} times"
                );
            }
        }
    }
    assert!(applied.is_empty(), "nobody wrote {applied:?}");
}
