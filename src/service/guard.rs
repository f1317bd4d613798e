//! Whether a caller may do something, at whichever door, and the log of changes and refusals.
//!
//! A role that suffices for a method settles it. Otherwise each of the request's needs must be met by an ACL.

use std::collections::BTreeSet;
use std::net::IpAddr;

use parking_lot::Mutex;
use tracing::field::debug;

use super::Service;
use crate::model::{Error, Need, Operation, Resource, Result, TableId, error};
use crate::runtime::Privilege;

const LOGGED_BYTES_MAX: usize = 4096;

/// Who makes one request.
pub struct Caller {
    /// `None` for a node, and where there are no logins.
    pub user: Option<String>,
    pub role: Privilege,
    pub host: Option<IpAddr>,
    pub door: &'static str,
    pub method: &'static str,
    /// The role that needs no ACL for the method.
    pub suffices: Privilege,
    /// What ACLs have allowed it so far.
    pub allowed: Mutex<BTreeSet<Need>>,
}

/// What a request to the coordinator asks, and what of its reply a caller may see.
pub struct Rule<Reply> {
    pub needs: Vec<Need>,
    /// For the log, if it changes something.
    pub change: Option<String>,
    pub hide: fn(&mut Reply, &dyn Fn(Need) -> bool),
}

impl Caller {
    fn name(&self) -> &str {
        match &self.user {
            Some(user) => &user[..user.floor_char_boundary(200)],
            None if self.role == Privilege::Node => "(node)",
            None => "(anonymous)",
        }
    }

    pub fn refused(&self, error: Error) -> Error {
        let Self { host, door, method, .. } = self;
        tracing::warn!(user = ?self.name(), host = host.map(display), door, method, reason = ?error.message, "refused");
        error
    }

    pub fn note_change<T>(&self, change: &str, outcome: &Result<T>) {
        let Self { host, door, method, .. } = self;
        let (change, failure) = (&change[..change.floor_char_boundary(LOGGED_BYTES_MAX)], outcome.as_ref().err());
        let (failure, message) =
            (failure.map(|error| debug(&error.message)), failure.map_or("changed", |_| "failed to change"));
        tracing::info!(user = ?self.name(), host = host.map(display), door, method, ?change, failure, "{message}");
    }
}

impl Service {
    fn is_granted(&self, caller: &Caller, need: Option<&Need>) -> bool {
        let rights = self.router.routes.rights().borrow().clone();
        let Some((user, rights)) = caller.user.as_ref().zip(rights) else { return false };
        rights.acls_of(user, caller.host).any(|acl| need.is_none_or(|need| acl.allows(need)))
    }

    /// Before a request is read: refuses one that no ACL could allow.
    pub fn admit(&self, caller: &Caller) -> Result<()> {
        match caller.role.check(caller.suffices) {
            Err(_) if caller.suffices == Privilege::Reader => Ok(()),
            Err(_) if caller.suffices != Privilege::Node && self.is_granted(caller, None) => Ok(()),
            checked => checked.map_err(|error| caller.refused(error)),
        }
    }

    pub fn may_see(&self, caller: &Caller, need: &Need) -> bool {
        caller.role >= Privilege::Reader || self.is_granted(caller, Some(need))
    }

    pub fn permit<N: IntoIterator<Item = Need>>(&self, caller: &Caller, needs: impl FnOnce() -> N) -> Result<()> {
        self.permit_as(caller, caller.suffices, needs)
    }

    fn permit_as<N: IntoIterator<Item = Need>>(
        &self,
        caller: &Caller,
        role: Privilege,
        needs: impl FnOnce() -> N,
    ) -> Result<()> {
        let Err(lack) = caller.role.check(role) else { return Ok(()) };
        for need in needs() {
            if !self.is_granted(caller, Some(&need)) {
                let refusal = caller.refused(error!(PermissionDenied, "{lack}, with no ACL for {need}"));
                return Err(match need {
                    // The caller may have given only an id.
                    Need::On(operation, table @ Resource::Table(_))
                        if !self.may_see(caller, &Need::Sight(table.clone())) =>
                    {
                        error!(PermissionDenied, "{lack}, with no ACL for {operation} on that table")
                    }
                    _ => refusal,
                });
            }
            caller.allowed.lock().insert(need);
        }
        Ok(())
    }

    /// For a call that is still open after the ACLs have changed.
    pub fn permit_again(&self, caller: &Caller) -> Result<()> {
        let allowed = caller.allowed.lock().clone();
        self.permit(caller, || allowed)
    }

    pub fn need_on(&self, operation: Operation, table: TableId) -> Need {
        let routes = self.router.routes.table(table);
        Need::On(operation, routes.map_or(Resource::Cluster, |routes| Resource::Table(routes.table.path.clone())))
    }

    pub fn permit_rows(&self, caller: &Caller, operation: Operation, table: TableId) -> Result<()> {
        let role = if operation == Operation::Write { Privilege::Writer } else { Privilege::Reader };
        self.permit_as(caller, role, || [self.need_on(operation, table)]).map_err(|refusal| {
            match self.router.routes.table(table) {
                Some(_) => refusal,
                None if !self.is_granted(caller, Some(&Need::Somewhere(operation))) => refusal,
                // It may be new, or have been renamed.
                None => error!(UnknownTableOrBucket, "there is no table {table}"),
            }
        })
    }

    /// `ask` has the coordinator answer.
    pub async fn administer<Reply>(
        &self,
        caller: &Caller,
        rule: Rule<Reply>,
        ask: impl Future<Output = Result<Reply>>,
    ) -> Result<Reply> {
        self.permit(caller, || rule.needs)?;
        let mut outcome = ask.await;
        rule.change.inspect(|change| caller.note_change(change, &outcome));
        outcome.iter_mut().for_each(|reply| (rule.hide)(reply, &|need| self.may_see(caller, &need)));
        outcome
    }
}
