//! The AM that runs a spec's `executors`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use heddle_protocol::{am::RegisterRequest, variables};
use heddle_transport::{LOOPBACK, Listener, is_loopback, tls::ServerIdentity};

use crate::{
    ApplicationMaster, Error, Result,
    driver::{driver_link, runner},
    settings::get_environment_variable,
};

/// A user's process must not hold a certificate of the cluster's authority, so off loopback the AM
/// signs its own, and the driver learns it from the resource manager.
fn bind_listener() -> Result<(Listener, RegisterRequest), Box<dyn std::error::Error>> {
    let Some(host) = get_environment_variable(variables::HOST).filter(|host| !is_loopback(host)) else {
        let listener = Listener::bind((LOOPBACK, 0).into(), None)?;
        let url = Some(listener.build_url(&LOOPBACK.to_string()));
        return Ok((listener, RegisterRequest { url, ..RegisterRequest::default() }));
    };
    let (identity, certificate) = ServerIdentity::generate_self_signed(&host)?;
    let wildcard_address: IpAddr =
        if host.contains(':') { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let listener = Listener::bind((wildcard_address, 0).into(), Some(identity))?;
    let url = Some(listener.build_url(&host));
    Ok((listener, RegisterRequest { url, address: None, certificate: Some(certificate) }))
}

/// The main function of the built-in AM's process. Returns `Ok` if the app failed, because the AM itself did not.
#[doc(hidden)]
pub async fn run_built_in_am(has_driver: bool) -> Result<()> {
    let (listener, register_request) =
        has_driver.then(bind_listener).transpose().map_err(|error| Error::AmStopped(error.to_string()))?.unzip();
    let am = ApplicationMaster::register_from_environment(register_request.unwrap_or_default()).await?;
    let spec = am.registration().spec.clone();
    let result = match listener.zip(spec.driver.as_ref()) {
        Some((listener, driver)) => driver_link::serve_driver(am, listener, driver.secret_sha256.clone()).await,
        None => {
            let pool = am.create_pool(spec.executors.clone());
            runner::run_am(am, pool, None, drop).await
        }
    };
    match result {
        Err(Error::Failed { .. }) => Ok(()),
        other => other,
    }
}
