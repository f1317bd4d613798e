//! The calling side of TLS, and the reading of certificates.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::model::{Error, ErrorCode, IoContext, Result, error};

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub fn bad(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(InvalidConfig, "{}: {cause}", path.display())
}

pub fn without_mark(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

pub fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let parsed = CertificateDer::pem_slice_iter(without_mark(pem)).collect::<Result<Vec<_>, _>>();
    parsed.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| bad(path, "it holds no PEM certificate"))
}

pub fn authorities(path: &Path, pem: &[u8]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    certificates(path, pem)?.into_iter().try_for_each(|root| roots.add(root)).map_err(|cause| bad(path, cause))?;
    Ok(Arc::new(roots))
}

pub fn client_builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has them")
}

pub fn for_grpc(mut config: ClientConfig) -> Arc<ClientConfig> {
    config.alpn_protocols = vec![b"h2".into()];
    Arc::new(config)
}

/// For a client, which checks the server's name against the address that it dials.
pub fn client_config(ca: &Path) -> Result<Arc<ClientConfig>> {
    let pem = std::fs::read(ca).at(ca).map_err(|e| e.with_code(ErrorCode::InvalidConfig))?;
    Ok(for_grpc(client_builder().with_root_certificates(authorities(ca, &pem)?).with_no_client_auth()))
}
