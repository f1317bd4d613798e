//! The driver for `fluss-rs`. `compat/README.md` has the protocol.

mod session;
mod values;

use std::io::stdin;
use std::sync::mpsc;

use anyhow::{Context, Result};
use serde_json::{Value as Json, json};
use tokio::runtime::Runtime;

use session::Session;

fn main() {
    // A thread of its own sees the input end even while a request hangs.
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        stdin().lines().map_while(Result::ok).for_each(|line| _ = sender.send(line));
        std::process::exit(0);
    });

    let mut connected = None;
    for line in requests {
        let reply = match answer(&mut connected, &line) {
            Ok(result) => json!({ "ok": result }),
            Err(error) => json!({ "error": { "code": code_of(&error), "message": format!("{error:#}") } }),
        };
        println!("{reply}");
    }
}

/// Each connection has its own runtime, so that abandoning it also stops its background tasks.
fn answer(connected: &mut Option<(Runtime, Session)>, line: &str) -> Result<Json> {
    let request: Json = serde_json::from_str(line)?;
    if request["op"] != "connect" {
        let (runtime, session) = connected.as_mut().context("not connected")?;
        return runtime.block_on(session.answer(&request));
    }
    if let Some((runtime, session)) = connected.take() {
        runtime.block_on(async { drop(session) });
        runtime.shutdown_background();
    }
    let runtime = Runtime::new()?;
    let session = runtime.block_on(Session::connect(&request))?;
    *connected = Some((runtime, session));
    Ok(Json::Null)
}

fn code_of(error: &anyhow::Error) -> Option<i32> {
    match error.downcast_ref()? {
        fluss::error::Error::FlussAPIError { api_error } => Some(api_error.code),
        _ => None,
    }
}
