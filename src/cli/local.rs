//! The commands that need no cluster.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{CommandFactory, Subcommand};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::nodes::NodeArgs;
use super::{Cli, Output, Verdict};
use crate::model::Result;
use crate::runtime::Tls;

const PROBE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum Command {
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
