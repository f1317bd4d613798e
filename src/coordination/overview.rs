//! What the active coordinator knows that is not replicated, for the parts of it that only look.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::cluster::clocks::Clocks;
use crate::cluster::{ClusterState, Reports};
use crate::model::{Error, ErrorCode, Result};
use crate::quorum::{Quorum, backup};
use crate::remote::Remote;
use crate::runtime::{clock, now_ms};

#[derive(Clone, Default)]
pub struct Backups {
    pub last_ms: Option<i64>,
    /// Of the last attempt.
    pub failure: Option<Error>,
}

#[derive(Clone)]
pub struct Overview {
    pub quorum: Arc<Quorum>,
    pub remote: Remote,
    reports: Arc<Mutex<Arc<Reports>>>,
    backups: Arc<Mutex<Backups>>,
}

impl Overview {
    pub fn new(quorum: Arc<Quorum>, remote: Remote) -> Self {
        Self { quorum, remote, reports: Arc::default(), backups: Arc::default() }
    }

    pub fn reports(&self) -> Arc<Reports> {
        self.reports.lock().clone()
    }

    pub fn note_reports(&self, reports: Reports) {
        *self.reports.lock() = Arc::new(reports);
    }

    pub fn clocks(&self) -> Clocks {
        Clocks::poll(&self.quorum.state(), &self.reports(), &self.quorum.clock_readings(), Instant::now())
    }

    /// This process goes by the result from now on.
    pub fn agree_on_time(&self) -> Option<i64> {
        self.clocks().agreed_ms().inspect(|agreed_ms| clock::follow(*agreed_ms))
    }

    pub fn backups(&self) -> Backups {
        self.backups.lock().clone()
    }

    /// Gives the backup's path.
    pub async fn back_up(&self, state: &ClusterState) -> Result<String> {
        let saved = backup::save(&self.remote, state).await;
        match &saved {
            Ok(_) => *self.backups.lock() = Backups { last_ms: Some(now_ms()), failure: None },
            Err(error) if error.code == ErrorCode::Overloaded => {}
            Err(error) => self.backups.lock().failure = Some(error.clone()),
        }
        saved
    }
}
