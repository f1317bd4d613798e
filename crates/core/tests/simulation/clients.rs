//! Writers that number and resend their writes, and readers. Each stays with a server until it is let down, so a
//! deposed leader keeps its clients.

use std::rc::Rc;

use futures::future::join_all;
use tabletd_core::replica::Sequences;
use tabletd_format::model::{ErrorCode, NodeId};
use tabletd_format::record::WriterSequence;

use crate::history::Violation;
use crate::requests::{self, Batch};
use crate::runtime::{Millis, any_server, below, now, percent, pick, sleep, within};
use crate::table::{KEYS, Shape};
use crate::world::World;

/// A client's habits in one schedule.
#[derive(Clone, Copy, Debug)]
pub struct Mood {
    pub longest_pause: Millis,
    /// It makes no new request from then on.
    pub until: Millis,
}

fn choose_server(world: &World) -> NodeId {
    world.serving().1.leader.filter(|_| percent(90)).unwrap_or_else(any_server)
}

/// No note is written twice. Some are long, so that a batch spans sectors.
fn random_batch(shape: Shape, writer: WriterSequence, sequences: Sequences) -> Batch {
    let change = |place| {
        let note =
            format!("{:width$}", format!("{}/{}/{place}", writer.id, writer.sequence), width = pick(&[0, 0, 0, 600]));
        (below(KEYS), (shape == Shape::Log || percent(70)).then_some(note))
    };
    Batch::new(shape, writer, sequences, &Vec::from_iter((0..pick(&[1, 1, 2])).map(change)))
}

/// A write that follows only acknowledged or abandoned ones is out of order only where some have been lost.
fn check_refusal(world: &World, server: NodeId, writer: WriterSequence) {
    let mut observer = world.observer.borrow_mut();
    if observer.eras.len() == 1 {
        observer.judge(server, Err((Violation::RefusedWithoutCause, format!("{writer:?} is called out of order"))));
    }
}

/// Has several writes in flight, numbered without gaps, and never gives one up. Like the Rust client.
pub async fn pipeline(world: Rc<World>, first_id: i64, mood: Mood) {
    let (mut next, mut server) = (WriterSequence::new(first_id, 0), choose_server(&world));
    while now() < mood.until {
        sleep(within(0..mood.longest_pause)).await;
        let mut batch = || {
            let writer = next;
            next = writer.next();
            random_batch(world.setup.shape, writer, Sequences::Consecutive)
        };
        let mut window = Vec::from_iter((0..pick(&[1, 1, 3])).map(|_| batch()));
        while !window.is_empty() {
            let outcomes = join_all(window.iter().map(|batch| requests::write(&world, server, batch.clone()))).await;
            if outcomes[0].as_ref().is_err_and(|error| error.code == ErrorCode::OutOfOrderSequence) {
                check_refusal(&world, server, window[0].writer);
                next = WriterSequence::new(next.id + 1, 0);
                break;
            }
            window.drain(..outcomes.iter().take_while(|outcome| outcome.is_ok()).count());
            if !window.is_empty() {
                sleep(within(50..400)).await;
                server = choose_server(&world);
            }
        }
    }
}

/// Has one write in flight, which it may give up. Like a caller of `Tables`.
pub async fn write_sparsely(world: Rc<World>, id: i64, mood: Mood) {
    let (mut writer, mut server) = (WriterSequence::new(id, 0), choose_server(&world));
    let gives_up = pick(&[20, 70, 100]);
    while now() < mood.until {
        let batch = random_batch(world.setup.shape, writer, Sequences::Sparse);
        while let Err(error) = requests::write(&world, server, batch.clone()).await {
            if error.code == ErrorCode::OutOfOrderSequence {
                check_refusal(&world, server, writer);
            }
            server = choose_server(&world);
            if percent(gives_up) {
                break;
            }
        }
        writer.sequence += pick(&[1, 1, 5]);
        sleep(within(20..mood.longest_pause)).await;
    }
}

pub async fn read(world: Rc<World>, mood: Mood) {
    let mut server = choose_server(&world);
    while now() < mood.until {
        sleep(within(0..mood.longest_pause)).await;
        let others = (0..below(4)).map(|_| below(KEYS)).collect();
        if requests::look_up(&world, server, below(KEYS), others).await.is_err() {
            server = choose_server(&world);
        }
    }
}
