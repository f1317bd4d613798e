//! Finds the active coordinator, starting from any coordinator's address.

use std::collections::VecDeque;
use std::time::Duration;

use crate::transport::Channel;
use parking_lot::Mutex;
use tonic::{Response, Status};

use super::transport::{self, COORDINATOR_KEY};
use crate::model::{Error, ErrorCode, Result, error};

const KNOWN_MAX: usize = 32;

/// An address and its channel.
type Known = (String, Channel);

pub struct Coordinators {
    /// The likeliest to be active comes first.
    known: Mutex<VecDeque<Known>>,
}

impl Coordinators {
    pub fn new(addresses: &[String]) -> Result<Self> {
        let known = addresses.iter().map(|address| Ok((address.clone(), transport::channel(address)?)));
        Ok(Self { known: Mutex::new(known.collect::<Result<_>>()?) })
    }

    pub fn is_empty(&self) -> bool {
        self.known.lock().is_empty()
    }

    pub fn learn(&self, address: &str) {
        let mut known = self.known.lock();
        if known.len() < KNOWN_MAX && known.iter().all(|(known, _)| known != address) {
            known.extend(transport::channel(address).ok().map(|channel| (address.to_owned(), channel)));
        }
    }

    pub fn prefer(&self, address: &str) {
        self.learn(address);
        self.reorder(address, VecDeque::push_front);
    }

    fn reorder(&self, address: &str, put_back: fn(&mut VecDeque<Known>, Known)) {
        let mut known = self.known.lock();
        if let Some(entry) = known.iter().position(|(known, _)| known == address).and_then(|index| known.remove(index))
        {
            put_back(&mut known, entry);
        }
    }

    /// Tries each coordinator at most once, allowing each `patience`.
    pub async fn call<T, F>(&self, patience: Duration, call: impl Fn(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (mut tried, mut failure) = (Vec::new(), error!(Unavailable, "this node knows no coordinator"));
        loop {
            let next = self.known.lock().iter().find(|(address, _)| !tried.contains(address)).cloned();
            let Some((address, channel)) = next else { return Err(failure) };
            let (error, hint) = match tokio::time::timeout(patience, call(channel)).await {
                Ok(Ok(reply)) => {
                    self.reorder(&address, VecDeque::push_front);
                    return Ok(reply.into_inner());
                }
                Ok(Err(status)) => {
                    let hint =
                        status.metadata().get(COORDINATOR_KEY).and_then(|hint| hint.to_str().ok()).map(String::from);
                    (Error::from(status), hint)
                }
                Err(_) => (error!(Unavailable, "no answer within {patience:?}"), None),
            };
            if !matches!(error.code, ErrorCode::Unavailable | ErrorCode::NotCoordinator) {
                return Err(error);
            }
            self.reorder(&address, VecDeque::push_back);
            hint.inspect(|hint| self.prefer(hint));
            failure = error.context(format_args!("no active coordinator answers; {address}"));
            tried.push(address);
        }
    }
}
