//! How a client connects.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::transport::Credentials;
use crate::model::Result;
use crate::tls::client_config;

#[derive(Clone)]
#[non_exhaustive]
pub struct ClientOptions {
    /// Bounds each request, its retries included. 30 s by default.
    pub timeout: Duration,
    /// A user name and its password.
    pub login: Option<(String, String)>,
    /// Turns TLS on, trusting the authorities in this PEM file.
    pub tls_ca: Option<PathBuf>,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), login: None, tls_ca: None }
    }
}

impl ClientOptions {
    pub(super) fn credentials(&self) -> Result<Credentials> {
        let mut credentials = Credentials::default();
        if let Some(config) = self.tls_ca.as_deref().map(client_config).transpose()? {
            credentials.tls = Some(Arc::new(move || config.clone()));
        }
        match &self.login {
            Some((user, password)) => credentials
                .with_authorization(&format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))),
            None => Ok(credentials),
        }
    }
}
