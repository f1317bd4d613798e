//! How buckets are reached. Nothing here names an actor, so every other file may use it.

use std::sync::Arc;

use actix::{Actor, Addr, Context, Handler, Message, Recipient};
use bytes::Bytes;
use dashmap::DashMap;
use futures::future::BoxFuture;
use tabletd_core::control::{Description, Frozen};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio_util::sync::CancellationToken;

use crate::model::{BucketId, Error, LeaderEpoch, Offset, Result, Table, TableId, error};
use crate::replica::{Answer, Backlog, Input, Inspection, Lane, LogView, Opening, Request, RowsView, Tail, Update};
use crate::runtime::Permit;
use crate::store::{Caller, OnDisk};

pub type Reply<T> = oneshot::Sender<Result<T>>;

fn dropped() -> Error {
    error!(Unavailable, "the request was dropped while stopping")
}

/// Sends a message now, and returns the wait for its answer.
pub fn ask<A, M, T>(actor: &Addr<A>, message: impl FnOnce(Reply<T>) -> M) -> BoxFuture<'static, Result<T>>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result = ()> + Send + 'static,
    T: Send + 'static,
{
    let (reply, answer) = oneshot::channel();
    actor.do_send(message(reply));
    Box::pin(async { answer.await.unwrap_or_else(|_| Err(dropped())) })
}

/// Whoever asked may have stopped waiting.
pub fn answer<T>(reply: Reply<T>, result: Result<T>) {
    let _ = reply.send(result);
}

#[derive(Message)]
#[rtype(result = "()")]
#[expect(clippy::large_enum_variant, reason = "nearly every message is the large one")]
pub enum ToBucket {
    Input(Input<OnDisk>),
    MakeLeader { caller: Caller, epoch: LeaderEpoch, token: CancellationToken },
}

/// The value in one kind of [`Answer`].
pub trait Answered: Send + 'static {
    fn from_answer(answer: Answer<OnDisk>) -> Self;
}

macro_rules! answered {
    ($($kind:pat => $value:expr, $type:ty;)*) => {$(
        impl Answered for $type {
            fn from_answer(answer: Answer<OnDisk>) -> Self {
                let $kind = answer else { unreachable!("the answer is to another kind of request") };
                $value
            }
        }
    )*};
}

answered! {
    Answer::Done => (), ();
    Answer::Lane(lane) => lane, Option<Lane>;
    Answer::Description(description) => *description, Description;
    Answer::Frozen(frozen) => frozen, Frozen;
    Answer::Inspection(inspection) => *inspection, Inspection<OnDisk>;
    Answer::Written(receipt) => receipt, crate::replica::Receipt;
    Answer::Values(values) => values, (Vec<Bytes>, Permit);
    Answer::Rows(view) => view, RowsView<OnDisk>;
    Answer::Log(view) => *view, LogView<OnDisk>;
    Answer::Update(update) => update, Option<Update>;
    Answer::Tail(tail) => tail, Option<(Tail<OnDisk>, Opening)>;
}

/// Each method sends its message at once, so calls keep their order.
#[derive(Clone)]
pub struct BucketAddress(Arc<Recipient<ToBucket>>);

impl BucketAddress {
    pub fn new(recipient: Recipient<ToBucket>) -> Self {
        Self(Arc::new(recipient))
    }

    pub fn tell(&self, input: Input<OnDisk>) {
        self.0.do_send(ToBucket::Input(input));
    }

    pub fn ask<T: Answered>(&self, request: Request<OnDisk>) -> BoxFuture<'static, Result<T>> {
        self.ask_admitted(request, None)
    }

    pub fn ask_admitted<T: Answered>(
        &self,
        request: Request<OnDisk>,
        admitted: Option<Arc<OwnedSemaphorePermit>>,
    ) -> BoxFuture<'static, Result<T>> {
        self.call(admitted, |caller| ToBucket::Input(Input::Request(caller, request)))
    }

    pub fn make_leader(&self, epoch: LeaderEpoch, token: CancellationToken) -> BoxFuture<'static, Result<()>> {
        self.call(None, |caller| ToBucket::MakeLeader { caller, epoch, token })
    }

    fn call<T: Answered>(
        &self,
        _admitted: Option<Arc<OwnedSemaphorePermit>>,
        message: impl FnOnce(Caller) -> ToBucket,
    ) -> BoxFuture<'static, Result<T>> {
        let (reply, answer) = oneshot::channel();
        self.0.do_send(message(Caller { reply, _admitted }));
        Box::pin(async { answer.await.unwrap_or_else(|_| Err(dropped())).map(T::from_answer) })
    }
}

/// A replica's figures as of its last tick. Only a leader counts rows, reads and writes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub log_bytes: u64,
    pub rows: u64,
    pub high_watermark: Offset,
    /// These two only rise.
    pub reads: u64,
    pub writes: u64,
    pub has_rows_open: bool,
}

pub struct Listing {
    pub address: BucketAddress,
    /// `None` until the replica has had an order in this process.
    pub table: Option<Arc<Table>>,
    pub backlog: Backlog,
    pub counts: Counts,
}

/// The buckets that are running on this server.
#[derive(Clone, Default)]
pub struct Registry(pub(super) Arc<DashMap<BucketId, Listing>>);

impl Registry {
    pub fn get(&self, id: BucketId) -> Option<BucketAddress> {
        self.0.get(&id).map(|listing| listing.address.clone())
    }

    /// `None` too if the table has had a later id for clients than this.
    pub fn for_clients(&self, id: BucketId, public_id: TableId) -> Option<(BucketAddress, Option<Arc<Table>>)> {
        let listing = self.0.get(&id)?;
        let is_current = listing.table.as_ref().is_none_or(|table| table.public_id() <= public_id);
        is_current.then(|| (listing.address.clone(), listing.table.clone()))
    }

    pub fn with_table(&self, id: BucketId) -> Option<(BucketAddress, Arc<Table>)> {
        self.0.get(&id).and_then(|listing| Some((listing.address.clone(), listing.table.clone()?)))
    }

    /// Calls `visit` for each, and gathers what it gives.
    pub fn each<T>(&self, mut visit: impl FnMut(BucketId, &Listing) -> T) -> Vec<T> {
        self.0.iter().map(|entry| visit(*entry.key(), entry.value())).collect()
    }
}
