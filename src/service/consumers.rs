//! How far behind the named consumers are, for those who ask again and again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::client::{Client, ConsumerLag};

const LIFE: Duration = Duration::from_secs(5);
/// After that, a caller gets the last figures.
const PATIENCE: Duration = Duration::from_secs(1);

type Lags = Arc<[ConsumerLag]>;

pub struct ConsumerLags {
    client: Client,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last: Lags,
    measuring: Option<(Instant, Shared<BoxFuture<'static, Lags>>)>,
}

impl ConsumerLags {
    pub fn new(client: Client) -> Self {
        Self { client, state: Mutex::default() }
    }

    pub async fn recent(&self) -> Lags {
        let _ = tokio::time::timeout(PATIENCE, self.measuring()).await;
        let mut state = self.state.lock();
        if let Some(measured) = state.measuring.as_ref().and_then(|(_, measuring)| measuring.peek()).cloned() {
            state.last = measured;
        }
        state.last.clone()
    }

    fn measuring(&self) -> Shared<BoxFuture<'static, Lags>> {
        let mut state = self.state.lock();
        if let Some((began, measuring)) = state.measuring.clone() {
            match measuring.peek().filter(|_| began.elapsed() > LIFE) {
                Some(measured) => state.last = measured.clone(),
                None => return measuring,
            }
        }
        // A cluster that keeps no consumers refuses to list them.
        let client = self.client.clone();
        let measuring = async move { client.consumers(None).await.unwrap_or_default().into() }.boxed().shared();
        tokio::spawn(measuring.clone());
        state.measuring.insert((Instant::now(), measuring)).1.clone()
    }
}
