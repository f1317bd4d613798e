//! Certificates. One authority signs the cluster's nodes, and whoever shows its signature is one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use super::watched::Watched;
use crate::model::{Error, ErrorCode, IoContext, Result, error};

#[derive(Clone)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub ca: PathBuf,
}

/// A node's certificates, as their files are now.
pub struct Tls(Watched<Configs>);

pub struct Configs {
    pub grpc: Arc<ServerConfig>,
    pub http: Arc<ServerConfig>,
    pub peers: Arc<ClientConfig>,
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn bad(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(InvalidConfig, "{}: {cause}", path.display())
}

fn without_mark(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let parsed = CertificateDer::pem_slice_iter(without_mark(pem)).collect::<Result<Vec<_>, _>>();
    parsed.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| bad(path, "it holds no PEM certificate"))
}

fn authorities(path: &Path, pem: &[u8]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    certificates(path, pem)?.into_iter().try_for_each(|root| roots.add(root)).map_err(|cause| bad(path, cause))?;
    Ok(Arc::new(roots))
}

fn client_builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has them")
}

fn for_grpc(mut config: ClientConfig) -> Arc<ClientConfig> {
    config.alpn_protocols = vec![b"h2".into()];
    Arc::new(config)
}

/// For a client, which checks the server's name against the address that it dials.
pub fn client_config(ca: &Path) -> Result<Arc<ClientConfig>> {
    let pem = std::fs::read(ca).at(ca).map_err(|e| e.with_code(ErrorCode::InvalidConfig))?;
    Ok(for_grpc(client_builder().with_root_certificates(authorities(ca, &pem)?).with_no_client_auth()))
}

impl Tls {
    pub fn watch(files: TlsFiles) -> Result<Self> {
        let paths = [&files.cert, &files.key, &files.ca].map(PathBuf::clone);
        Watched::start(paths, move |pems| configure(&files, &pems[0], &pems[1], &pems[2])).map(Self)
    }

    pub fn current(&self) -> Arc<Configs> {
        self.0.current()
    }

    /// For asking this machine's own probes, which say nothing secret and are sent nothing secret.
    pub fn trusting_anyone() -> Arc<ClientConfig> {
        Arc::new(
            client_builder()
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyName(None, provider())))
                .with_no_client_auth(),
        )
    }
}

fn configure(files: &TlsFiles, cert: &[u8], key: &[u8], ca: &[u8]) -> Result<Configs> {
    let (chain, roots) = (certificates(&files.cert, cert)?, authorities(&files.ca, ca)?);
    let key = PrivateKeyDer::from_pem_slice(without_mark(key))
        .map_err(|_| bad(&files.key, "it holds no unencrypted PEM private key"))?;
    let callers =
        WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).allow_unauthenticated().build();
    let (callers, peers) = (callers.map_err(|cause| bad(&files.ca, cause))?, AnyName(Some(roots), provider()));
    // Otherwise the mistake would show only as peers that hang up.
    let usable = callers
        .verify_client_cert(&chain[0], &chain[1..], UnixTime::now())
        .and_then(|_| peers.verify(&chain[0], &chain[1..], UnixTime::now()));
    usable.map_err(|cause| {
        bad(
            &files.cert,
            format_args!("{cause}; it must be signed by tls.ca, in date, and for both server and client use"),
        )
    })?;
    let mismatch = |cause| bad(&files.key, format_args!("it does not go with tls.cert: {cause}"));
    let server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has them");
    let http =
        server.with_client_cert_verifier(callers).with_single_cert(chain.clone(), key.clone_key()).map_err(mismatch)?;
    let mut grpc = http.clone();
    grpc.alpn_protocols = vec![b"h2".into()];
    let peers = client_builder()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(peers))
        .with_client_auth_cert(chain, key);
    Ok(Configs { grpc: Arc::new(grpc), http: Arc::new(http), peers: for_grpc(peers.map_err(mismatch)?) })
}

/// Checks the signature but not the name. Nodes reach each other, and themselves, at addresses that no
/// certificate foresees, and each call names the node that it is meant for.
#[derive(Debug)]
struct AnyName(Option<Arc<RootCertStore>>, Arc<CryptoProvider>);

impl AnyName {
    fn verify(&self, own: &CertificateDer, chain: &[CertificateDer], now: UnixTime) -> Result<(), rustls::Error> {
        let (parsed, algorithms) = (ParsedCertificate::try_from(own)?, self.1.signature_verification_algorithms.all);
        self.0
            .iter()
            .try_for_each(|roots| verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms))
    }
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify(own, chain, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signed, &self.1.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signed, &self.1.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.signature_verification_algorithms.supported_schemes()
    }
}
