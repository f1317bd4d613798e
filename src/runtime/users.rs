//! Logins, against the users that the cluster keeps and those in a file: one `name:role:hash` to a line, with a salted
//! Argon2 hash.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use argon2::password_hash::SaltString;
use argon2::{Argon2, PasswordHash, PasswordHasher, PasswordVerifier};
use futures::future::OptionFuture;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, watch};

use super::watched::Watched;
use super::{Workers, files};
use crate::model::text::quote;
use crate::model::{Account, IoContext, Result, Rights, bail, error};

const PASSWORD_BYTES_MAX: usize = 1024;
/// It slows guessing, and keeps a client that retries a wrong password from filling the line.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
const NOBODYS_HASH: &str =
    "$argon2id$v=19$m=19456,t=2,p=1$AAAAAAAAAAAAAAAAAAAAAA$AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
const LOGINS_WAITING_MAX: usize = 256;

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Privilege {
    /// May do only what ACLs allow.
    Member,
    Reader,
    Writer,
    Admin,
    /// Another node of the cluster. No user can have it.
    Node,
}

impl Privilege {
    pub fn check(self, needed: Self) -> Result<()> {
        match needed {
            _ if self >= needed => Ok(()),
            Self::Node => bail!(PermissionDenied, "only the cluster's nodes may do this"),
            _ => bail!(PermissionDenied, "this needs the role {needed}, and the user is a {self}"),
        }
    }
}

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["member", "reader", "writer", "admin", "node"][*self as usize])
    }
}

impl std::str::FromStr for Privilege {
    type Err = crate::model::Error;

    fn from_str(role: &str) -> Result<Self> {
        let known = [Self::Member, Self::Reader, Self::Writer, Self::Admin]
            .into_iter()
            .find(|known| role.eq_ignore_ascii_case(&known.to_string()));
        known.ok_or_else(|| error!(InvalidConfig, "the role must be member, reader, writer or admin"))
    }
}

#[derive(Clone, PartialEq)]
pub struct User {
    pub privilege: Privilege,
    hash: String,
}

/// The text of a users file. Edits keep its comments.
#[derive(Default)]
pub struct UsersFile(String);

impl UsersFile {
    fn of(contents: &[u8]) -> Result<Self> {
        let text = str::from_utf8(contents).map_err(|_| error!(InvalidConfig, "it is not UTF-8 text"))?;
        Ok(Self(text.trim_start_matches('\u{feff}').into()))
    }

    /// A missing file is empty.
    pub fn read(path: &Path) -> Result<Self> {
        let file = Self::of(&files::read_if_present(path)?.unwrap_or_default());
        file.and_then(|file| file.users().map(|_| file)).map_err(|e| e.context(path.display()))
    }

    /// No message quotes a line, which might hold a password typed in place of its hash.
    pub fn users(&self) -> Result<BTreeMap<String, User>> {
        let mut users = BTreeMap::new();
        for (number, line) in
            (1..).zip(self.0.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        {
            let mut add = || match Vec::from_iter(line.splitn(3, ':').map(str::trim))[..] {
                [name, role, hash] if is_hash(hash) => {
                    match users.insert(name.to_owned(), User { privilege: role.parse()?, hash: hash.into() }) {
                        Some(_) => bail!(InvalidConfig, "user {} is listed twice", quote(name)),
                        None => Ok(()),
                    }
                }
                _ => bail!(InvalidConfig, "expected NAME:ROLE:HASH, as `tabletd user add` writes it"),
            };
            add().map_err(|e: crate::model::Error| e.context(format_args!("line {number}")))?;
        }
        Ok(users)
    }

    /// Says whether the user was there.
    pub fn remove(&mut self, name: &str) -> bool {
        let (removed, kept): (Vec<_>, Vec<_>) =
            self.0.lines().partition(|line| line.split_once(':').is_some_and(|(own, _)| own.trim() == name));
        let found = !removed.is_empty();
        self.0 = kept.iter().map(|line| format!("{line}\n")).collect();
        found
    }

    /// Replaces a user of that name.
    pub fn add(&mut self, name: &str, privilege: Privilege, password: &str) -> Result<()> {
        Account::check_name(name)?;
        let hash = hash(password)?;
        self.remove(name);
        self.0 += &format!("{name}:{privilege}:{hash}\n");
        Ok(())
    }

    /// A new file can be read only by its owner; an old one keeps its permissions.
    pub fn save(&self, path: &Path) -> Result<()> {
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(directory).at(path)?;
        std::fs::metadata(path)
            .iter()
            .try_for_each(|old| file.as_file().set_permissions(old.permissions()))
            .at(path)?;
        file.write_all(self.0.as_bytes()).and_then(|()| file.as_file().sync_all()).at(path)?;
        file.persist(path).map_err(|failure| failure.error).at(path)?;
        files::sync_parent(path)
    }
}

pub fn is_hash(text: &str) -> bool {
    PasswordHash::new(text).is_ok_and(|hash| hash.algorithm.starts_with("argon2") && hash.hash.is_some())
}

pub fn hash(password: &str) -> Result<String> {
    if password.is_empty() || password.len() > PASSWORD_BYTES_MAX || password.contains('\0') {
        bail!(InvalidRequest, "a password takes 1 to {PASSWORD_BYTES_MAX} bytes, none of them zero");
    }
    let salt = SaltString::encode_b64(&rand::random::<[u8; 16]>()).expect("16 bytes are a valid salt");
    Ok(Argon2::default().hash_password(password.as_bytes(), &salt).expect("the defaults are valid").to_string())
}

/// What the cluster keeps. `None` until a coordinator has been heard.
pub type Stored = watch::Receiver<Option<Arc<Rights>>>;

/// Proof that a user gave the right password, with the user's line as it then was.
#[derive(Clone)]
pub struct Login {
    pub name: String,
    pub privilege: Privilege,
    hash: String,
}

pub struct Users {
    file: Option<Watched<BTreeMap<String, User>>>,
    /// A quick digest of the right password for each hash, so that the slow one is worked out once.
    verified: Arc<Mutex<HashMap<String, [u8; 32]>>>,
    pepper: [u8; 32],
    hashers: Workers,
    waiting: Semaphore,
}

impl Users {
    pub fn watch(path: Option<&Path>) -> Result<Self> {
        let watch = |path: &Path| {
            let name = path.display().to_string();
            Watched::start([path.into()], move |contents| {
                match UsersFile::of(&contents[0]).and_then(|file| file.users()) {
                    Ok(users) if users.is_empty() => {
                        bail!(InvalidConfig, "{name} lists no user; see `tabletd user add`")
                    }
                    users => users.map_err(|e| e.context(&name)),
                }
            })
        };
        let (file, waiting) = (path.map(watch).transpose()?, Semaphore::new(LOGINS_WAITING_MAX));
        Ok(Self { file, verified: Arc::default(), pepper: rand::random(), hashers: Workers::new(1), waiting })
    }

    /// The file goes first.
    fn find(&self, name: &str, stored: &Stored) -> Option<User> {
        let in_file = self.file.as_ref().and_then(|file| file.current().get(name).cloned());
        in_file.or_else(|| {
            let Account { role, hash } = stored.borrow().as_ref()?.users.get(name)?.clone();
            Some(User { privilege: role.parse().ok()?, hash })
        })
    }

    /// Resolves once the user has been removed, or has another role or hash.
    pub async fn until_changed(&self, login: &Login, mut stored: Stored) {
        let before = Some(User { privilege: login.privilege, hash: login.hash.clone() });
        let current = stored.clone();
        let is_changed = || self.find(&login.name, &current) != before;
        let in_file = OptionFuture::from(self.file.as_ref().map(|file| file.until(is_changed)));
        let in_cluster = async {
            while !is_changed() {
                if stored.changed().await.is_err() {
                    std::future::pending::<()>().await;
                }
            }
        };
        tokio::select! {
            Some(()) = in_file => {}
            () = in_cluster => {}
        }
    }

    pub async fn log_in(&self, name: &str, password: &str, stored: Stored) -> Result<Login> {
        let has_heard = stored.borrow().is_some();
        let user = self.find(name, &stored);
        // An unknown name is tried against a hash too, so that it takes as long to refuse.
        let hash = user.as_ref().map_or(NOBODYS_HASH, |user| &user.hash).to_owned();
        let digest: [u8; 32] = Sha256::new().chain_update(self.pepper).chain_update(password).finalize().into();
        let is_verified = {
            let (verified, hash) = (self.verified.clone(), hash.clone());
            move || verified.lock().get(&hash).is_some_and(|right| right.ct_eq(&digest).into())
        };
        let mut right = is_verified();
        if !right && password.len() <= PASSWORD_BYTES_MAX {
            let _place = self
                .waiting
                .try_acquire()
                .map_err(|_| error!(Overloaded, "too many logins are waiting; try again shortly"))?;
            let (password, verified, hash) = (password.to_owned(), self.verified.clone(), hash.clone());
            let verify = move || {
                let matches = |parsed| Argon2::default().verify_password(password.as_bytes(), &parsed);
                let right = is_verified() || PasswordHash::new(&hash).and_then(matches).is_ok();
                verified.lock().extend(right.then_some((hash, digest)));
                right
            };
            right = self.hashers.run(verify).await;
        }
        match user {
            Some(user) if right => Ok(Login { name: name.into(), privilege: user.privilege, hash }),
            _ => {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                if !has_heard {
                    bail!(
                        Unavailable,
                        "the login has failed, but this node has yet to hear which users the cluster keeps"
                    );
                }
                bail!(Unauthenticated, "the user name or the password is wrong")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_editors_save_it_and_never_quoted() {
        let hash = hash("secret").unwrap();
        let mut file =
            UsersFile::of(format!("\u{feff}# staff\r\n\r\n ada : Admin : {hash} \r\nbob:reader:{hash}").as_bytes())
                .unwrap();
        assert!(file.remove("bob") && !file.remove("bob") && file.0.starts_with("# staff\n"));
        assert_eq!(file.users().unwrap()["ada"].privilege, Privilege::Admin);
        for bad in [
            "ada:admin:hunter2".into(),
            "ada:hunter2".into(),
            format!("ada:node:{hash}"),
            format!("ada:hunter2:{hash}"),
        ] {
            let message = UsersFile(bad).users().err().unwrap().message;
            assert!(message.starts_with("line 1") && !message.contains("hunter2"), "{message}");
        }
    }
}
