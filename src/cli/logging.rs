//! Logs go to standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

pub fn start(json: bool) {
    let filter = EnvFilter::try_from_env("TABLETD_LOG").unwrap_or_else(|_| EnvFilter::new("tabletd=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    if json { logs.json().flatten_event(true).init() } else { logs.with_ansi(std::io::stderr().is_terminal()).init() }
}
