//! A node's data directory: who it belongs to, and the lock that keeps it to one process.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files;
use crate::model::{FormatLevel, IoContext, NodeId, Result, bail, error};

const IDENTITY_FILE: &str = "identity.json";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Server,
    Coordinator,
}

#[derive(Clone, Serialize, Deserialize)]
struct Identity {
    /// Follows the cluster's level, so that a release which could misread the directory refuses it.
    format_version: FormatLevel,
    role: Role,
    node_id: NodeId,
    directory_id: Uuid,
    /// Empty until the node has joined a cluster.
    cluster_id: String,
}

pub struct DataDir {
    pub path: PathBuf,
    pub node_id: NodeId,
    pub directory_id: Uuid,
    /// Buckets read it, so it is never held while the file is written.
    identity: Mutex<Identity>,
    saving: Mutex<()>,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path, role: Role, node_id: NodeId) -> Result<Self> {
        files::create_dir(path)?;
        let lock = File::open(path).at(path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(InvalidConfig, "{} is in use by another process", path.display()),
            Err(TryLockError::Error(error)) => return Err(error).at(path),
        }
        let identity = match files::read_if_present(&path.join(IDENTITY_FILE))? {
            Some(json) => parse(&json).map_err(|e| e.context(path.join(IDENTITY_FILE).display()))?,
            None => create(path, role, node_id)?,
        };
        if (identity.role, identity.node_id) != (role, node_id) {
            let (dir, owner, id) = (path.display(), identity.role, identity.node_id);
            bail!(InvalidConfig, "{dir} belongs to {owner:?} {id}, not to {role:?} {node_id}");
        }
        let directory_id = identity.directory_id;
        Ok(Self {
            path: path.into(),
            node_id,
            directory_id,
            identity: Mutex::new(identity),
            saving: Mutex::new(()),
            _lock: lock,
        })
    }

    pub fn cluster_id(&self) -> String {
        self.identity.lock().cluster_id.clone()
    }

    /// Passes if either side does not know its cluster yet.
    pub fn check_cluster(&self, cluster_id: &str) -> Result<()> {
        let own = self.cluster_id();
        if !own.is_empty() && !cluster_id.is_empty() && own != cluster_id {
            bail!(InconsistentClusterId, "node {} belongs to cluster {own}, not to {cluster_id:?}", self.node_id);
        }
        Ok(())
    }

    /// The newest format that this node may store and send.
    pub fn format_level(&self) -> FormatLevel {
        self.identity.lock().format_version
    }

    pub fn raise_format_level(&self, level: FormatLevel) -> Result<()> {
        let _turn = self.saving.lock();
        let identity = self.identity.lock().clone();
        if level > FormatLevel::NEWEST {
            bail!(UnsupportedVersion, "the cluster uses format {level}; upgrade node {}", self.node_id);
        }
        if level > identity.format_version {
            let raised = Identity { format_version: level, ..identity };
            save(&self.path, &raised)?;
            *self.identity.lock() = raised;
        }
        Ok(())
    }

    /// Binds the directory to a cluster, for good.
    pub fn join_cluster(&self, cluster_id: &str) -> Result<()> {
        self.check_cluster(cluster_id)?;
        let _turn = self.saving.lock();
        let identity = self.identity.lock().clone();
        if identity.cluster_id.is_empty() {
            let joined = Identity { cluster_id: cluster_id.into(), ..identity };
            save(&self.path, &joined)?;
            *self.identity.lock() = joined;
        }
        Ok(())
    }
}

fn parse(json: &[u8]) -> Result<Identity> {
    #[derive(Deserialize)]
    struct Version {
        format_version: FormatLevel,
    }
    let unreadable = |cause| error!(Damaged, "the file cannot be read: {cause}");
    let Version { format_version } = serde_json::from_slice(json).map_err(unreadable)?;
    let newest = FormatLevel::NEWEST;
    if format_version > newest {
        bail!(UnsupportedVersion, "format {format_version} is newer than this release's {newest}; upgrade tabletd");
    }
    serde_json::from_slice(json).map_err(unreadable)
}

fn create(path: &Path, role: Role, node_id: NodeId) -> Result<Identity> {
    let harmless = |name: &String| name.starts_with('.') || name == "lost+found" || name == "identity.tmp";
    if let Some(name) = files::list(path)?.iter().find(|name| !harmless(name)) {
        bail!(InvalidConfig, "{} holds {name:?} but no {IDENTITY_FILE}; use an empty directory", path.display());
    }
    let identity = Identity {
        format_version: FormatLevel::FIRST,
        role,
        node_id,
        directory_id: Uuid::new_v4(),
        cluster_id: String::new(),
    };
    save(path, &identity)?;
    Ok(identity)
}

fn save(path: &Path, identity: &Identity) -> Result<()> {
    files::replace(&path.join(IDENTITY_FILE), &serde_json::to_vec_pretty(identity).expect("plain data"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_serves_one_node_of_one_cluster_in_one_process() {
        let dir = tempfile::tempdir().unwrap();
        let refusal = |role, id| DataDir::open(dir.path(), role, id).err().unwrap().message;
        let first = DataDir::open(dir.path(), Role::Server, 1).unwrap();
        first.join_cluster("a").unwrap();
        assert!(refusal(Role::Server, 1).contains("in use"));
        let directory_id = first.directory_id;
        drop(first);
        assert!(refusal(Role::Server, 2).contains("belongs to Server 1"));
        assert!(refusal(Role::Coordinator, 1).contains("belongs to Server 1"));
        let again = DataDir::open(dir.path(), Role::Server, 1).unwrap();
        assert_eq!(again.directory_id, directory_id);
        assert!(again.join_cluster("b").is_err());
    }

    #[test]
    fn a_directory_starts_in_the_first_format_and_only_rises() {
        let dir = tempfile::tempdir().unwrap();
        let open = || DataDir::open(dir.path(), Role::Server, 1).unwrap();
        assert_eq!(open().format_level(), FormatLevel::FIRST);
        open().raise_format_level(FormatLevel::SECOND).unwrap();
        open().raise_format_level(FormatLevel::FIRST).unwrap();
        assert_eq!(open().format_level(), FormatLevel::SECOND);
    }

    #[test]
    fn a_newer_format_is_refused_and_left_untouched() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(IDENTITY_FILE), r#"{"format_version":9}"#).unwrap();
        let error = DataDir::open(dir.path(), Role::Server, 1).err().unwrap();
        assert!(error.message.contains("format 9 is newer"), "{error}");
        assert_eq!(files::list(dir.path()).unwrap(), [IDENTITY_FILE]);
    }
}
