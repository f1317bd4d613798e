//! Who may do what beyond their role: Fluss's ACLs, which only ever allow. Also the users that the cluster keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::text::quote;
use super::{Error, Result, TablePath, bail, error};

/// Every user, host or database.
const ANY: &str = "*";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    All,
    Read,
    Write,
    Create,
    Drop,
    Alter,
    /// Every other one includes it.
    Describe,
}

impl Operation {
    /// In the order of Fluss's codes.
    pub const EACH: [Self; 7] =
        [Self::All, Self::Read, Self::Write, Self::Create, Self::Drop, Self::Alter, Self::Describe];

    fn includes(self, other: Self) -> bool {
        self == other || self == Self::All || other == Self::Describe
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for Operation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::EACH.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| {
            error!(InvalidRequest, "the operation must be ALL, READ, WRITE, CREATE, DROP, ALTER or DESCRIBE")
        })
    }
}

/// It is written `cluster`, `cluster.DATABASE` or `cluster.DATABASE.TABLE`, and need not exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Cluster,
    Database(String),
    Table(TablePath),
}

impl Resource {
    /// The name may be invalid.
    pub fn table(name: &str) -> Self {
        let (database, table) = name.split_once('.').unwrap_or((TablePath::DEFAULT_DATABASE, name));
        Self::Table(TablePath { database: database.into(), table: table.into() })
    }

    /// That of a table, and otherwise itself.
    pub fn database(self) -> Self {
        if let Self::Table(path) = self { Self::Database(path.database) } else { self }
    }

    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Cluster, _) => true,
            (Self::Database(own), Self::Database(database) | Self::Table(TablePath { database, .. })) => {
                own == database || own == ANY
            }
            _ => self == other,
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => f.write_str("cluster"),
            Self::Database(name) => write!(f, "cluster.{name}"),
            Self::Table(path) => write!(f, "cluster.{path}"),
        }
    }
}

impl FromStr for Resource {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('.') {
            None if text == "cluster" => Ok(Self::Cluster),
            Some(("cluster", path)) if path.contains('.') => path.parse().map(Self::Table),
            Some(("cluster", ANY)) => Ok(Self::Database(ANY.into())),
            Some(("cluster", name)) => TablePath::check_name("database", name).map(|()| Self::Database(name.into())),
            _ => bail!(InvalidRequest, "{} is not cluster, cluster.DATABASE or cluster.DATABASE.TABLE", quote(text)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    /// `None` is every user.
    pub user: Option<String>,
    pub resource: Resource,
    pub operation: Operation,
    /// Where the user calls from. `None` is anywhere.
    pub host: Option<IpAddr>,
}

impl Acl {
    pub fn parse(user: &str, resource: &str, operation: &str, host: &str) -> Result<Self> {
        let user = Some(user).filter(|user| *user != ANY);
        user.into_iter().try_for_each(Account::check_name)?;
        let address = |host: &str| {
            host.parse().map_err(|_| error!(InvalidRequest, "the host {} is not * or an IP address", quote(host)))
        };
        let host = Some(host).filter(|host| ![ANY, ""].contains(host)).map(address).transpose()?;
        let (user, host) = (user.map(Into::into), host.as_ref().map(IpAddr::to_canonical));
        Ok(Self { user, resource: resource.parse()?, operation: operation.parse()?, host })
    }

    /// What [`Self::parse`] takes.
    pub fn spell(&self) -> [String; 4] {
        let (user, host) = (self.user.as_deref().unwrap_or(ANY), self.host.map_or(ANY.into(), |host| host.to_string()));
        [user.into(), self.resource.to_string(), self.operation.to_string(), host]
    }

    pub fn allows(&self, need: &Need) -> bool {
        match need {
            Need::On(operation, resource) => self.operation.includes(*operation) && self.resource.contains(resource),
            Need::Somewhere(operation) => self.operation.includes(*operation),
            Need::Sight(resource) => self.resource.contains(resource) || resource.contains(&self.resource),
        }
    }
}

/// What a request asks of an ACL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    On(Operation, Resource),
    /// For what belongs to no table, such as a writer's id.
    Somewhere(Operation),
    /// Any right to it or to something inside it.
    Sight(Resource),
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::On(operation, resource) => write!(f, "{operation} on {}", quote(&resource.to_string())),
            Self::Somewhere(operation) => write!(f, "{operation} on anything"),
            Self::Sight(resource) => write!(f, "anything in {}", quote(&resource.to_string())),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub role: String,
    /// Of the password, salted.
    pub hash: String,
}

impl Account {
    pub fn check_name(name: &str) -> Result<()> {
        if name.is_empty() || name.len() > 200 || !name.chars().all(|c| c.is_alphanumeric() || "_-.@".contains(c)) {
            bail!(InvalidRequest, "{} is not a valid user name: use letters, digits, _, -, . or @", quote(name));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rights {
    pub users: BTreeMap<String, Account>,
    pub acls: BTreeSet<Acl>,
}

impl Rights {
    pub fn is_empty(&self) -> bool {
        self.users.is_empty() && self.acls.is_empty()
    }

    pub fn acls_of(&self, user: &str, host: Option<IpAddr>) -> impl Iterator<Item = &Acl> {
        let own = |user: Option<String>| {
            let first = Acl { user: user.clone(), resource: Resource::Cluster, operation: Operation::All, host: None };
            self.acls.range(first..).take_while(move |acl| acl.user == user)
        };
        own(None).chain(own(Some(user.into()))).filter(move |acl| acl.host.is_none() || acl.host == host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acl_reaches_down_and_no_further() {
        let acls = [
            ("ada", "cluster.shop", "read", "*"),
            ("ada", "cluster.hr.pay", "ALL", "10.0.0.1"),
            ("*", "cluster.*", "create", ""),
        ];
        let acls = acls.map(|(user, resource, operation, host)| Acl::parse(user, resource, operation, host).unwrap());
        let rights = Rights { acls: acls.into(), ..Rights::default() };
        for (user, host, operation, resource, is_allowed) in [
            ("ada", "10.0.0.2", Operation::Read, "cluster.shop.orders", true),
            ("ada", "10.0.0.2", Operation::Write, "cluster.shop.orders", false),
            ("ada", "10.0.0.2", Operation::Read, "cluster.shops.orders", false),
            ("ada", "10.0.0.2", Operation::Describe, "cluster", false),
            ("ada", "10.0.0.2", Operation::Drop, "cluster.hr.pay", false),
            ("ada", "10.0.0.1", Operation::Drop, "cluster.hr.pay", true),
            ("ada", "10.0.0.1", Operation::Drop, "cluster.hr", false),
            ("ad", "10.0.0.1", Operation::Read, "cluster.shop", false),
            ("ad", "10.0.0.1", Operation::Create, "cluster.shop", true),
            ("ad", "10.0.0.1", Operation::Create, "cluster", false),
        ] {
            let need = Need::On(operation, resource.parse().unwrap());
            assert_eq!(
                rights.acls_of(user, host.parse().ok()).any(|acl| acl.allows(&need)),
                is_allowed,
                "{user} {need}"
            );
        }
    }
}
