use std::sync::{Arc, Weak};

use tokio::sync::{Notify, OwnedSemaphorePermit, mpsc, oneshot};

use super::disks::Scratch;
use super::transfers::Checkpoint;
use crate::kv::Tablet;
use crate::log::Log;
use crate::model::{BucketId, Result};
use crate::replica::{Answer, Listener, Shipment, Store};
use crate::runtime::Permit;

pub struct OnDisk;

impl Store for OnDisk {
    type Log = Log;
    type Rows = Tablet;
    type Download = Scratch;
    type Checkpoint = Checkpoint;
    type Permit = Permit;
    type Caller = Caller;
    type Stream = FollowerStream;
    type Sleeper = Sleeper;
}

pub struct Caller {
    pub reply: oneshot::Sender<Result<Answer<OnDisk>>>,
    /// Its place under the limit on historical requests, which it keeps for as long as the bucket has it.
    pub _admitted: Option<Arc<OwnedSemaphorePermit>>,
}

impl Listener for Caller {
    fn is_gone(&self) -> bool {
        self.reply.is_closed()
    }
}

#[derive(Clone)]
pub struct FollowerStream(pub mpsc::UnboundedSender<(BucketId, Shipment)>);

impl PartialEq for FollowerStream {
    fn eq(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }
}

impl Listener for FollowerStream {
    fn is_gone(&self) -> bool {
        self.0.is_closed()
    }
}

pub struct Sleeper(pub Weak<Notify>);

impl Sleeper {
    pub fn wake(self) {
        if let Some(bell) = self.0.upgrade() {
            bell.notify_one();
        }
    }
}

impl Listener for Sleeper {
    fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}
