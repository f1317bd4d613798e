//! The Raft state machine. It lives in memory: a restart loads the last snapshot and replays the log.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine, Snapshot};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, StoredMembership};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Types, decode, encode};
use crate::cluster::{ClusterState, Outcome};
use crate::model::{Result, error};
use crate::runtime::files;

pub type Image = SnapshotOf<Types, Arc<ClusterState>>;

pub struct Machine {
    applied: Image,
    published: watch::Sender<Arc<ClusterState>>,
    store: SnapshotStore,
}

#[derive(Clone)]
struct SnapshotStore {
    path: PathBuf,
    current: Arc<Mutex<Option<Image>>>,
}

impl SnapshotStore {
    /// A snapshot that was built meanwhile must not replace a newer one that was installed.
    async fn save(&self, image: Image) -> io::Result<()> {
        let Self { path, current } = self.clone();
        let save = move || {
            let mut current = current.lock();
            if current.as_ref().is_none_or(|current| current.meta.last_log_id <= image.meta.last_log_id) {
                files::replace(&path, &encode(&(&image.meta, &image.snapshot))).map_err(io::Error::other)?;
                *current = Some(image);
            }
            Ok(())
        };
        tokio::task::spawn_blocking(save).await?
    }
}

impl Machine {
    pub fn open(path: &Path) -> Result<Self> {
        let stored = files::read_if_present(path)?.map(|json| decode(&json)).transpose();
        let stored = stored.map_err(|cause| error!(Damaged, "{}: {cause}", path.display()))?;
        let current: Option<Image> = stored.map(|(meta, snapshot)| Snapshot { meta, snapshot });
        let applied = current.clone().unwrap_or(Snapshot { meta: Default::default(), snapshot: Arc::default() });
        let store = SnapshotStore { path: path.into(), current: Arc::new(Mutex::new(current)) };
        Ok(Self { published: watch::Sender::new(applied.snapshot.clone()), applied, store })
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterState>> {
        self.published.subscribe()
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<ClusterState>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.applied.meta.last_log_id, self.applied.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut replies = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            self.applied.meta.last_log_id = Some(entry.log_id);
            let outcome = match entry.payload {
                EntryPayload::Normal(command) => Arc::make_mut(&mut self.applied.snapshot).apply(command),
                EntryPayload::Membership(membership) => {
                    self.applied.meta.last_membership = StoredMembership::new(Some(entry.log_id), membership);
                    Ok(Outcome::Done)
                }
                EntryPayload::Blank => Ok(Outcome::Done),
            };
            replies.extend(responder.map(|responder| (responder, outcome)));
        }
        // Whoever gets a reply must find its effect in the published state.
        self.published.send_replace(self.applied.snapshot.clone());
        replies.into_iter().for_each(|(responder, outcome)| responder.send(outcome));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder { image: self.applied.clone(), store: self.store.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, snapshot: Arc<ClusterState>) -> io::Result<()> {
        self.applied = Snapshot { meta: meta.clone(), snapshot };
        self.store.save(self.applied.clone()).await?;
        self.published.send_replace(self.applied.snapshot.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Image>> {
        Ok(self.store.current.lock().clone())
    }
}

pub struct Builder {
    image: Image,
    store: SnapshotStore,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Arc<ClusterState>;

    async fn build_snapshot(&mut self) -> io::Result<Image> {
        self.store.save(self.image.clone()).await?;
        Ok(self.image.clone())
    }
}
