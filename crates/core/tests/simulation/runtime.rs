//! Virtual time, seeded chance, and tasks that belong to a party: they stand still while it is paused, and die with it.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures::future::{self, Either, LocalBoxFuture};
use tabletd_format::model::NodeId;

pub type Millis = u64;

pub const COORDINATOR: NodeId = 0;
pub const SERVERS: Range<NodeId> = 1..5;
/// Clients, the operator, the faults and Raft's log. No fault strikes it.
pub const OUTSIDE: NodeId = 5;
pub const PARTIES: usize = 6;

/// Noon on 2026-01-23.
const WALL_ORIGIN_MS: i64 = 1_769_169_600_000;

struct Task {
    party: NodeId,
    /// `None` while it is being polled, and once it has ended.
    work: Option<(LocalBoxFuture<'static, ()>, Waker)>,
}

#[derive(Default)]
struct Scheduler {
    tasks: Vec<Task>,
    /// Time, then order of scheduling, then task.
    agenda: BinaryHeap<Reverse<(Millis, u32, u32)>>,
    scheduled: u32,
    /// What has become due for each paused party.
    held: [Option<Vec<u32>>; PARTIES],
}

impl Scheduler {
    fn schedule(&mut self, time: Millis, task: u32) {
        self.scheduled += 1;
        self.agenda.push(Reverse((time, self.scheduled, task)));
    }
}

thread_local! {
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
    static NOW: Cell<Millis> = const { Cell::new(0) };
    static CURRENT: Cell<u32> = const { Cell::new(0) };
    static DICE: Cell<u64> = const { Cell::new(0) };
}

struct TaskWaker(u32);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        SCHEDULER.with_borrow_mut(|scheduler| scheduler.schedule(now(), self.0));
    }
}

/// Forgets the last run.
pub fn reset(seed: u64) {
    (COORDINATOR..=OUTSIDE).for_each(kill);
    drop(SCHEDULER.take());
    NOW.set(0);
    DICE.set(seed);
}

/// Polls the next task that is due.
pub fn step() {
    let due = SCHEDULER.with_borrow_mut(|scheduler| {
        let Reverse((time, _, id)) = scheduler.agenda.pop().expect("ticks never end");
        let task = &mut scheduler.tasks[id as usize];
        NOW.set(time);
        if let Some(held) = &mut scheduler.held[task.party as usize] {
            held.push(id);
            return None;
        }
        Some((id, task.work.take()?))
    });
    let Some((id, (mut work, waker))) = due else { return };
    CURRENT.set(id);
    if work.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        SCHEDULER.with_borrow_mut(|scheduler| scheduler.tasks[id as usize].work = Some((work, waker)));
    }
}

pub fn spawn_at(party: NodeId, time: Millis, work: impl Future<Output = ()> + 'static) {
    SCHEDULER.with_borrow_mut(|scheduler| {
        let id = scheduler.tasks.len() as u32;
        scheduler.tasks.push(Task { party, work: Some((Box::pin(work), Arc::new(TaskWaker(id)).into())) });
        scheduler.schedule(time, id);
    });
}

pub fn spawn(party: NodeId, work: impl Future<Output = ()> + 'static) {
    spawn_at(party, now(), work);
}

/// Ends the party's tasks. It must be called from outside the party.
pub fn kill(party: NodeId) {
    let ended = SCHEDULER.with_borrow_mut(|scheduler| {
        scheduler.held[party as usize] = None;
        Vec::from_iter(
            scheduler.tasks.iter_mut().filter(|task| task.party == party).filter_map(|task| task.work.take()),
        )
    });
    // Dropping them wakes others.
    drop(ended);
}

pub fn pause(party: NodeId) {
    SCHEDULER.with_borrow_mut(|scheduler| _ = scheduler.held[party as usize].get_or_insert_default());
}

pub fn resume(party: NodeId) {
    SCHEDULER.with_borrow_mut(|scheduler| {
        for task in scheduler.held[party as usize].take().unwrap_or_default() {
            scheduler.schedule(now(), task);
        }
    });
}

pub fn now() -> Millis {
    NOW.get()
}

/// Only differences between these are ever used.
pub fn instant() -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    *ORIGIN + Duration::from_millis(now())
}

pub fn wall_ms() -> i64 {
    WALL_ORIGIN_MS + now() as i64
}

pub fn sleep_until(time: Millis) -> impl Future<Output = ()> + Unpin {
    let mut is_scheduled = false;
    future::poll_fn(move |_| {
        if now() >= time {
            return Poll::Ready(());
        }
        if !std::mem::replace(&mut is_scheduled, true) {
            SCHEDULER.with_borrow_mut(|scheduler| scheduler.schedule(time, CURRENT.get()));
        }
        Poll::Pending
    })
}

pub fn sleep(duration: Millis) -> impl Future<Output = ()> + Unpin {
    sleep_until(now() + duration)
}

pub async fn timeout<T>(patience: Millis, work: impl Future<Output = T>) -> Option<T> {
    match future::select(pin!(work), sleep(patience)).await {
        Either::Left((done, _)) => Some(done),
        Either::Right(_) => None,
    }
}

/// SplitMix64, so that a seed means the same schedule whatever a library's version.
pub fn within(range: Range<u64>) -> u64 {
    let state = DICE.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
    DICE.set(state);
    let mixed = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    range.start + (mixed ^ (mixed >> 31)) % (range.end - range.start)
}

pub fn percent(chance: u64) -> bool {
    chance > 0 && within(0..100) < chance
}

pub fn below(count: usize) -> usize {
    within(0..count as u64) as usize
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[below(choices.len())]
}

pub fn any_server() -> NodeId {
    within(SERVERS.start.into()..SERVERS.end.into()) as NodeId
}
