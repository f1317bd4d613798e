//! ACLs, between Fluss's form and ours.

use super::Call;
use super::refusal::{Answer, SECURITY_DISABLED, refusal};
use crate::model::{Acl, Operation, Resource, Result, bail};
use crate::proto::{self, fluss};

const ANY: i32 = 1;
const ALLOW: i32 = 2;
const FIRST_OPERATION: i32 = 2;

fn theirs(acl: &Acl) -> fluss::Acl {
    let (resource_type, resource) = match &acl.resource {
        Resource::Cluster => (2, "fluss-cluster".into()),
        Resource::Database(name) => (3, name.clone()),
        Resource::Table(path) => (4, path.to_string()),
    };
    let [user, _, _, host] = acl.spell();
    fluss::Acl {
        resource: Some(resource),
        resource_type,
        principal: Some(user),
        principal_type: Some(if acl.user.is_some() { "User" } else { "*" }.into()),
        host: Some(host),
        operation: FIRST_OPERATION + acl.operation as i32,
        permission: ALLOW,
    }
}

fn ours(acl: &fluss::Acl) -> Result<proto::Acl> {
    let resource = match (acl.resource_type, acl.resource()) {
        (2, _) => "cluster".into(),
        (3, name) if !name.contains('.') => format!("cluster.{name}"),
        (4, name) if name.contains('.') => format!("cluster.{name}"),
        _ => bail!(InvalidRequest, "an ACL is for the cluster, a database or DATABASE.TABLE"),
    };
    if acl.principal_type() != if acl.principal() == "*" { "*" } else { "User" } {
        bail!(InvalidRequest, "an ACL is for User:NAME, or for *:*");
    }
    let operation = Operation::EACH.get(acl.operation.wrapping_sub(FIRST_OPERATION) as usize);
    let Some(operation) = operation.filter(|_| acl.permission == ALLOW) else {
        bail!(InvalidRequest, "an ACL must ALLOW one operation, or ALL");
    };
    Ok(proto::Acl { user: acl.principal().into(), resource, operation: operation.to_string(), host: acl.host().into() })
}

fn matches(filter: &fluss::Acl, acl: &fluss::Acl) -> bool {
    let number = |wanted, own| wanted == ANY || wanted == own;
    let text = |wanted: &Option<String>, own: &Option<String>| wanted.is_none() || wanted == own;
    let is_resource = filter.resource_type == acl.resource_type && text(&filter.resource, &acl.resource);
    (filter.resource_type == ANY || is_resource)
        && text(&filter.principal, &acl.principal)
        && text(&filter.principal_type, &acl.principal_type)
        && text(&filter.host, &acl.host)
        && number(filter.operation, acl.operation)
        && number(filter.permission, acl.permission)
}

fn check_logins(call: &Call) -> Answer<()> {
    call.access
        .users
        .as_ref()
        .map(drop)
        .ok_or_else(|| refusal(SECURITY_DISABLED, "this node has no logins, so no ACL applies"))
}

async fn visible(call: &Call) -> Answer<Vec<fluss::Acl>> {
    check_logins(call)?;
    let acls = ask!(call, list_acls, proto::ListAclsRequest {}).await?.acls;
    acls.iter().map(|acl| Ok(theirs(&acl.try_into()?))).collect()
}

fn changed(acls: impl IntoIterator<Item = fluss::Acl>) -> fluss::ChangedAcls {
    fluss::ChangedAcls { acls: acls.into_iter().map(|acl| fluss::ChangedAcl { acl }).collect() }
}

pub async fn create(call: Call, fluss::Acls { acls }: fluss::Acls) -> Answer<fluss::ChangedAcls> {
    check_logins(&call)?;
    let add = acls.iter().map(ours).collect::<Result<_>>()?;
    ask!(call, change_acls, proto::ChangeAclsRequest { add, remove: Vec::new() }).await?;
    Ok(changed(acls))
}

pub async fn list(call: Call, fluss::ListAcls { filter }: fluss::ListAcls) -> Answer<fluss::Acls> {
    Ok(fluss::Acls { acls: visible(&call).await?.into_iter().filter(|acl| matches(&filter, acl)).collect() })
}

pub async fn remove(call: Call, fluss::Acls { acls: filters }: fluss::Acls) -> Answer<fluss::DropAclsReply> {
    let mut left = visible(&call).await?;
    let results = Vec::from_iter(filters.iter().map(|filter| changed(left.extract_if(.., |acl| matches(filter, acl)))));
    let remove =
        results.iter().flat_map(|result| &result.acls).map(|dropped| ours(&dropped.acl)).collect::<Result<_>>()?;
    ask!(call, change_acls, proto::ChangeAclsRequest { add: Vec::new(), remove }).await?;
    Ok(fluss::DropAclsReply { results })
}
