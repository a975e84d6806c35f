//! Blocks fetches from link-local addresses, where cloud metadata services expose a machine's credentials.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use reqwest::{Url, dns, redirect};

/// Amazon's metadata service has an address outside the link-local range too.
const CLOUD_METADATA_ADDRESS: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
const MAX_REDIRECT_COUNT: usize = 10;

fn check_address(address: IpAddr) -> Result<(), String> {
    let is_blocked = match address.to_canonical() {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6 == CLOUD_METADATA_ADDRESS,
    };
    if is_blocked { Err(format!("{address} is a link-local address, and those are refused")) } else { Ok(()) }
}

/// Checks a literal IP address in `url`. A host name is checked when it is resolved.
pub fn check_url(url: &Url) -> Result<(), String> {
    url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok()).map_or(Ok(()), check_address)
}

/// Resolves and checks the host, for a client with its own resolver. A name that does not resolve is accepted, because
/// it may be an HDFS name service.
pub async fn check_host(url: &Url) -> Result<(), String> {
    let addresses = tokio::net::lookup_host(format!("{}:0", url.host_str().unwrap_or_default())).await;
    check_resolved_addresses(addresses.into_iter().flatten().collect()).map(drop)
}

fn check_resolved_addresses(addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, String> {
    addresses.iter().try_for_each(|address| check_address(address.ip())).map(|()| addresses)
}

struct FilteringResolver;

impl dns::Resolve for FilteringResolver {
    fn resolve(&self, name: dns::Name) -> dns::Resolving {
        Box::pin(async move {
            Ok(Box::new(
                check_resolved_addresses(tokio::net::lookup_host((name.as_str(), 0)).await?.collect())?.into_iter(),
            ) as dns::Addrs)
        })
    }
}

/// Builds a client that checks resolved addresses and redirect targets. The caller must check the initial URL.
pub fn build_client() -> reqwest::Result<reqwest::Client> {
    let redirect_policy = redirect::Policy::custom(|attempt| match check_url(attempt.url()) {
        Err(cause) => attempt.error(cause),
        Ok(()) if attempt.previous().len() > MAX_REDIRECT_COUNT => attempt.error("too many redirects"),
        Ok(()) => attempt.follow(),
    });
    let timeout = std::time::Duration::from_secs(30);
    reqwest::Client::builder()
        .no_proxy()
        .dns_resolver(FilteringResolver)
        .redirect(redirect_policy)
        .connect_timeout(timeout / 3)
        .read_timeout(timeout)
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This test opens no connection.
    #[test]
    fn link_local_addresses_are_rejected_in_every_notation() {
        for host in [
            "169.254.0.1",
            "169.254.1",
            "2851995649",
            "0xa9fe0001",
            "[fe80::1]",
            "[::ffff:169.254.0.1]",
            "[fd00:ec2::254]",
        ] {
            assert!(check_url(&format!("http://user@{host}:80/x").parse().unwrap()).is_err(), "{host}");
        }
        for host in ["127.0.0.1", "[::1]", "169.253.0.1", "files.example"] {
            assert_eq!(check_url(&format!("https://{host}/").parse().unwrap()), Ok(()), "{host}");
        }
        assert!(
            check_resolved_addresses(vec!["127.0.0.1:0".parse().unwrap(), "169.254.0.1:0".parse().unwrap()]).is_err()
        );
    }
}
