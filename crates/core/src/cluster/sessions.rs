//! Servers coming and going.

use super::state::ServerEntry;
use super::{Bucket, ClusterState, Registration};
use crate::model::{BucketId, FormatLevel, NodeId, Result, SessionId, bail};

impl ClusterState {
    /// Says whether the server comes with another disk than last time.
    pub fn check_registration(&self, registration: &Registration) -> Result<bool> {
        let id = registration.server;
        if registration.format_version < self.format_level {
            bail!(UnsupportedVersion, "the cluster uses format {}; upgrade server {id}", self.format_level);
        }
        // A request that was held up would end a session whose lease the server still relies on.
        if let Some(live) = self.servers.get(&id).filter(|known| known.session.is_some())
            && live.registration.directory_id == registration.directory_id
            && (1..=live.registration.attempt).contains(&registration.attempt)
        {
            bail!(DuplicateServer, "server {id} has a session from a later attempt to register");
        }
        // The lock on a directory proves that its last process is gone. Another directory proves nothing.
        match self.servers.get(&id).filter(|known| known.registration.directory_id != registration.directory_id) {
            Some(known) if known.session.is_some() => {
                bail!(
                    DuplicateServer,
                    "server {id} is live at {} with another data directory",
                    known.registration.address
                )
            }
            known => Ok(known.is_some()),
        }
    }

    pub(super) fn register(&mut self, registration: Registration) -> Result<SessionId> {
        let (id, new_disk) = (registration.server, self.check_registration(&registration)?);
        if let Some(session) = self.session(id) {
            self.end_sessions(&[(id, session)]);
        }
        let (session, may_have_lost_writes) = (SessionId(self.next_id()), registration.may_have_lost_writes);
        let lacks_share = self.format_level >= FormatLevel::SECOND && !self.buckets.is_empty();
        let server = self.servers.entry(id).or_insert_with(|| ServerEntry { lacks_share, ..Default::default() });
        (server.registration, server.session) = (registration, Some(session));
        self.change_each(hosted_by(id), |bucket| bucket.on_return(id, new_disk, may_have_lost_writes));
        self.take_back(id, new_disk);
        Ok(session)
    }

    pub(super) fn end_sessions(&mut self, sessions: &[(NodeId, SessionId)]) {
        for (id, session) in sessions {
            if let Some(server) = self.servers.get_mut(id).filter(|server| server.session == Some(*session)) {
                (server.session, server.shutting_down) = (None, false);
            }
        }
        self.change_each(|_, bucket| sessions.iter().any(|(id, _)| bucket.state.replicas.contains(id)), |_| {});
    }

    pub(super) fn begin_shutdown(&mut self, id: NodeId, session: SessionId) -> Result<()> {
        self.check_session(id, session)?;
        self.servers.entry(id).or_default().shutting_down = true;
        self.change_each(hosted_by(id), |_| {});
        Ok(())
    }

    pub fn check_session(&self, id: NodeId, session: SessionId) -> Result<()> {
        if self.session(id) != Some(session) {
            bail!(UnknownSession, "session {session} of server {id} has ended");
        }
        Ok(())
    }

    pub(super) fn check_drain(&self, id: NodeId) -> Result<()> {
        let others = self.placeable_servers().filter(|server| *server != id).count();
        for (bucket_id, _) in self.buckets.iter().filter(|(b, bucket)| hosted_by(id)(**b, bucket)) {
            let (table, needed) = (&self.entry(bucket_id.table).table.path, self.replication_factor(*bucket_id));
            if others < needed {
                bail!(
                    InvalidReplicationFactor,
                    "table {table} needs {needed} servers, and draining server {id} would leave {others}; \
                     add a server or lower the table's replica count first"
                );
            }
        }
        Ok(())
    }

    pub(super) fn drain(&mut self, id: NodeId, cancel: bool) -> Result<()> {
        if !self.servers.contains_key(&id) {
            bail!(InvalidRequest, "there is no server {id}");
        }
        if !cancel {
            self.check_drain(id)?;
        }
        self.servers.entry(id).or_default().draining = !cancel;
        let undone =
            |_, bucket: &Bucket| if cancel { bucket.is_moving_off(id) } else { bucket.state.joining.contains(&id) };
        self.change_each(undone, Bucket::cancel_move);
        Ok(())
    }

    pub(super) fn drain_leaders(&mut self, id: NodeId, cancel: bool) -> Result<()> {
        let Some(server) = self.servers.get_mut(&id) else { bail!(InvalidRequest, "there is no server {id}") };
        server.sheds_leaders = !cancel;
        self.change_each(hosted_by(id), |_| {});
        Ok(())
    }

    pub(super) fn remove_server(&mut self, id: NodeId) -> Result<()> {
        if !self.servers.contains_key(&id) {
            bail!(InvalidRequest, "there is no server {id}");
        }
        if self.buckets.iter().any(|(bucket_id, bucket)| hosted_by(id)(*bucket_id, bucket)) {
            bail!(InvalidRequest, "server {id} still has replicas; run `tabletd drain {id}` first");
        }
        if self.session(id).is_some() {
            bail!(InvalidRequest, "server {id} is running; stop it first");
        }
        self.servers.remove(&id);
        self.unheard.remove(&id);
        Ok(())
    }

    /// The newest data format that every known server and each of these coordinators supports, and a
    /// node that supports no newer one.
    pub fn supported_format(&self, coordinators: impl Iterator<Item = NodeId>) -> (FormatLevel, String) {
        let declared = |id| self.coordinator_formats.get(&id).copied().unwrap_or(self.format_level);
        let coordinators = coordinators.map(|id| (declared(id), format!("coordinator {id}")));
        let servers =
            self.servers.iter().map(|(id, server)| (server.registration.format_version, format!("server {id}")));
        coordinators.chain(servers).min().unwrap_or((self.format_level, "the cluster".into()))
    }
}

fn hosted_by(server: NodeId) -> impl Fn(BucketId, &Bucket) -> bool {
    move |_, bucket| bucket.state.replicas.contains(&server)
}
