//! Loads a client's settings from flags, the environment and files.

use std::path::{Path, PathBuf};

use heddle_protocol::{tokens::Secret, variables};
use heddle_transport::{Urls, files::read_toml, tls::CaBundle};
use serde::Deserialize;

use crate::{Error, Result};

const DEFAULT_URL: &str = "http://127.0.0.1:8088";

/// A client's settings.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The resource managers.
    pub url: Urls,
    /// The user's token.
    pub token: Secret,
    /// The certificates that the cluster's servers are trusted under, off loopback.
    pub ca: Option<CaBundle>,
    /// In client mode, run the AM inside this process rather than in a container.
    pub unmanaged_am: bool,
}

/// Settings that take precedence over the environment and the file, as a command's flags do.
#[derive(Debug, Clone, Default)]
pub struct Overrides {
    /// The settings file.
    pub config: Option<PathBuf>,
    /// The resource managers.
    pub url: Option<Urls>,
    /// Whether the AM runs inside this process.
    pub unmanaged_am: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingsLayer {
    url: Option<Urls>,
    token: Option<Secret>,
    ca: Option<CaBundle>,
    unmanaged_am: Option<bool>,
}

impl SettingsLayer {
    fn from_file(path: &Path) -> Result<Self> {
        read_toml(path).map_err(|error| Error::Settings(error.to_string()))
    }

    fn from_environment() -> Result<Self> {
        let url = get_environment_variable(variables::URL).map(|url| url.parse()).transpose();
        let url = url.map_err(|error| Error::Settings(format!("{}: {error}", variables::URL)))?;
        let token = get_environment_variable("HEDDLE_TOKEN").map(|token| Secret::new(token.trim()));
        Ok(Self {
            url,
            token,
            ca: read_ca_from_environment()?,
            unmanaged_am: Settings::read_unmanaged_am_from_environment()?,
        })
    }

    fn with_fallback(self, fallback: Self) -> Self {
        Self {
            url: self.url.or(fallback.url),
            token: self.token.or(fallback.token),
            ca: self.ca.or(fallback.ca),
            unmanaged_am: self.unmanaged_am.or(fallback.unmanaged_am),
        }
    }
}

/// An empty variable counts as unset.
pub(crate) fn get_environment_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(crate) fn read_ca_from_environment() -> Result<Option<CaBundle>> {
    get_environment_variable(variables::CA)
        .map(CaBundle::try_from)
        .transpose()
        .map_err(|error| Error::Settings(format!("{}: {error}", variables::CA)))
}

fn get_base_directory(name: &str, home_relative_path: &str) -> PathBuf {
    get_environment_variable(name)
        .map_or_else(|| std::env::home_dir().unwrap_or_default().join(home_relative_path), PathBuf::from)
        .join("heddle")
}

/// The default `--dir` of the command `heddle DAEMON`.
pub fn get_default_directory(daemon: &str) -> PathBuf {
    get_base_directory("XDG_STATE_HOME", ".local/state").join(daemon)
}

impl Settings {
    /// Reads `overrides`, then `HEDDLE_*` variables, then the file. With no file named, that is
    /// `heddle/client.toml` in the user's config directory, and then the `client.toml` of a local daemon.
    pub fn load(overrides: Overrides) -> Result<Self> {
        let flags = SettingsLayer { url: overrides.url, token: None, ca: None, unmanaged_am: overrides.unmanaged_am };
        let mut merged = flags.with_fallback(SettingsLayer::from_environment()?);
        let get_user_config_path = || get_base_directory("XDG_CONFIG_HOME", ".config").join("client.toml");
        if let Some(config_path) =
            overrides.config.or_else(|| get_environment_variable("HEDDLE_CONFIG").map(PathBuf::from))
        {
            merged = merged.with_fallback(SettingsLayer::from_file(&config_path)?);
        } else {
            if get_user_config_path().exists() {
                merged = merged.with_fallback(SettingsLayer::from_file(&get_user_config_path())?);
            }
            let mut daemon_config_paths =
                ["local", "resourcemanager"].map(|daemon| get_default_directory(daemon).join("client.toml"));
            daemon_config_paths
                .sort_by_key(|path| std::cmp::Reverse(path.metadata().and_then(|file| file.modified()).ok()));
            for daemon_config_path in daemon_config_paths.iter().filter(|path| path.exists()) {
                let daemon_layer = SettingsLayer::from_file(daemon_config_path)?;
                // Its token must not be sent to another cluster.
                if merged.url.is_none() || merged.url == daemon_layer.url {
                    merged = merged.with_fallback(daemon_layer);
                }
            }
        }
        let build_missing_token_error = || {
            Error::Settings(format!(
                "no cluster is set up: start one with `heddle local`, or put its `url` and your `token` in {}",
                get_user_config_path().display()
            ))
        };
        let url = merged.url.unwrap_or_else(|| DEFAULT_URL.parse().expect("the default URL is valid"));
        Ok(Self {
            url,
            token: merged.token.ok_or_else(build_missing_token_error)?,
            ca: merged.ca,
            unmanaged_am: merged.unmanaged_am.unwrap_or(false),
        })
    }

    /// Parses `HEDDLE_UNMANAGED_AM`, if it is set.
    pub fn read_unmanaged_am_from_environment() -> Result<Option<bool>> {
        match get_environment_variable("HEDDLE_UNMANAGED_AM").map(|value| value.to_ascii_lowercase()).as_deref() {
            None => Ok(None),
            Some("true" | "1" | "yes") => Ok(Some(true)),
            Some("false" | "0" | "no") => Ok(Some(false)),
            Some(other) => Err(Error::Settings(format!("HEDDLE_UNMANAGED_AM is {other:?}; set it to true or false"))),
        }
    }
}
