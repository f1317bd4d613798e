//! From settings to what a node asks of its callers, and shows to its peers.

use std::path::Path;
use std::sync::Arc;

use super::Settings;
use crate::client::transport::Credentials;
use crate::model::{Result, bail};
use crate::rpc::Access;
use crate::runtime::{Tls, TlsSettings, Users};

const SECRET_CHARS_MIN: usize = 16;

/// Must be called before the process makes its first channel.
pub fn secure(settings: &Settings) -> Result<Arc<Access>> {
    let given = |key| Some(settings.text(key)).filter(|text| !text.is_empty());
    let node_names = settings.list("tls.node-names");
    let tls = match ["tls.cert", "tls.key", "tls.ca"].map(given) {
        [Some(cert), Some(key), Some(ca)] => {
            Some(Arc::new(Tls::watch(TlsSettings { cert: cert.into(), key: key.into(), ca: ca.into(), node_names })?))
        }
        [None, None, None] if node_names.is_empty() => None,
        [None, None, None] => bail!(InvalidConfig, "tls.node-names needs tls.cert, tls.key and tls.ca"),
        _ => bail!(InvalidConfig, "tls.cert, tls.key and tls.ca go together"),
    };
    let (users, node_secret) = (
        settings.has_logins()?.then(|| Users::watch(given("users").map(Path::new))).transpose()?,
        given("node-secret"),
    );
    if users.is_some() && tls.is_none() && node_secret.is_none() {
        bail!(
            InvalidConfig,
            "with --users or logins=true, nodes must prove themselves too: set tls.cert, tls.key and tls.ca, or the same node-secret on all"
        );
    }
    let mut credentials = Credentials::default();
    if let Some(tls) = tls.clone() {
        credentials.tls = Some(Arc::new(move || tls.current().peers.clone()));
    }
    if let Some(secret) = node_secret {
        if secret.len() < SECRET_CHARS_MIN || !secret.is_ascii() {
            bail!(InvalidConfig, "node-secret must be at least {SECRET_CHARS_MIN} ASCII characters");
        }
        credentials = credentials.with_authorization(&format!("Bearer {secret}"))?;
    }
    credentials.adopt_for_this_node();
    Ok(Arc::new(Access { users: users.map(Arc::new), tls, node_secret: node_secret.map(Into::into) }))
}
