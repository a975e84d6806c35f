//! The resource manager's state directory (`--dir`), and the files in it that other programs read.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use heddle_transport::{
    ConnectionConfig,
    files::{self, FileError},
};

/// Holds the directory's lock.
pub struct StateDirectory {
    path: PathBuf,
    _lock: File,
}

impl StateDirectory {
    pub const CLIENT_FILE: &str = "client.toml";
    pub const DATABASE_FILE: &str = "heddle.db";
    pub const JOIN_FILE: &str = "join-token";
    pub const REVOCATION_FILE: &str = "revocations.json";
    /// The default file store.
    pub const STORE_DIRECTORY: &str = "store";
    /// Holds the value of `--store`, for `heddle backup` and `heddle restore`.
    pub const STORE_LOCATION_FILE: &str = "store-location";

    /// None if another process holds the lock.
    pub async fn lock(path: &Path) -> Result<Option<Self>, FileError> {
        files::create_directory(path)?;
        Ok(files::lock_file(&path.join("resourcemanager.lock"))
            .await?
            .map(|lock| Self { path: path.into(), _lock: lock }))
    }

    pub(crate) fn get_file_path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Whether a cluster was ever started in this directory. If so, an empty database indicates data loss.
    pub(crate) fn is_initialized(&self) -> bool {
        self.get_file_path(Self::JOIN_FILE).exists()
    }

    /// Sets `url`, `token` and `ca` in a file, and keeps any settings that a user added.
    pub(crate) fn write_connection_config(&self, name: &str, config: &ConnectionConfig) -> Result<(), FileError> {
        let path = self.get_file_path(name);
        let mut table: toml::Table = files::read_toml(&path).unwrap_or_default();
        table.insert("url".into(), config.url.to_string().into());
        table.insert("token".into(), config.token.expose().into());
        match &config.ca {
            Some(ca_bundle) => table.insert("ca".into(), ca_bundle.as_pem().into()),
            None => table.remove("ca"),
        };
        files::write_private_file(&path, table.to_string())
    }
}
