//! What clients asked and were told, and whether some order of it all explains that.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use porcupine_rs::{CheckResult, Model, Operation};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Each addition to a key is another power of two, so a total names the writes that are in it.
    Add(i64),
    /// No value is put twice.
    Put(i64),
    /// A put on the condition that the key has the first value. One that is known to have failed becomes a read.
    Swap(Option<i64>, i64),
    Delete,
    Read(Option<i64>),
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub action: Action,
    pub began: Duration,
    /// `None` for a write whose outcome is unknown.
    pub ended: Option<Duration>,
}

/// One table's calls, by key.
pub struct History {
    origin: Instant,
    calls: Mutex<BTreeMap<i32, Vec<Call>>>,
}

#[derive(Clone)]
struct Row;

impl Model for Row {
    type State = Option<i64>;
    type Op = Action;
    type Metadata = ();

    fn init() -> Option<i64> {
        None
    }

    fn step(row: &Option<i64>, action: &Action) -> (bool, Option<i64>) {
        match *action {
            Action::Add(amount) => (true, Some(row.unwrap_or(0) + amount)),
            Action::Put(value) => (true, Some(value)),
            Action::Swap(expected, value) => (expected == *row, Some(value)),
            Action::Delete => (true, None),
            Action::Read(seen) => (seen == *row, *row),
        }
    }
}

impl History {
    pub fn since(origin: Instant) -> Self {
        Self { origin, calls: Mutex::default() }
    }

    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Before the write is sent. Gives its place, for [`Self::acknowledge`].
    pub fn begin_write(&self, key: i32, action: Action) -> (i32, usize) {
        (key, self.push(key, Call { action, began: self.now(), ended: None }))
    }

    pub fn acknowledge(&self, (key, index): (i32, usize)) {
        self.calls.lock().unwrap().get_mut(&key).unwrap()[index].ended = Some(self.now());
    }

    pub fn note_refusal(&self, (key, index): (i32, usize), seen: Option<i64>) {
        let mut calls = self.calls.lock().unwrap();
        let call = &mut calls.get_mut(&key).unwrap()[index];
        assert!(
            matches!(call.action, Action::Swap(expected, _) if expected != seen),
            "{call:?} was refused with {seen:?}"
        );
        (call.action, call.ended) = (Action::Read(seen), Some(self.now()));
    }

    pub fn note_read(&self, key: i32, began: Duration, seen: Option<i64>) {
        self.push(key, Call { action: Action::Read(seen), began, ended: Some(self.now()) });
    }

    fn push(&self, key: i32, call: Call) -> usize {
        let mut calls = self.calls.lock().unwrap();
        let calls = calls.entry(key).or_default();
        calls.push(call);
        calls.len() - 1
    }

    pub fn calls(&self) -> BTreeMap<i32, Vec<Call>> {
        self.calls.lock().unwrap().clone()
    }

    /// The acknowledged ones, to the newest keys.
    pub fn writes_since(&self, time: Duration) -> usize {
        let is_one =
            |call: &&Call| call.began > time && call.ended.is_some() && !matches!(call.action, Action::Read(_));
        self.calls.lock().unwrap().values().rev().take(64).flatten().filter(is_one).count()
    }

    /// A search that does not end counts against the history.
    pub fn first_unexplained(&self) -> Option<(i32, Vec<Call>)> {
        self.calls().into_iter().find(|(_, calls)| !is_linearizable(calls))
    }
}

fn is_linearizable(calls: &[Call]) -> bool {
    let seen = calls.iter().filter_map(|call| if let Action::Read(seen) = call.action { seen } else { None });
    let (values, bits) = (HashSet::<i64>::from_iter(seen.clone()), seen.fold(0, |bits, total| bits | total));
    // A write of unknown outcome that nobody saw fits after everything else, and would only slow the search.
    let matters = |call: &&Call| match call.action {
        Action::Add(bit) if call.ended.is_none() => bits & bit != 0,
        Action::Put(value) | Action::Swap(_, value) if call.ended.is_none() => values.contains(&value),
        _ => true,
    };
    let operation = |call: &Call| Operation::<Row> {
        client_id: None,
        call_time: call.began.as_nanos() as i64,
        return_time: call.ended.map_or(i64::MAX, |ended| ended.as_nanos() as i64),
        op: call.action,
        metadata: None,
    };
    let operations = Vec::from_iter(calls.iter().filter(matters).map(operation));
    porcupine_rs::check_operations_timeout(&operations, crate::support::PATIENCE) == CheckResult::Ok
}

#[test]
fn stale_lost_and_doubled_writes_have_no_explanation() {
    use Action::*;
    let judge = |calls: &[(Action, u64, Option<u64>)]| {
        let seconds = Duration::from_secs;
        let call = |&(action, began, ended): &(_, _, Option<_>)| Call {
            action,
            began: seconds(began),
            ended: ended.map(seconds),
        };
        is_linearizable(&Vec::from_iter(calls.iter().map(call)))
    };
    assert!(judge(&[(Add(1), 0, Some(5)), (Read(None), 1, Some(2)), (Read(Some(1)), 3, Some(4))]));
    assert!(judge(&[(Add(1), 0, None), (Add(2), 1, None), (Read(Some(2)), 3, Some(4))]));
    assert!(!judge(&[(Put(1), 0, Some(1)), (Put(2), 2, Some(3)), (Read(Some(1)), 4, Some(5))]));
    assert!(!judge(&[(Add(1), 0, None), (Read(Some(1)), 1, Some(2)), (Read(None), 3, Some(4))]));
    assert!(!judge(&[(Add(1), 0, Some(1)), (Add(2), 0, None), (Read(Some(2)), 2, Some(3))]));
    assert!(judge(&[(Swap(None, 1), 0, None), (Swap(None, 2), 0, Some(3)), (Read(Some(2)), 4, Some(5))]));
    assert!(!judge(&[(Swap(None, 1), 0, Some(3)), (Swap(None, 2), 0, Some(3))]));
    assert!(!judge(&[(Put(1), 0, Some(1)), (Delete, 2, Some(3)), (Read(Some(1)), 4, Some(5))]));
}
