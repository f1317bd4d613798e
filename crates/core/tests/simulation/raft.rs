//! The coordinators' log: commands take a while to commit, in order, and may be lost when the leader changes.

use std::rc::Rc;

use futures::channel::oneshot;
use tabletd_core::cluster::{BucketCommand, Command, Outcome};
use tabletd_format::model::{NodeId, Result, error};

use crate::network::call;
use crate::observer::Milestone;
use crate::runtime::{COORDINATOR, OUTSIDE, now, spawn_at};
use crate::weather::work_time;
use crate::world::World;

pub fn propose(world: &Rc<World>, command: Command) -> impl Future<Output = Result<Outcome>> + use<> {
    let (reply, answer) = oneshot::channel();
    let (mut coordinator, world) = (world.coordinator.borrow_mut(), world.clone());
    coordinator.last_commit_at = coordinator.last_commit_at.max(now() + work_time());
    let term = coordinator.raft_term;
    spawn_at(OUTSIDE, coordinator.last_commit_at, async move {
        if world.coordinator.borrow().raft_term == term {
            let _ = reply.send(apply(&world, command));
        }
    });
    async { answer.await.unwrap_or_else(|_| Err(error!(NotCoordinator, "the leader has changed"))) }
}

/// As another party has the active coordinator do it.
pub async fn execute(world: &Rc<World>, from: NodeId, command: Command) -> Result<Outcome> {
    let shared = world.clone();
    call(world, (from, COORDINATOR), 600, async move { propose(&shared, command).await }).await
}

fn apply(world: &World, command: Command) -> Result<Outcome> {
    let (coordinator, mut observer) = (&mut *world.coordinator.borrow_mut(), world.observer.borrow_mut());
    observer.note(|| format!("       committed {command:?}"));
    if let Command::GiveUp(_) = command {
        observer.reach(Milestone::GivenUp);
    }
    let accepts_loss = |(.., command): &(_, _, _)| matches!(command, BucketCommand::Appoint { accept_loss: true, .. });
    let is_forced = matches!(&command, Command::Buckets(commands) if commands.iter().any(accepts_loss));
    let before = Vec::from_iter(coordinator.cluster.buckets.iter().map(|(id, bucket)| (*id, bucket.clone())));
    let outcome = coordinator.cluster.apply(command);
    for (id, before) in before {
        if let Some(after) =
            coordinator.cluster.buckets.get(&id).filter(|after| after.state.bucket_epoch != before.state.bucket_epoch)
        {
            observer.on_decision(&before, after, is_forced);
        }
    }
    if let Some(changes) = &coordinator.changes {
        let _ = changes.unbounded_send(());
    }
    outcome
}
