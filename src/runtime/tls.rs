//! Certificates. A node's is signed by the cluster's authority, and has a subject that [`NodeNames`] accepts.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use super::node_names::NodeNames;
use super::watched::Watched;
use crate::client::tls::{authorities, bad, certificates, client_builder, for_grpc, provider, without_mark};
use crate::model::Result;

#[derive(Clone)]
pub struct TlsSettings {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub ca: PathBuf,
    pub node_names: Vec<String>,
}

/// A node's certificates, as their files are now.
pub struct Tls(Watched<TlsConfigs>);

pub struct TlsConfigs {
    pub grpc: Arc<ServerConfig>,
    pub http: Arc<ServerConfig>,
    pub peers: Arc<ClientConfig>,
    pub node_names: Arc<NodeNames>,
}

impl Tls {
    pub fn watch(settings: TlsSettings) -> Result<Self> {
        let paths = [&settings.cert, &settings.key, &settings.ca].map(PathBuf::clone);
        Watched::start(paths, move |pems| configure(&settings, &pems[0], &pems[1], &pems[2])).map(Self)
    }

    pub fn current(&self) -> Arc<TlsConfigs> {
        self.0.current()
    }

    /// For asking this machine's own probes, which say nothing secret and are sent nothing secret.
    pub fn trusting_anyone() -> Arc<ClientConfig> {
        Arc::new(
            client_builder()
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyHost { node: None, provider: provider() }))
                .with_no_client_auth(),
        )
    }
}

fn configure(settings: &TlsSettings, cert: &[u8], key: &[u8], ca: &[u8]) -> Result<TlsConfigs> {
    let (chain, roots) = (certificates(&settings.cert, cert)?, authorities(&settings.ca, ca)?);
    let key = PrivateKeyDer::from_pem_slice(without_mark(key))
        .map_err(|_| bad(&settings.key, "it holds no unencrypted PEM private key"))?;
    let callers =
        WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).allow_unauthenticated().build();
    let callers = callers.map_err(|cause| bad(&settings.ca, cause))?;
    let node_names = NodeNames::new(&settings.node_names, &chain[0]).map_err(|cause| bad(&settings.cert, cause))?;
    let node_names = Arc::new(node_names);
    let peers = AnyHost { node: Some(NodeProof { roots, names: node_names.clone() }), provider: provider() };
    // Otherwise the mistake would show only as peers that hang up.
    let usable = callers
        .verify_client_cert(&chain[0], &chain[1..], UnixTime::now())
        .and_then(|_| peers.verify(&chain[0], &chain[1..], UnixTime::now()));
    usable.map_err(|cause| {
        bad(
            &settings.cert,
            format_args!("{cause}; it must be signed by tls.ca, in date, and for both server and client use"),
        )
    })?;
    let mismatch = |cause| bad(&settings.key, format_args!("it does not go with tls.cert: {cause}"));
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
    Ok(TlsConfigs { grpc: Arc::new(grpc), http: Arc::new(http), peers: for_grpc(peers.map_err(mismatch)?), node_names })
}

#[derive(Debug)]
struct NodeProof {
    roots: Arc<RootCertStore>,
    names: Arc<NodeNames>,
}

/// Does not check the host name. Nodes reach each other, and themselves, at addresses that no
/// certificate foresees, and each call names the node that it is meant for.
#[derive(Debug)]
struct AnyHost {
    /// Without it, any certificate will do.
    node: Option<NodeProof>,
    provider: Arc<CryptoProvider>,
}

impl AnyHost {
    fn verify(&self, own: &CertificateDer, chain: &[CertificateDer], now: UnixTime) -> Result<(), rustls::Error> {
        let Some(NodeProof { roots, names }) = &self.node else { return Ok(()) };
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&ParsedCertificate::try_from(own)?, roots, chain, now, algorithms)?;
        names.check(own).map_err(|mismatch| rustls::Error::General(mismatch.message))
    }
}

impl ServerCertVerifier for AnyHost {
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
        verify_tls12_signature(message, cert, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
