//! The resource managers' URLs and the credentials for them.

use std::{
    fmt,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use heddle_protocol::{ParseError, tokens::Secret};
use serde::{Deserialize, Serialize};

use crate::{is_loopback, tls::CaBundle};

/// The URLs of one cluster's resource managers. Clones share the index of the presumed leader.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(try_from = "SerializedUrls", into = "String")]
pub struct Urls {
    #[serde(rename = "all")]
    urls: Arc<[String]>,
    #[serde(rename = "current")]
    current_index: Arc<AtomicUsize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a URL or a list of URLs")]
enum SerializedUrls {
    One(String),
    Many(Vec<String>),
}

impl Urls {
    pub fn as_slice(&self) -> &[String] {
        &self.urls
    }

    pub fn get_current_url(&self) -> &str {
        &self.urls[self.current_index.load(Relaxed)]
    }

    /// Advances to the next URL, unless another caller has already advanced past `failed_url`.
    pub fn advance_to_next_url(&self, failed_url: &str) {
        if let Some(index) = self.urls.iter().position(|url| url == failed_url) {
            _ = self.current_index.compare_exchange(index, (index + 1) % self.urls.len(), Relaxed, Relaxed);
        }
    }
}

impl FromStr for Urls {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut urls = Vec::new();
        for url in text.split(',').map(|url| url.trim().trim_end_matches('/')) {
            let is_safe =
                |host: String| url.starts_with("https://") || url.starts_with("http://") && is_loopback(&host);
            if !parse_host(url).is_some_and(is_safe) {
                return Err(ParseError::new(
                    url,
                    "a URL such as https://manager:8088 or, on loopback only, http://127.0.0.1:8088",
                ));
            }
            if !urls.iter().any(|existing_url| existing_url == url) {
                urls.push(url.to_owned());
            }
        }
        Ok(Self { urls: urls.into(), current_index: Arc::default() })
    }
}

impl TryFrom<SerializedUrls> for Urls {
    type Error = ParseError;

    fn try_from(serialized: SerializedUrls) -> Result<Self, ParseError> {
        match serialized {
            SerializedUrls::One(text) => text.parse(),
            SerializedUrls::Many(urls) => urls.join(",").parse(),
        }
    }
}

impl PartialEq for Urls {
    fn eq(&self, other: &Self) -> bool {
        self.urls == other.urls
    }
}

impl fmt::Display for Urls {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.urls.join(","))
    }
}

impl From<Urls> for String {
    fn from(urls: Urls) -> Self {
        urls.to_string()
    }
}

/// A cluster and a credential for it: the content of a join file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConnectionConfig {
    pub url: Urls,
    pub token: Secret,
    /// The CA certificates for `https` URLs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<CaBundle>,
}

/// Returns the host of `url`, without the brackets of an IPv6 address.
pub fn parse_host(url: &str) -> Option<String> {
    Some(reqwest::Url::parse(url).ok()?.host_str()?.trim_matches(['[', ']']).into())
}
