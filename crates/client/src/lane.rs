//! One writer's batches to one bucket: numbered, several in flight, and resent in order.
//!
//! The server takes only the next sequence and remembers the last five. So after any failure it
//! is safe to resend everything unanswered: what had arrived is recognised and not applied again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::TableClient;
use super::doubt::{leaves_doubt, with_doubt};
use super::router::Route;
use super::transport::Backoff;
use crate::model::{BucketId, Error, ErrorCode, PartitionId, Result, error};
use crate::proto::{PutKvRequest, PutKvResponse, put_kv_request};
use crate::record::{KvBatchBuilder, WriterSequence};
use crate::wire;

const IN_FLIGHT_MAX: usize = 5;

pub(super) struct Job {
    pub batch: KvBatchBuilder,
    pub done: oneshot::Sender<Result<()>>,
    pub _permit: OwnedSemaphorePermit,
}

struct Sent {
    job: Job,
    writer: WriterSequence,
    /// Whether an earlier attempt may have been applied.
    in_doubt: bool,
}

/// What all of a writer's lanes share.
#[derive(Clone)]
pub(super) struct Lanes {
    pub table: TableClient,
    pub targets: Vec<u32>,
    pub overwrites: bool,
    pub acknowledged_rows: Arc<AtomicU64>,
}

impl Lanes {
    pub fn open(&self, partition: PartitionId, bucket: u32) -> mpsc::UnboundedSender<Job> {
        let (sender, jobs) = mpsc::unbounded_channel();
        let lane = Lane { shared: self.clone(), jobs };
        tokio::spawn(lane.run(BucketId { table: self.table.table.id, partition, bucket }));
        sender
    }
}

struct Lane {
    shared: Lanes,
    jobs: mpsc::UnboundedReceiver<Job>,
}

/// Gives the outcomes of a conditional batch.
pub(super) fn single_result(mut reply: PutKvResponse) -> Result<Bytes> {
    let only = reply.buckets.pop().ok_or_else(|| error!(Internal, "the reply names no bucket"))?;
    wire::outcome(only.error).map(|()| only.outcomes)
}

impl Lane {
    /// After one batch has failed for good, all later ones fail too: none may overtake it.
    async fn run(mut self, bucket: BucketId) {
        let mut window = VecDeque::new();
        let Err(failure) = self.send_all(bucket, &mut window).await else { return };
        let failure = if window.iter().any(|sent| sent.in_doubt) { with_doubt(failure) } else { failure };
        window.into_iter().for_each(|sent| drop(sent.job.done.send(Err(failure.clone()))));
        while let Some(job) = self.jobs.recv().await {
            let _ = job.done.send(Err(failure.clone()));
        }
    }

    async fn send_all(&mut self, bucket: BucketId, window: &mut VecDeque<Sent>) -> Result<()> {
        let (router, table) = (self.shared.table.router.clone(), self.shared.table.table.clone());
        let (mut next, mut rows_seen) = (WriterSequence::first(), 0);
        let mut trouble: Option<(Instant, Backoff, Error)> = None;
        loop {
            if window.is_empty() {
                let Some(job) = self.jobs.recv().await else { return Ok(()) };
                admit(window, job, &mut next);
            }
            let deadline = trouble.as_ref().map_or(Instant::now() + router.timeout, |(deadline, ..)| *deadline);
            let tried = router.routes.term(bucket);
            let (progressed, failure) = match router.route(bucket).await {
                Ok(route) => self.stream(bucket, &route, window, &mut next, deadline).await,
                Err(error) => (false, Some(error)),
            };
            // A server that takes this writer's other batches is busy, not gone, and this lane's turn will come.
            let rows_before = std::mem::replace(&mut rows_seen, self.shared.acknowledged_rows.load(Relaxed));
            let is_pushed_back = failure.as_ref().is_some_and(|failure| failure.code == ErrorCode::Overloaded);
            let progressed = progressed || (is_pushed_back && rows_seen > rows_before);
            trouble.take_if(|_| progressed && !is_pushed_back);
            let Some(failure) = failure else { continue };
            if failure.code == ErrorCode::OutOfOrderSequence && !window[0].in_doubt && window[0].writer.sequence > 0 {
                // The bucket has forgotten this idle writer. Nothing in the window was applied.
                next = WriterSequence::first();
                for sent in std::mem::take(window) {
                    admit(window, sent.job, &mut next);
                }
                continue;
            }
            if !failure.code.is_retriable() {
                return Err(failure);
            }
            let deadline = if progressed { Instant::now() + router.timeout } else { deadline };
            let (until, backoff, last) = trouble.get_or_insert_with(|| (deadline, Backoff::default(), failure.clone()));
            *until = deadline;
            if failure.code != ErrorCode::RequestTimedOut {
                last.clone_from(&failure);
            }
            if Instant::now() < deadline {
                router.recover(&table, (bucket, tried), crate::Needs::Rows, &failure, backoff).await?;
            }
            // An attempt with no time left could only put the outcome in doubt.
            if Instant::now() >= deadline {
                return Err(router.gave_up(Some(last.clone())));
            }
        }
    }

    /// Keeps the window full until it runs empty or its oldest batch fails. Also says whether any
    /// batch was acknowledged.
    async fn stream(
        &mut self,
        bucket: BucketId,
        route: &Route,
        window: &mut VecDeque<Sent>,
        next: &mut WriterSequence,
        mut deadline: Instant,
    ) -> (bool, Option<Error>) {
        let (router, table, overwrite) =
            (self.shared.table.router.clone(), self.shared.table.table.clone(), self.shared.overwrites);
        let send = |sent: &Sent| -> BoxFuture<'static, Result<()>> {
            let entry = put_kv_request::Bucket {
                bucket: Some(bucket.into()),
                records: sent.job.batch.finish(table.schema_id, Some(sent.writer)),
                target_columns: vec![put_kv_request::Columns { positions: self.shared.targets.clone() }],
                ..Default::default()
            };
            let request =
                PutKvRequest { buckets: vec![entry], forward: route.forward, overwrite, ..Default::default() };
            route.connection.put(request).map(|reply| single_result(reply?).map(drop)).boxed()
        };
        let mut replies: VecDeque<_> = window.iter().map(&send).collect();
        let mut progressed = false;
        while let Some(oldest) = replies.pop_front() {
            let mut answer = std::pin::pin!(timeout_at(deadline, router.unless_moved(&table, bucket, route, oldest)));
            let answer = loop {
                tokio::select! {
                    answer = &mut answer => break answer,
                    Some(job) = self.jobs.recv(), if window.len() < IN_FLIGHT_MAX => replies.push_back(send(admit(window, job, next))),
                }
            };
            if let Err(error) =
                answer.unwrap_or_else(|_| Err(error!(RequestTimedOut, "the write was not acknowledged")))
            {
                if leaves_doubt(&error) {
                    window.iter_mut().for_each(|sent| sent.in_doubt = true);
                }
                return (progressed, Some(error));
            }
            let job = window.pop_front().expect("each reply has its batch").job;
            self.shared.acknowledged_rows.fetch_add(job.batch.count() as u64, Relaxed);
            let _ = job.done.send(Ok(()));
            (progressed, deadline) = (true, Instant::now() + router.timeout);
        }
        (progressed, None)
    }
}

fn admit<'a>(window: &'a mut VecDeque<Sent>, job: Job, next: &mut WriterSequence) -> &'a Sent {
    window.push_back(Sent { job, writer: *next, in_doubt: false });
    *next = next.next();
    &window[window.len() - 1]
}
