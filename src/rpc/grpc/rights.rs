//! The `Admin` methods for users and ACLs, as the active coordinator answers them.

use super::catalogue::change;
use crate::cluster::Command;
use crate::model::{self, Account, Result, bail};
use crate::proto::*;
use crate::runtime::{Privilege, users};
use crate::service::CoordinatorHandle as Coordinator;

const HASH_BYTES_MAX: usize = 256;

pub async fn change_acls(coordinator: Coordinator, request: ChangeAclsRequest) -> Result<Done> {
    coordinator.current_for("an ACL").await?;
    let parse = |acls: &[Acl]| acls.iter().map(model::Acl::try_from).collect::<Result<Vec<_>>>();
    change(coordinator, Command::ChangeAcls { add: parse(&request.add)?, remove: parse(&request.remove)? }).await
}

pub async fn list_acls(coordinator: Coordinator, _: ListAclsRequest) -> Result<ListAclsResponse> {
    Ok(ListAclsResponse { acls: coordinator.current().await?.rights.acls.iter().map(Into::into).collect() })
}

pub async fn set_user(coordinator: Coordinator, User { name, role, hash }: User) -> Result<User> {
    let cluster = coordinator.current_for("a user that the cluster keeps").await?;
    Account::check_name(&name)?;
    if hash.len() > HASH_BYTES_MAX || !users::is_hash(&hash) {
        bail!(InvalidRequest, "the hash is no PHC string of Argon2");
    }
    let role = match cluster.rights.users.get(&name) {
        _ if !role.is_empty() => role.parse::<Privilege>()?.to_string(),
        Some(before) => before.role.clone(),
        None => Privilege::Member.to_string(),
    };
    change(coordinator, Command::SetUser(name.clone(), Account { role: role.clone(), hash })).await?;
    Ok(User { name, role, hash: String::new() })
}

pub async fn remove_user(coordinator: Coordinator, request: RemoveUserRequest) -> Result<Done> {
    coordinator.current_for("a user that the cluster keeps").await?;
    change(coordinator, Command::RemoveUser(request.name)).await
}

pub async fn list_users(coordinator: Coordinator, _: ListUsersRequest) -> Result<ListUsersResponse> {
    let user = |(name, account): (&String, &Account)| User {
        name: name.clone(),
        role: account.role.clone(),
        hash: String::new(),
    };
    Ok(ListUsersResponse { users: coordinator.current().await?.rights.users.iter().map(user).collect() })
}
