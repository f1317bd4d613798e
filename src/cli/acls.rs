//! `acl`: rights by database and table.

use clap::{Args, Subcommand};
use serde_json::json;

use super::Output;
use crate::client::{Client, admin};
use crate::model::{Acl, Result, bail};
use crate::proto;

#[derive(Subcommand)]
pub enum Command {
    /// Allow a user an operation, beyond their role
    Add(AclArgs),
    /// Remove exactly that ACL
    Remove(AclArgs),
    /// List the ACLs
    List,
}

#[derive(Args)]
pub struct AclArgs {
    /// A user, or * for all
    name: String,
    /// ALL, READ, WRITE, CREATE, DROP, ALTER or DESCRIBE
    operation: String,
    /// cluster, cluster.DATABASE or cluster.DATABASE.TABLE
    resource: String,
    /// Only for calls from this IP address
    #[arg(long, default_value = "*", hide_default_value = true)]
    host: String,
}

pub async fn run(command: Command, client: &Client, output: &mut Output) -> Result<()> {
    let parse = |AclArgs { name, operation, resource, host }| {
        Acl::parse(&name, &resource, &operation, &host).map(|acl| proto::Acl::from(&acl))
    };
    let (list, mut request) =
        (admin!(client.router, list_acls, proto::ListAclsRequest {}), proto::ChangeAclsRequest::default());
    match command {
        Command::Add(acl) => request.add.push(parse(acl)?),
        Command::Remove(acl) => {
            request.remove.push(parse(acl)?);
            // After a typing mistake, the right would seem to be gone.
            if !list.await?.acls.contains(&request.remove[0]) {
                bail!(InvalidRequest, "there is no such ACL; see `tabletd acl list`");
            }
        }
        Command::List => {
            let record = |proto::Acl { user, resource, operation, host }| json!({"user": user, "operation": operation, "resource": resource, "host": host});
            output.records(list.await?.acls.into_iter().map(record));
            return Ok(());
        }
    }
    admin!(client.router, change_acls, request).await.map(drop)
}
