//! Where a node gets the URLs, the token and the CA certificate of its cluster.

use std::path::PathBuf;

use heddle_transport::{
    ConnectionConfig,
    files::{self, FileError},
};

#[derive(Debug, Clone)]
pub enum JoinSource {
    /// A join file, which is read again after each disconnect.
    File(PathBuf),
    Inline(ConnectionConfig),
}

impl JoinSource {
    pub(crate) fn read_config(&self) -> Result<ConnectionConfig, FileError> {
        match self {
            Self::File(path) => files::read_toml(path),
            Self::Inline(connection_config) => Ok(connection_config.clone()),
        }
    }
}
