use crate::model::CoordinatorEpoch;
use std::time::{Duration, Instant};

use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::auto_join::{AutoJoin, Step, View, decide};
use super::log_store::LogStore;
use super::machine::Machine;
use super::{Types, Voter};

impl From<u64> for Voter {
    fn from(id: u64) -> Self {
        voter(id as u32, 0)
    }
}

fn voter(id: u32, directory: u128) -> Voter {
    Voter { id, directory: uuid::Uuid::from_u128(directory) }
}

struct OnDisk;

impl StoreBuilder<Types, LogStore, Machine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let (log, machine) =
            (LogStore::open(&dir.path().join("raft")), Machine::open(&dir.path().join("snapshot.json")));
        Ok((dir, log.unwrap(), machine.unwrap()))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    assert_eq!(Suite::test_all(OnDisk).await, Ok(()));
}

#[tokio::test]
async fn a_staged_backup_is_neither_counted_nor_deleted_while_it_may_be_in_use() {
    let dir = tempfile::tempdir().unwrap();
    let remote = crate::remote::Remote::open(dir.path().to_str().unwrap(), &Default::default()).unwrap();
    let mut state = crate::cluster::ClusterState::new("cluster".into());
    let staged = |epoch: u64| format!("metadata/.staged-{}-{epoch:020}-0.json", uuid::Uuid::nil());
    for epoch in [0, 99] {
        remote.write(&staged(epoch), "{".into()).await.unwrap();
    }
    let mut saved = Vec::new();
    for epoch in 1..=12 {
        state.coordinator_epoch = CoordinatorEpoch(epoch);
        saved.push(super::backup::save(&remote, &state).await.unwrap());
    }
    assert_eq!(remote.list("metadata/").await.unwrap(), [&[staged(99)], &saved[2..]].concat());
}

const OLD: u128 = 0xa;
const NEW: u128 = 0xb;

fn view(third: Option<u128>) -> View {
    let voters = [voter(1, 1), voter(2, 2)].into_iter().chain(third.map(|directory| voter(3, directory))).collect();
    View { me: voter(3, NEW), enabled: true, following: Some(voter(1, 1)), voters }
}

#[test]
fn a_node_acts_only_when_it_may() {
    assert_eq!(decide(&view(None)), Some(Step::Add));
    assert_eq!(decide(&view(Some(OLD))), Some(Step::Remove(voter(3, OLD))));
    assert_eq!(decide(&view(Some(NEW))), None);
    assert_eq!(decide(&View { enabled: false, ..view(None) }), None);
    assert_eq!(decide(&View { following: None, ..view(None) }), None);
}

#[test]
fn only_the_log_moves_a_joiner_on() {
    enum Line {
        Poll(Option<u128>, Option<Step>),
        Acknowledge,
    }
    use Line::*;
    let (remove, add) = (Some(Step::Remove(voter(3, OLD))), Some(Step::Add));
    let start = Instant::now();
    let mut auto_join = AutoJoin::new(Duration::from_secs(2), start);
    for (second, line) in [
        (10, Poll(Some(OLD), None)), // Becoming a follower starts the period.
        (11, Poll(Some(OLD), None)),
        (12, Poll(Some(OLD), remove)),
        (13, Acknowledge),
        (14, Poll(Some(OLD), None)),
        (15, Poll(Some(OLD), remove)), // The acknowledgement changed nothing.
        (15, Acknowledge),
        (16, Poll(None, None)),
        (17, Poll(None, add)),
        (19, Poll(None, add)), // No answer came.
        (19, Acknowledge),
        (21, Poll(None, add)),
        (21, Acknowledge),
        (23, Poll(Some(NEW), None)),
        (99, Poll(Some(NEW), None)),
    ] {
        let now = start + Duration::from_secs(second);
        match line {
            Poll(third, expected) => assert_eq!(auto_join.poll(&view(third), now), expected, "at {second} s"),
            Acknowledge => auto_join.on_reply(now),
        }
    }
}
