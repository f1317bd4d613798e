//! What the active coordinator knows that is not replicated, for the parts of it that only look.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;

use crate::cluster::clocks::Clocks;
use crate::cluster::{ClusterState, Reports};
use crate::model::{Error, Result};
use crate::quorum::{Quorum, backup};
use crate::remote::Remote;
use crate::runtime::{Background, clock, now_ms};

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
    /// For work on remote storage, which now and then blocks.
    pub threads: Arc<Background>,
    reports: Arc<Mutex<Arc<Reports>>>,
    /// Whether most clocks agreed when the reports were last noted.
    is_time_agreed: Arc<AtomicBool>,
    backups: Arc<Mutex<Backups>>,
}

impl Overview {
    pub fn new(quorum: Arc<Quorum>, remote: Remote) -> Result<Self> {
        let threads = Arc::new(Background::new("storage", 2)?);
        Ok(Self {
            quorum,
            remote,
            threads,
            reports: Arc::default(),
            is_time_agreed: Arc::default(),
            backups: Arc::default(),
        })
    }

    pub fn reports(&self) -> Arc<Reports> {
        self.reports.lock().clone()
    }

    /// This process goes by the time on which they agree.
    pub fn note_reports(&self, reports: Reports) {
        *self.reports.lock() = Arc::new(reports);
        let agreed_ms = self.clocks().agreed_ms().inspect(|agreed_ms| clock::follow(*agreed_ms));
        self.is_time_agreed.store(agreed_ms.is_some(), SeqCst);
    }

    pub fn clocks(&self) -> Clocks {
        Clocks::poll(&self.quorum.state(), &self.reports(), &self.quorum.clock_readings(), Instant::now())
    }

    pub fn agreed_ms(&self) -> Option<i64> {
        clock::confirmed_ms().filter(|_| self.is_time_agreed.load(SeqCst))
    }

    pub fn backups(&self) -> Backups {
        self.backups.lock().clone()
    }

    /// Gives the backup's path.
    pub async fn back_up(&self, state: &ClusterState) -> Result<String> {
        let saved = backup::save(&self.remote, state).await;
        match &saved {
            Ok(_) => *self.backups.lock() = Backups { last_ms: Some(now_ms()), failure: None },
            Err(error) => self.backups.lock().failure = Some(error.clone()),
        }
        saved
    }
}
