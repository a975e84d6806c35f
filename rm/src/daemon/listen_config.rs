//! A resource manager's listen address and, unless that is a loopback address, its TLS certificates.

use std::{net::IpAddr, sync::Arc};

use heddle_transport::{
    list_local_addresses,
    tls::{CaBundle, CertificateAuthority, OperatorCertificate, ServerIdentity, TlsError},
};

#[derive(Debug, Clone)]
pub struct ListenConfig {
    pub listen_address: IpAddr,
    /// The host name or address that clients and nodes connect to.
    pub advertised_host: Option<String>,
    /// Served instead of a certificate from the cluster's certificate authority.
    pub certificate: Option<OperatorCertificate>,
    /// The CA that signed the operator's certificates. By default, their chain itself is trusted.
    pub ca_bundle: Option<CaBundle>,
}

impl ListenConfig {
    pub(crate) fn needs_tls(&self) -> bool {
        !self.listen_address.is_loopback() || self.certificate.is_some()
    }

    /// The advertised host comes first.
    pub(crate) fn list_hosts(&self) -> Vec<String> {
        let addresses =
            if self.listen_address.is_unspecified() { list_local_addresses() } else { vec![self.listen_address] };
        let loopback_hosts = ["127.0.0.1", "localhost"].map(String::from);
        self.advertised_host
            .iter()
            .cloned()
            .chain(addresses.iter().map(IpAddr::to_string))
            .chain(loopback_hosts)
            .collect()
    }

    pub(crate) fn create_server_identity(&self) -> Result<Option<Arc<ServerIdentity>>, TlsError> {
        self.needs_tls()
            .then(|| {
                self.certificate.as_ref().map_or_else(ServerIdentity::generate, OperatorCertificate::create_identity)
            })
            .transpose()
    }

    /// Issues a certificate for `identity` unless the operator supplied one. Returns the clients' CA bundle.
    pub(crate) fn certify_identity(
        &self,
        identity: &ServerIdentity,
        cluster_authority: &CertificateAuthority,
    ) -> Result<CaBundle, TlsError> {
        if self.certificate.is_none() {
            identity.set_certificate(
                &cluster_authority.issue_certificate(&identity.get_public_key()?, &self.list_hosts())?,
            )?;
        }
        let operator_pem = self
            .ca_bundle
            .as_ref()
            .map(CaBundle::as_pem)
            .or(self.certificate.as_ref().map(|certificate| certificate.chain.as_str()));
        CaBundle::try_from([cluster_authority.certificate.as_str(), operator_pem.unwrap_or_default()].concat())
    }
}
