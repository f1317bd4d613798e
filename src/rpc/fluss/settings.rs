//! Fluss's cluster settings: ours that can change at run time, and the list of users.

use super::Call;
use super::refusal::{Answer, INVALID_SETTING, refusal};
use crate::model::text::quote;
use crate::model::{Account, ErrorCode, Need, Operation, Resource, Result, bail, error};
use crate::proto::{self, fluss};
use crate::runtime::users;

const LAKE_FORMAT: &str = "datalake.format";
const CREDENTIALS: &str = "security.sasl.plain.credentials";
/// Each takes a hash and a commit.
const USERS_AT_ONCE_MAX: usize = 100;
const SET: i32 = 0;
const DELETE: i32 = 1;
const APPEND: i32 = 2;
const SUBTRACT: i32 = 3;

pub async fn describe(call: Call, _: fluss::Empty) -> Answer<fluss::Settings> {
    let proto::DescribeSettingsResponse { mut values, mut altered } =
        ask!(call, describe_settings, proto::DescribeSettingsRequest {}).await?;
    values.extend([(LAKE_FORMAT.into(), "paimon".into()), ("remote.data.dir".into(), call.node.remote().url(""))]);
    if call.caller.role >= crate::runtime::Privilege::Admin {
        let names = Vec::from_iter(user_names(&call).await?.iter().map(|name| format!("{name}:******")));
        values.extend((!names.is_empty()).then(|| (CREDENTIALS.into(), names.join(","))));
        altered.push(CREDENTIALS.into());
    }
    let setting = |(key, value): (String, String)| {
        let source = if altered.contains(&key) { "DYNAMIC_SERVER_CONFIG" } else { "INITIAL_SERVER_CONFIG" };
        fluss::Setting { key, value: Some(value), source: source.into() }
    };
    Ok(fluss::Settings { settings: values.into_iter().map(setting).collect() })
}

async fn user_names(call: &Call) -> Result<Vec<String>> {
    Ok(ask!(call, list_users, proto::ListUsersRequest {}).await?.users.into_iter().map(|user| user.name).collect())
}

/// Each name with its password, or `None` to remove the user. No message quotes the list.
fn user_changes(edit: &fluss::PropertyEdit) -> Result<Vec<(&str, Option<&str>)>> {
    let change = |entry| match (edit.operation, str::split_once(entry, ':')) {
        (APPEND, Some((name, password))) => Ok((name.trim(), Some(password.trim()))),
        (SUBTRACT, pair) => Ok((pair.map_or(entry, |(name, _)| name).trim(), None)),
        (APPEND, None) => bail!(InvalidConfig, "{CREDENTIALS} takes a list of NAME:PASSWORD"),
        _ => bail!(InvalidConfig, "{CREDENTIALS} can only be appended to, or subtracted from"),
    };
    edit.value().split(',').map(change).collect()
}

async fn apply(call: &Call, edits: &[fluss::PropertyEdit]) -> Result<()> {
    call.service.permit(&call.caller, || [Need::On(Operation::Alter, Resource::Cluster)])?;
    let (mut request, mut users) = (proto::AlterSettingsRequest::default(), Vec::new());
    for edit in edits {
        match (edit.key.as_str(), edit.operation) {
            (CREDENTIALS, _) => users.extend(user_changes(edit)?),
            (LAKE_FORMAT, SET) if edit.value().trim().eq_ignore_ascii_case("paimon") => {}
            (LAKE_FORMAT, _) => bail!(InvalidConfig, "{LAKE_FORMAT} is always paimon"),
            (key, SET) => drop(request.set.insert(key.into(), edit.value().into())),
            (key, DELETE) => request.reset.push(key.into()),
            (key, _) => bail!(InvalidConfig, "{} is no list that can change while the cluster runs", quote(key)),
        }
    }
    if users.len() > USERS_AT_ONCE_MAX {
        bail!(InvalidConfig, "a request may change at most {USERS_AT_ONCE_MAX} users");
    }
    users.iter().try_for_each(|(name, _)| Account::check_name(name))?;
    if request != Default::default() {
        ask!(call, alter_settings, request).await?;
    }
    for (name, password) in users {
        let (name, Some(password)) = (name.to_owned(), password.map(str::to_owned)) else {
            ask!(call, remove_user, proto::RemoveUserRequest { name: name.into() }).await?;
            continue;
        };
        let hashed = tokio::task::spawn_blocking(move || users::hash(&password)).await;
        let hash = hashed.map_err(|_| error!(Unavailable, "the server is stopping"))??;
        ask!(call, set_user, proto::User { name, role: String::new(), hash }).await?;
    }
    Ok(())
}

pub async fn alter(call: Call, request: fluss::AlterSettings) -> Answer<fluss::Empty> {
    match apply(&call, &request.edits).await {
        Ok(()) => Ok(fluss::Empty {}),
        Err(error) if [ErrorCode::InvalidConfig, ErrorCode::InvalidRequest].contains(&error.code) => {
            Err(refusal(INVALID_SETTING, error))
        }
        Err(error) => Err(error.into()),
    }
}
