//! Protocol cases, in `tests/scripts`. Each line that starts with `>` is a command to a simulated cluster in fair
//! weather, and the lines after it are what it must print. The observer checks every promise meanwhile.
//!
//! `SIMULATION_REWRITE=1` writes what was printed into the files, so that a change shows as a diff.

use std::cell::RefCell;
use std::fmt::Write;
use std::rc::Rc;

use tabletd_core::log::{EpochEnd, LogOps};
use tabletd_core::replica::{Answer, Attempt, IfSealed, Input, Link, Position, Read, Request, Sequences, SyncPolicy};
use tabletd_core::{Fault, FaultKind};
use tabletd_format::model::{Error, NodeId, error};
use tabletd_format::record::{ChangeBatch, Op, WriterSequence};

use crate::network::call;
use crate::requests::{self, Batch};
use crate::runtime::{COORDINATOR, Millis, OUTSIDE, sleep, timeout};
use crate::table::{Shape, note};
use crate::world::{Setup, World};
use crate::{coordinator, faults, raft, schedule, server};

fn setup(words: &[&str]) -> Setup {
    let mut setup = Setup::plain();
    for word in words {
        match word.split_once('=').unwrap_or((word, "")) {
            ("replicas", count) => setup.replicas = number(count),
            ("segment", batches) => setup.segment_batches = number(batches),
            ("snapshots", interval) => setup.snapshot_interval = number(interval),
            ("ttl", ttl) => setup.log_ttl = number(ttl),
            ("sync", "interval") => setup.sync = SyncPolicy::Interval,
            ("log-table", "") => setup.shape = Shape::Log,
            _ => panic!("{word} is no setting"),
        }
    }
    setup
}

fn number<T: std::str::FromStr>(word: &str) -> T {
    word.parse().unwrap_or_else(|_| panic!("{word} is no number"))
}

fn party(word: &str) -> NodeId {
    if word == "coordinator" { COORDINATOR } else { number(word) }
}

fn refusal(error: Error) -> String {
    format!("{:?}", error.code)
}

struct Player {
    world: Rc<World>,
    /// Every write so far.
    batches: Vec<Batch>,
}

impl Player {
    async fn play(&mut self, words: &[&str]) -> String {
        let (world, id) = (&self.world.clone(), self.world.data_bucket.get());
        let files = |server| world.disk(number(server)).buckets[&id].clone();
        match words {
            ["put", key, note, "at", server] => {
                let writer = WriterSequence::new(1 + self.batches.len() as i64, 0);
                self.batches.push(Batch::new(
                    world.setup.shape,
                    writer,
                    Sequences::Sparse,
                    &[(number(key), Some(note.to_string()))],
                ));
                return self.send_last(number(server)).await;
            }
            ["resend", "at", server] => return self.send_last(number(server)).await,
            ["get", key, "at", server] => {
                let row = requests::look_up(world, number(server), number(key), Vec::new()).await;
                return row.map_or_else(refusal, |row| row.as_deref().map_or("no row".into(), note));
            }
            ["show"] => return self.show(),
            ["elect"] => {
                let outcome =
                    call(world, (OUTSIDE, COORDINATOR), 3000, coordinator::force_election(world.clone())).await;
                return outcome.unwrap_or_else(refusal);
            }
            // As when the coordinator sends its order again.
            ["promote", server] => {
                let epoch = world.serving().1.leader_epoch;
                return world
                    .ask(number(server), id, Request::Promote(epoch))
                    .await
                    .map_or_else(refusal, |_| String::new());
            }
            ["wait", duration] => sleep(number(duration)).await,
            ["wait-for-full-isr"] => {
                assert!(timeout(5000, self.until_writable()).await.is_some(), "the ISR is not full")
            }
            ["kill", server] => server::kill(world, number(server)),
            ["power-cut", server] => server::cut_power(world, number(server)),
            ["wipe", server] => server::wipe(world, number(server)),
            ["shut-down", server] => server::shut_down(world, number(server)),
            ["start", server] => server::start(world, number(server)),
            ["cut", one, "from", others @ ..] => {
                faults::cut(world, party(one), others.iter().map(|other| party(other)), Millis::MAX)
            }
            ["heal"] => *world.cut_until.borrow_mut() = Default::default(),
            ["rot", server, "at", offset] => assert!(files(server).log.rot(number(offset)), "there is no such batch"),
            ["fail-sync", server] => files(server).log.fail_next_sync(),
            ["fail-rows", server] => self.fail_rows(number(server)).await,
            ["replicas", count] => {
                drop(raft::propose(world, faults::set_replicas(world, number(count))).await.unwrap())
            }
            ["back-up"] => coordinator::back_up(world),
            ["restore"] => coordinator::restore(world, false, 0),
            ["stray-position", "from", follower, "to", leader] => {
                self.send_stray_position(number(follower), number(leader))
            }
            _ => panic!("{words:?} is no command"),
        }
        String::new()
    }

    async fn until_writable(&self) {
        let is_writable = || {
            let (id, state) = self.world.serving();
            let running = state.leader.and_then(|leader| self.world.running(leader, id));
            running.is_some_and(|running| running.replica.borrow().is_leading())
                && !state.accept_loss
                && state.isr == state.replicas
        };
        while !is_writable() {
            sleep(10).await;
        }
    }

    async fn send_last(&self, server: NodeId) -> String {
        let written = requests::write(&self.world, server, self.batches.last().unwrap().clone()).await;
        written.map_or_else(refusal, |offsets| format!("offsets {offsets:?}"))
    }

    /// As a scan does that meets a fault.
    async fn fail_rows(&self, leader: NodeId) {
        let id = self.world.data_bucket.get();
        let Ok(Answer::Rows(view)) = self.world.ask(leader, id, Request::Read(Read::Rows(IfSealed::Serve))).await
        else {
            panic!("server {leader} serves no rows");
        };
        let fault = Fault::new(FaultKind::RowsStopped, error!(Storage, "a flush has failed"));
        self.world.tell(leader, id, Input::Fault(view.opening, fault));
    }

    /// A start that was held up on the way, and displaces the follower's present attempt.
    fn send_stray_position(&self, follower: NodeId, leader: NodeId) {
        let (id, stream) = (self.world.data_bucket.get(), self.world.process(follower).streams[&leader].clone());
        let replica = self.world.running(leader, id).unwrap().replica;
        let (leader_epoch, summary) =
            (replica.borrow().order().leader_epoch, replica.borrow().log().unwrap().summary().clone());
        let log = EpochEnd { epoch: summary.epochs.last(), end: summary.end };
        let position = Position {
            leader_epoch,
            attempt: Attempt(0),
            start: true,
            log,
            stored_end: 0,
            lost_offsets: None,
            bucket_epoch: None,
        };
        self.world.tell(leader, id, Input::Position(Link { follower, session: stream.0.session, stream }, position));
    }

    /// The order, and then each replica: its status, its high watermark and its log.
    fn show(&self) -> String {
        let (id, state) = self.world.serving();
        let leader = state.leader.map_or("none".into(), |leader| leader.to_string());
        let mut shown = format!("leader {leader}, in sync {:?}", state.isr);
        for server in state.replicas.iter().copied() {
            let Some(running) = self.world.running(server, id) else {
                write!(shown, "\n{server}: {}", if self.world.is_running(server) { "no replica" } else { "down" })
                    .unwrap();
                continue;
            };
            let (replica, status) = (running.replica.borrow(), self.world.process(server).reports[&id].status);
            write!(shown, "\n{server}: {status:?}").unwrap();
            if let Some(log) = replica.log() {
                let batches = Vec::from_iter(log.files.batches_from(log.start()).iter().map(show_batch));
                write!(
                    shown,
                    ", committed {}, log from {} [{}]",
                    replica.high_watermark(),
                    log.start(),
                    batches.join(" ")
                )
                .unwrap();
            }
        }
        shown
    }
}

fn show_batch(batch: &ChangeBatch) -> String {
    let last = batch.records().map(Result::unwrap).filter(|record| record.op != Op::UpdateBefore).last();
    last.map_or("lost".into(), |record| note(record.row))
}

/// Gives the script with what its commands printed.
fn play(script: &str) -> String {
    let lines =
        Vec::from_iter(script.lines().filter(|line| line.is_empty() || line.starts_with(['>', '#'])).map(String::from));
    let first = lines.iter().find_map(|line| line.strip_prefix("> cluster")).expect("a script starts a cluster");
    let (setup, printed) = (setup(&Vec::from_iter(first.split_whitespace())), Rc::new(RefCell::new(String::new())));
    let transcript = printed.clone();
    let observer = schedule::run_world(
        1,
        None,
        || setup,
        async move |world| {
            schedule::found(&world).await;
            let mut player = Player { world, batches: Vec::new() };
            for line in lines {
                let words = Vec::from_iter(line.strip_prefix('>').unwrap_or_default().split_whitespace());
                let output = if words.first().is_none_or(|word| *word == "cluster") {
                    String::new()
                } else {
                    player.play(&words).await
                };
                [line.as_str()]
                    .into_iter()
                    .chain(output.lines())
                    .for_each(|line| writeln!(transcript.borrow_mut(), "{line}").unwrap());
            }
        },
    );
    assert_eq!(observer.violation, None, "after:\n{}", printed.borrow());
    printed.take()
}

#[test]
fn every_script_prints_what_it_says() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts")).unwrap();
    let paths = Vec::from_iter(folder.map(|entry| entry.unwrap().path()));
    assert!(!paths.is_empty());
    for path in paths {
        let script = std::fs::read_to_string(&path).unwrap();
        let printed = play(&script);
        if std::env::var_os("SIMULATION_REWRITE").is_some() {
            std::fs::write(&path, &printed).unwrap();
        } else {
            assert!(printed == script, "{} now prints:\n{printed}", path.display());
        }
    }
}
