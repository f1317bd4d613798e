//! `user`: the users that the cluster keeps, or those in a file.

use std::io::{BufRead, IsTerminal};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde_json::json;

use super::{ClientArgs, Output};
use crate::client::{Client, admin};
use crate::model::text::quote;
use crate::model::{Result, bail};
use crate::proto;
use crate::runtime::Privilege;
use crate::runtime::users::{self, UsersFile};

#[derive(Args)]
pub struct UserArgs {
    #[command(subcommand)]
    command: Command,
    /// Work on this file, and not on the cluster
    #[arg(long, global = true, value_name = "FILE", env = "TABLETD_USERS")]
    users: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Add a user, or change one. The password is the first line of standard input
    Add {
        name: String,
        /// member, reader, writer or admin. Without it, an existing user keeps their role, and a new one is a member or,
        /// in a file, a reader
        #[arg(long)]
        role: Option<Privilege>,
    },
    /// Remove a user
    Remove { name: String },
    /// List the users and their roles
    List,
}

pub async fn run(UserArgs { command, users }: UserArgs, args: &ClientArgs, output: &mut Output) -> Result<()> {
    match users {
        Some(path) => in_file(command, &path, output),
        None => in_cluster(command, &args.connect().await?, output).await,
    }
}

async fn in_cluster(command: Command, client: &Client, output: &mut Output) -> Result<()> {
    match command {
        Command::Add { name, role } => {
            let (role, hash) = (role.map(|role| role.to_string()).unwrap_or_default(), users::hash(&read_password()?)?);
            let proto::User { name, role, .. } =
                admin!(client.router, set_user, proto::User { name, role, hash }).await?;
            output.report(
                json!({"name": name, "role": role}),
                format_args!("The cluster has {name}, with the role {role}."),
            );
        }
        Command::Remove { name } => _ = admin!(client.router, remove_user, proto::RemoveUserRequest { name }).await?,
        Command::List => {
            let users = admin!(client.router, list_users, proto::ListUsersRequest {}).await?.users;
            output.records(users.iter().map(|user| json!({"name": user.name, "role": user.role})));
        }
    }
    Ok(())
}

fn in_file(command: Command, path: &Path, output: &mut Output) -> Result<()> {
    let mut users = UsersFile::read(path)?;
    match &command {
        Command::Add { name, role } => return add_to_file(path, name, *role, output),
        Command::Remove { name } if !users.remove(name) => {
            bail!(InvalidRequest, "{} has no user {}", path.display(), quote(name))
        }
        Command::Remove { .. } if users.users()?.is_empty() => {
            bail!(InvalidRequest, "the last user cannot be removed; add another first")
        }
        Command::Remove { .. } => {}
        Command::List if !path.exists() => bail!(InvalidRequest, "there is no file {}", path.display()),
        Command::List => {
            output.records(
                users.users()?.iter().map(|(name, user)| json!({"name": name, "role": user.privilege.to_string()})),
            );
            return Ok(());
        }
    }
    users.save(path)
}

fn add_to_file(path: &Path, name: &str, role: Option<Privilege>, output: &mut Output) -> Result<()> {
    // The file is read after the prompt, which can stay open while others edit it.
    let password = read_password()?;
    let mut users = UsersFile::read(path)?;
    let role_before = users.users()?.get(name).map(|user| user.privilege);
    let role = role.or(role_before).unwrap_or(Privilege::Reader);
    users.add(name, role, &password)?;
    users.save(path)?;
    let verb = if role_before.is_some() { "Changed" } else { "Added" };
    output
        .report(json!({"name": name, "role": role.to_string()}), format_args!("{verb} {name}, with the role {role}."));
    Ok(())
}

/// At a terminal, it is asked for and not shown.
fn read_password() -> Result<String> {
    let (input, mut line) = (std::io::stdin(), String::new());
    if input.is_terminal() {
        eprint!("Password: ");
        set_echo(false);
    }
    let read = std::io::Read::take(input.lock(), 4096).read_line(&mut line);
    if input.is_terminal() {
        set_echo(true);
        eprintln!();
    }
    read?;
    Ok(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn set_echo(on: bool) {
    // SAFETY: `termios` is plain data, and both calls get a pointer to a live one.
    unsafe {
        let mut modes: libc::termios = std::mem::zeroed();
        if libc::tcgetattr(libc::STDIN_FILENO, &raw mut modes) == 0 {
            modes.c_lflag = if on { modes.c_lflag | libc::ECHO } else { modes.c_lflag & !libc::ECHO };
            libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, &raw const modes);
        }
    }
}
