//! Following a bucket to its next leader. A server pushes the table's routes while we wait. We also ask the others in
//! turn, since that one may be cut off from its coordinator.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{METADATA_PATIENCE, Route, Router};
use crate::model::{BucketId, Error, ErrorCode, NodeId, Result, Table, TablePath, bail, error};
use crate::routes::Term;
use crate::transport::Backoff;
use crate::{Connection, admin, proto};

/// While a leader is silent, this is how often we ask whether it still leads.
const LEADER_CHECK: Duration = Duration::from_millis(200);
/// A server ends the stream sooner.
const WATCH_PATIENCE: Duration = Duration::from_secs(12);

/// What a request needs of its bucket. The changes outlast the rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Rows,
    Changes,
}

impl Router {
    /// Has some other server than the `suspect` push the table's routes for a while.
    fn watch(self: &Arc<Self>, path: &TablePath, suspect: Option<NodeId>) {
        if self.own_server.is_some() || !self.watched.lock().insert(path.clone()) {
            return;
        }
        let (router, path, deadline) = (self.clone(), path.clone(), Instant::now() + WATCH_PATIENCE);
        tokio::spawn(async move {
            if let Some(server) = router.any_node(true).await.ok().filter(|node| *node.server.lock() != suspect)
                && let Ok(Err(status)) = timeout_at(deadline, router.take_pushes(&server, &path)).await
                && status.code() == tonic::Code::Unimplemented
            {
                sleep_until(deadline).await;
            }
            router.watched.lock().remove(&path);
        });
    }

    async fn take_pushes(&self, server: &Connection, path: &TablePath) -> Result<(), tonic::Status> {
        let (mut admin, request) =
            (server.admin(), proto::GetMetadataRequest { tables: vec![path.to_string()], knows_bucket_counts: true });
        let Ok(pushes) = timeout(METADATA_PATIENCE, admin.watch_metadata(request)).await else { return Ok(()) };
        let mut pushes = pushes?.into_inner();
        while let Some(push) = pushes.message().await?.filter(|push| push.cluster_id == *self.cluster_id.lock()) {
            self.routes.refresh(push.metadata.unwrap_or_default())?;
        }
        Ok(())
    }

    /// Waits for a reply, but no longer than the bucket stays with the leader that was asked.
    pub async fn unless_moved<T>(
        self: &Arc<Self>,
        table: &Table,
        bucket: BucketId,
        route: &Route,
        reply: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let moved = async {
            // A refresh made meanwhile will do, so many slow requests cost no more than one.
            let mut since = Instant::now();
            sleep(LEADER_CHECK).await;
            while let term @ Term { leader: Some(leader), .. } = self.routes.term(bucket)
                && leader == route.leader
            {
                self.turn.fetch_add(1, Relaxed);
                self.watch(&table.path, term.leader);
                // Detached, so that a reply does not cancel it just before it finds a node dead.
                let (router, path) = (self.clone(), table.path.clone());
                let refreshed = tokio::spawn(async move { router.refresh_as_of(&path, since).await });
                let ask_again = async {
                    let _ = refreshed.await;
                    since = Instant::now();
                    sleep(LEADER_CHECK).await
                };
                tokio::select! {
                    () = ask_again => {}
                    () = self.routes.new_leader(bucket, term) => {}
                }
            }
        };
        tokio::select! {
            biased;
            reply = reply => reply,
            () = moved => Err(error!(Unavailable, "server {} no longer leads bucket {}", route.leader, bucket.bucket)),
        }
    }

    /// Waits until another attempt is due after a retriable failure in the term `tried`. Fails if the bucket is gone.
    pub async fn recover(
        self: &Arc<Self>,
        table: &Table,
        (bucket, tried): (BucketId, Term),
        needs: Needs,
        failure: &Error,
        backoff: &mut Backoff,
    ) -> Result<()> {
        use ErrorCode::{DiskFull, HistoricalPartitionThrottled, Overloaded};
        if matches!(failure.code, Overloaded | DiskFull | HistoricalPartitionThrottled) {
            backoff.pause().await;
            return Ok(());
        }
        self.turn.fetch_add(1, Relaxed);
        self.watch(&table.path, tried.leader);
        let ask = async {
            backoff.pause().await;
            self.look_up(table, bucket, needs).await
        };
        tokio::select! {
            found = ask => return found,
            () = self.routes.new_leader(bucket, tried) => {}
        }
        // The new leader may need a moment, but no more.
        *backoff = Backoff::default();
        Ok(())
    }

    async fn look_up(self: &Arc<Self>, table: &Table, bucket: BucketId, needs: Needs) -> Result<()> {
        let missing = self.refresh(&table.path).await.is_err_and(|error| error.code == ErrorCode::TableNotExist);
        if !missing && self.routes.table(table.id).is_some_and(|routes| routes.has_bucket(bucket)) {
            return Ok(());
        }
        // A server's copy may only be late, so the coordinator has the last word.
        let described =
            admin!(self, describe_table, proto::DescribeTableRequest { table: table.path.to_string(), table_id: 0 })
                .await?;
        if described.table.as_ref().is_none_or(|current| current.id != table.id) {
            bail!(TableNotExist, "table {} has been dropped or renamed, and another has its name", table.path);
        }
        let has_ended = described.expiry.iter().any(|expiry| expiry.ended.contains_key(&bucket.partition));
        match described.expiry.iter().flat_map(|expiry| &expiry.retired).find(|(_, id)| **id == bucket.partition) {
            _ if described.serves(bucket) || (has_ended && needs == Needs::Changes) => Ok(()),
            Some((name, _)) => bail!(PartitionNotExist, "{}", table.expired(name)),
            None => bail!(PartitionNotExist, "a partition of table {} has been dropped", table.path),
        }
    }

    /// Runs a request that is safe to repeat.
    pub async fn on_leader<T, F>(
        self: &Arc<Self>,
        table: &Table,
        (bucket, needs): (BucketId, Needs),
        call: impl Fn(Route) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut last, mut backoff) = (None, Backoff::default());
        let attempts = async {
            loop {
                let tried = self.routes.term(bucket);
                let outcome = match self.route(bucket).await {
                    Ok(route) => self.unless_moved(table, bucket, &route, call(route.clone())).await,
                    Err(error) => Err(error),
                };
                let failure = match outcome {
                    Err(error) if error.code.is_retriable() => last.insert(error),
                    outcome => return outcome,
                };
                match Box::pin(self.recover(table, (bucket, tried), needs, failure, &mut backoff)).await {
                    Err(error) if !error.code.is_retriable() => return Err(error),
                    recovered => last = recovered.err().or(last.take()),
                }
            }
        };
        timeout(self.timeout, attempts).await.unwrap_or_else(|_| Err(self.gave_up(last)))
    }
}
