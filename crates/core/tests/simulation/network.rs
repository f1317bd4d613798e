//! Calls and streams between the parties. A message may come late or never.

use std::rc::Rc;

use futures::channel::oneshot;
use tabletd_core::replica::{Answer, Input, Link, News, Position, Request, Shipment, Update};
use tabletd_format::model::{BucketId, NodeId, Result, error};

use crate::runtime::{COORDINATOR, Millis, SERVERS, now, sleep, sleep_until, spawn, spawn_at, timeout, within};
use crate::store::{Caller, Memory, Stream, StreamState};
use crate::weather::{strikes, transit_time};
use crate::world::World;

/// `None` if the message is lost.
fn arrival(world: &World, from: NodeId, to: NodeId) -> Option<Millis> {
    let is_down = if to == COORDINATOR {
        world.coordinator.borrow().office.is_none()
    } else {
        SERVERS.contains(&to) && !world.is_running(to)
    };
    let is_cut = now() < world.cut_until.borrow()[from as usize][to as usize];
    (!is_down && !is_cut && !strikes(|weather| weather.drops)).then(|| now() + transit_time())
}

/// Has `to` do the work. That may happen even after the caller has given up.
pub async fn call<T: 'static>(
    world: &Rc<World>,
    (from, to): (NodeId, NodeId),
    patience: Millis,
    work: impl Future<Output = Result<T>> + 'static,
) -> Result<T> {
    let (reply, answer) = oneshot::channel();
    if let Some(time) = arrival(world, from, to) {
        let world = world.clone();
        spawn_at(to, time, async move {
            let outcome = work.await;
            if let Some(time) = arrival(&world, to, from) {
                let _ = reply.send((time, outcome));
            }
        });
    } else {
        drop(reply);
    }
    let answered = async {
        let Ok((time, outcome)) = answer.await else {
            // A reset connection is noticed sooner than a silent one.
            sleep(within(20..patience)).await;
            return None;
        };
        sleep_until(time).await;
        Some(outcome)
    };
    timeout(patience, answered).await.flatten().unwrap_or_else(|| Err(error!(Unavailable, "no answer")))
}

/// What is on its way still arrives. The follower notices in its own time, and starts over.
pub fn break_stream(world: &Rc<World>, stream: &Stream) {
    let (world, stream) = (world.clone(), stream.clone());
    let StreamState { follower, leader, .. } = *stream.0;
    if !stream.0.is_broken.replace(true) && world.is_running(follower) {
        spawn_at(follower, now() + within(50..500), async move {
            if world.process(follower).streams.get(&leader) == Some(&stream) {
                world.process(follower).streams.remove(&leader);
                stream.0.buckets.borrow().iter().for_each(|id| _ = world.tell(follower, *id, Input::Reconnected));
            }
        });
    }
}

/// A stream is for one session of its follower.
pub fn break_streams_to_leaders(world: &Rc<World>, follower: NodeId) {
    let streams = Vec::from_iter(world.process(follower).streams.values().cloned());
    streams.iter().for_each(|stream| break_stream(world, stream));
}

/// Those that have this server at either end.
pub fn break_streams(world: &Rc<World>, server: NodeId) {
    for follower in SERVERS.filter(|id| world.is_running(*id)) {
        let streams = Vec::from_iter(world.process(follower).streams.values().cloned());
        streams
            .iter()
            .filter(|stream| [follower, stream.0.leader].contains(&server))
            .for_each(|stream| break_stream(world, stream));
    }
}

fn carry(world: &Rc<World>, stream: &Stream, to: NodeId, deliver: impl FnOnce(&Rc<World>) + 'static) {
    let StreamState { follower, leader, arrivals, is_broken, .. } = &*stream.0;
    let (from, last) = if to == *leader { (*follower, &arrivals[1]) } else { (*leader, &arrivals[0]) };
    let Some(time) = arrival(world, from, to).filter(|_| !is_broken.get()) else { return break_stream(world, stream) };
    last.set(last.get().max(time));
    let world = world.clone();
    spawn_at(to, last.get(), async move { deliver(&world) });
}

pub fn send_position(world: &Rc<World>, (follower, leader): (NodeId, NodeId), id: BucketId, position: Position) {
    let session = world.process(follower).lease.session;
    let open = || {
        let (buckets, arrivals, is_broken) = Default::default();
        Stream(Rc::new(StreamState { follower, session, leader, buckets, arrivals, is_broken }))
    };
    let stream = world.process(follower).streams.entry(leader).or_insert_with(open).clone();
    stream.0.buckets.borrow_mut().insert(id);
    let link = Link::<Memory> { follower, session: stream.0.session, stream: stream.clone() };
    carry(world, &stream, leader, move |world| {
        let stream = link.stream.clone();
        if !world.tell(leader, id, Input::Position(link, position)) {
            send_update(
                world,
                &stream,
                id,
                position.answer(News::Refused(error!(UnknownTableOrBucket, "no such bucket"))),
            );
        }
    });
}

pub fn unfollow(world: &Rc<World>, (follower, leader): (NodeId, NodeId), id: BucketId) {
    let streams = &mut world.process(follower).streams;
    if let Some(Stream(stream)) = streams.get(&leader) {
        stream.buckets.borrow_mut().remove(&id);
        if stream.buckets.borrow().is_empty() {
            stream.is_broken.set(true);
            streams.remove(&leader);
        }
    }
}

fn send_update(world: &Rc<World>, stream: &Stream, id: BucketId, update: Update) {
    let follower = stream.0.follower;
    carry(world, stream, follower, move |world| {
        _ = world.tell(follower, id, Input::Request(Caller(None), Request::Update(update)))
    });
}

pub fn ship(world: &Rc<World>, stream: Stream, id: BucketId, shipment: Shipment) {
    match shipment {
        Shipment::Update(update) => send_update(world, &stream, id, update),
        Shipment::Ready(attempt) => {
            let (world, StreamState { follower, session, leader, .. }) = (world.clone(), &*stream.0);
            let pulled = world.ask(
                *leader,
                id,
                Request::Pull(Link { follower: *follower, session: *session, stream: stream.clone() }, attempt),
            );
            spawn(*leader, async move {
                if let Ok(Answer::Update(Some(update))) = pulled.await {
                    send_update(&world, &stream, id, update);
                }
            });
        }
    }
}
