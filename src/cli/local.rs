//! The commands that need no cluster.

use std::io::{BufRead, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, CommandFactory, Subcommand};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::nodes::NodeArgs;
use super::{Cli, Output, Verdict};
use crate::model::text::quote;
use crate::model::{Result, bail};
use crate::runtime::users::UsersFile;
use crate::runtime::{Privilege, Tls};

const PROBE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum Command {
    /// Add, remove or list the users in a users file
    #[command(subcommand)]
    User(UserCommand),
    /// Show the settings that a node would run with, and where each comes from
    Config(Box<NodeArgs>),
    /// Look into log files
    #[command(subcommand)]
    Log(LogCommand),
    /// Ask a node's HTTP port whether it is alive
    Probe {
        #[arg(value_name = "ADDR", default_value = "127.0.0.1:9121")]
        address: String,
        /// Ask whether it is ready instead
        #[arg(long)]
        ready: bool,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct UsersArg {
    /// The users file
    #[arg(long, value_name = "FILE", env = "TABLETD_USERS")]
    users: PathBuf,
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Add a user, or change one. The password is the first line of standard input
    Add {
        name: String,
        /// reader, writer or admin. Without it, an existing user keeps their role, and a new one is a reader
        #[arg(long)]
        role: Option<Privilege>,
        #[command(flatten)]
        file: UsersArg,
    },
    /// Remove a user
    Remove {
        name: String,
        #[command(flatten)]
        file: UsersArg,
    },
    /// List the users and their roles
    List(UsersArg),
}

#[derive(Subcommand)]
pub enum LogCommand {
    /// Print the batches of a segment file, or of all under a directory. It changes nothing
    Dump {
        path: PathBuf,
        /// Print each change instead, with its key and row in base64
        #[arg(long)]
        records: bool,
    },
}

pub async fn run(command: Command, output: &mut Output) -> Verdict {
    match command {
        Command::User(command) => edit_users(command, output)?,
        Command::Config(node) => {
            let settings = node.settings(&[])?;
            settings.server().and(settings.coordinator()).and(settings.client_s3())?;
            output.records(
                settings.describe().map(|(key, value, source)| json!({"key": key, "value": value, "source": source})),
            );
        }
        Command::Log(LogCommand::Dump { path, records }) => dump(&path, records, output)?,
        Command::Probe { address, ready } => {
            return Ok(probe(&address, if ready { "/readyz" } else { "/healthz" }).await);
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tabletd", &mut script);
            output.line(String::from_utf8_lossy(&script).trim_end());
        }
    }
    Ok(true)
}

fn edit_users(command: UserCommand, output: &mut Output) -> Result<()> {
    let (UserCommand::Add { file, .. } | UserCommand::Remove { file, .. } | UserCommand::List(file)) = &command;
    let (path, mut users) = (&file.users, UsersFile::read(&file.users)?);
    match &command {
        UserCommand::Add { name, role, .. } => return add_user(path, name, *role, output),
        UserCommand::Remove { name, .. } if !users.remove(name) => {
            bail!(InvalidRequest, "{} has no user {}", path.display(), quote(name))
        }
        UserCommand::Remove { .. } if users.users()?.is_empty() => {
            bail!(InvalidRequest, "the last user cannot be removed; add another first")
        }
        UserCommand::Remove { .. } => {}
        UserCommand::List(_) if !path.exists() => bail!(InvalidRequest, "there is no file {}", path.display()),
        UserCommand::List(_) => {
            output.records(
                users.users()?.iter().map(|(name, user)| json!({"name": name, "role": user.privilege.to_string()})),
            );
            return Ok(());
        }
    }
    users.save(path)
}

fn add_user(path: &Path, name: &str, role: Option<Privilege>, output: &mut Output) -> Result<()> {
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

fn dump(path: &Path, records: bool, output: &mut Output) -> Result<()> {
    crate::log::inspect(path, &mut |file, batch| {
        let (header, file) = (&batch.header, file.display().to_string());
        if records {
            let line = |(offset, record): (u64, Result<crate::record::ChangeRecord>)| {
                let (op, key, row) =
                    record.map(|r| (r.op.symbol(), BASE64_STANDARD.encode(r.key), BASE64_STANDARD.encode(r.row)))?;
                Ok(
                    json!({"file": file, "offset": offset, "schema_id": header.schema_id, "op": op, "key": key, "row": row}),
                )
            };
            output.records((header.base_offset..).zip(batch.records()).map(line).collect::<Result<Vec<_>>>()?);
        } else {
            output.records([json!({
                "file": file, "offset": header.base_offset, "changes": header.count, "bytes": batch.stored().len(),
                "leader_epoch": header.leader_epoch, "time_ms": header.time_ms, "schema_id": header.schema_id,
                "writer": header.writer.map(|writer| writer.id.to_string()), "sequence": header.writer.map(|writer| writer.sequence),
                "original_partition": batch.original_partition(),
            })]);
        }
        Ok(())
    })
}

/// Tries in the clear, and then with TLS.
async fn probe(address: &str, path: &str) -> bool {
    async fn ask(mut stream: impl AsyncRead + AsyncWrite + Unpin, path: &str) -> std::io::Result<[u8; 12]> {
        let mut status = [0; 12];
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        stream.read_exact(&mut status).await.map(|_| status)
    }
    let asked = async {
        match ask(TcpStream::connect(address).await?, path).await {
            Ok(status) if status.starts_with(b"HTTP/") => Ok(status),
            _ => {
                let (connector, name) =
                    (tokio_rustls::TlsConnector::from(Tls::trusting_anyone()), "localhost".try_into());
                ask(
                    connector.connect(name.map_err(std::io::Error::other)?, TcpStream::connect(address).await?).await?,
                    path,
                )
                .await
            }
        }
    };
    tokio::time::timeout(PROBE_PATIENCE, asked)
        .await
        .is_ok_and(|status| status.is_ok_and(|status| status.ends_with(b" 200")))
}
