//! TLS without manual certificate setup: a cluster has its own certificate authority, and its clients trust no other.

use std::sync::Arc;

use heddle_protocol::tokens::Secret;
use parking_lot::RwLock;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, SubjectPublicKeyInfo};
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig, WantsVerifier, WantsVersions,
    crypto::{CryptoProvider, aws_lc_rs::default_provider},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

fn add_error_context<E: std::fmt::Display>(context: &str) -> impl FnOnce(E) -> TlsError {
    move |cause| TlsError(format!("{context}: {cause}"))
}

fn with_defaults<S: ConfigSide>(
    builder: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    builder(default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider has the default versions")
}

fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(add_error_context("a certificate is malformed"))?;
    if certificates.is_empty() { Err(TlsError("no PEM certificate found".into())) } else { Ok(certificates) }
}

/// The CA certificates, as PEM, that a client verifies servers against.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CaBundle(String);

impl TryFrom<String> for CaBundle {
    type Error = TlsError;

    fn try_from(pem: String) -> Result<Self, TlsError> {
        parse_certificates(&pem).map(|_| Self(pem))
    }
}

impl CaBundle {
    pub fn as_pem(&self) -> &str {
        &self.0
    }

    /// If `ca_bundle` is None, every TLS connection fails.
    pub(crate) fn build_client_config(ca_bundle: Option<&Self>) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            ca_bundle.and_then(|ca_bundle| parse_certificates(&ca_bundle.0).ok()).unwrap_or_default(),
        );
        with_defaults(ClientConfig::builder_with_provider).with_root_certificates(roots).with_no_client_auth()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CertificateAuthority {
    // The database stores this type.
    #[serde(rename = "certificate")]
    pub certificate: String,
    #[serde(rename = "key")]
    key: Secret,
}

fn build_certificate_params(common_name: &str, hosts: &[String]) -> Result<CertificateParams, TlsError> {
    let mut params = CertificateParams::new(hosts).map_err(add_error_context("a host's name is not valid"))?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn build_authority_params() -> Result<CertificateParams, TlsError> {
    let mut params = build_certificate_params("Heddle cluster authority", &[])?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

impl CertificateAuthority {
    pub fn generate() -> Result<Self, TlsError> {
        let key = KeyPair::generate().map_err(add_error_context("cannot generate a key"))?;
        let certificate = build_authority_params()?
            .self_signed(&key)
            .map_err(add_error_context("cannot create the CA certificate"))?
            .pem();
        Ok(Self { certificate, key: Secret::new(key.serialize_pem()) })
    }

    /// Issues a server certificate for the names and addresses in `hosts`.
    pub fn issue_certificate(&self, public_key: &str, hosts: &[String]) -> Result<String, TlsError> {
        let issuer = Issuer::new(
            build_authority_params()?,
            KeyPair::from_pem(self.key.expose()).map_err(add_error_context("the CA key is malformed"))?,
        );
        let subject =
            SubjectPublicKeyInfo::from_pem(public_key).map_err(add_error_context("the public key is malformed"))?;
        let mut params = build_certificate_params("Heddle daemon", hosts)?;
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&subject, &issuer).map_err(add_error_context("cannot sign a certificate"))?.pem())
    }
}

/// A server's key, and its certificate once it has one. Until then its handshakes fail.
#[derive(Debug)]
pub struct ServerIdentity {
    key: Secret,
    certified_key: RwLock<Option<Arc<CertifiedKey>>>,
}

impl ServerIdentity {
    pub fn generate() -> Result<Arc<Self>, TlsError> {
        Ok(Self::with_key(Secret::new(
            KeyPair::generate().map_err(add_error_context("cannot generate a key"))?.serialize_pem(),
        )))
    }

    pub fn with_key(key: Secret) -> Arc<Self> {
        Arc::new(Self { key, certified_key: RwLock::default() })
    }

    /// Generates an identity for a server whose clients pin its certificate. Also returns that certificate.
    pub fn generate_self_signed(host: &str) -> Result<(Arc<Self>, String), TlsError> {
        let identity = Self::generate()?;
        let certificate = build_certificate_params("Heddle application master", &[host.into()])?
            .self_signed(&identity.parse_key_pair()?)
            .map_err(add_error_context("cannot sign a certificate"))?
            .pem();
        identity.set_certificate(&certificate).map(|()| (identity, certificate))
    }

    fn parse_key_pair(&self) -> Result<KeyPair, TlsError> {
        KeyPair::from_pem(self.key.expose()).map_err(add_error_context("the private key is malformed"))
    }

    pub fn get_public_key(&self) -> Result<String, TlsError> {
        Ok(self.parse_key_pair()?.public_key_pem())
    }

    pub fn set_certificate(&self, chain: &str) -> Result<(), TlsError> {
        let key = PrivateKeyDer::from_pem_slice(self.key.expose().as_bytes())
            .map_err(|_| TlsError("the key file holds no PEM private key".into()))?;
        let certified_key = CertifiedKey::from_der(parse_certificates(chain)?, key, &default_provider());
        *self.certified_key.write() =
            Some(certified_key.map_err(add_error_context("the key does not match the certificate"))?.into());
        Ok(())
    }

    pub(crate) fn build_server_config(self: Arc<Self>) -> ServerConfig {
        with_defaults(ServerConfig::builder_with_provider).with_no_client_auth().with_cert_resolver(self)
    }
}

impl ResolvesServerCert for ServerIdentity {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.certified_key.read().clone()
    }
}

/// A certificate and key supplied by the operator.
#[derive(Debug, Clone)]
pub struct OperatorCertificate {
    pub chain: String,
    pub key: Secret,
}

impl OperatorCertificate {
    pub fn create_identity(&self) -> Result<Arc<ServerIdentity>, TlsError> {
        let identity = ServerIdentity::with_key(self.key.clone());
        identity.set_certificate(&self.chain).map(|()| identity)
    }
}
