//! The global options that say which cluster a command connects to.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use heddle_am_client::{Client, Overrides, Settings, Urls};

#[derive(Args, Clone)]
#[command(next_help_heading = "Settings")]
pub struct ConnectionArgs {
    /// A daemon's options, or a client's settings [a client's default: HEDDLE_CONFIG, or heddle/client.toml in your
    /// config directory]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A client's resource managers, separated by commas [default: HEDDLE_URL, or the file's]
    #[arg(long, global = true)]
    url: Option<Urls>,
}

impl ConnectionArgs {
    pub fn create_client(self, unmanaged_am: Option<bool>) -> Result<Client> {
        self.load_settings(unmanaged_am).map(Client::new)
    }

    pub fn load_settings(self, unmanaged_am: Option<bool>) -> Result<Settings> {
        Ok(Settings::load(Overrides { config: self.config, url: self.url, unmanaged_am })?)
    }
}
