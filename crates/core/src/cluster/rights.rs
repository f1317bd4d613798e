//! Users and ACLs.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ClusterState;
use crate::model::text::quote;
use crate::model::{Account, Acl, Resource, Result, bail};

/// Of each. Every server is sent them all after a change.
const COUNT_MAX: usize = 10_000;
/// One database's owner must leave room for the others.
const OF_DATABASE_MAX: usize = 1000;

impl ClusterState {
    pub(super) fn change_acls(&mut self, add: Vec<Acl>, remove: &[Acl]) -> Result<()> {
        let mut acls = self.rights.acls.clone();
        remove.iter().for_each(|acl| _ = acls.remove(acl));
        acls.extend(add);
        if acls.len() > COUNT_MAX {
            bail!(TooLarge, "the cluster keeps at most {COUNT_MAX} ACLs");
        }
        let mut counts = BTreeMap::<_, usize>::new();
        acls.iter().for_each(|acl| *counts.entry(acl.resource.clone().database()).or_default() += 1);
        if let Some((database, _)) =
            counts.iter().find(|(within, count)| **within != Resource::Cluster && **count > OF_DATABASE_MAX)
        {
            bail!(TooLarge, "{database} and its tables may have at most {OF_DATABASE_MAX} ACLs");
        }
        Arc::make_mut(&mut self.rights).acls = acls;
        Ok(())
    }

    pub(super) fn set_user(&mut self, name: String, account: Account) -> Result<()> {
        if self.rights.users.len() >= COUNT_MAX && !self.rights.users.contains_key(&name) {
            bail!(TooLarge, "the cluster keeps at most {COUNT_MAX} users");
        }
        Arc::make_mut(&mut self.rights).users.insert(name, account);
        Ok(())
    }

    /// Their ACLs go too, or the next user of that name would have them.
    pub(super) fn remove_user(&mut self, name: &str) -> Result<()> {
        if !self.rights.users.contains_key(name) {
            bail!(InvalidRequest, "the cluster keeps no user {}; one in a users file is removed there", quote(name));
        }
        let rights = Arc::make_mut(&mut self.rights);
        rights.users.remove(name);
        rights.acls.retain(|acl| acl.user.as_deref() != Some(name));
        Ok(())
    }
}
