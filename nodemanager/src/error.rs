//! The errors that stop a node manager or keep it from starting.

use std::{io, path::PathBuf};

use heddle_transport::{ListenError, RequestError, files::FileError, tls::TlsError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another node manager is using {}; stop it, or choose another --dir", .0.display())]
    DirectoryInUse(PathBuf),
    #[error("{0}; --join takes the file join-token from the resource manager's directory")]
    Join(FileError),
    #[error("the resource manager refused this node: {0}")]
    Rejected(RequestError),
    #[error("cannot use --shared-account: {0}")]
    SharedAccount(String),
    #[error("the node's key in {} is corrupt; delete the file to join as a new node", .0.display())]
    Key(PathBuf),
    #[error("cannot attach to the node's supervisor: {cause} (its log is {})", log.display())]
    Supervisor { cause: io::Error, log: PathBuf },
    #[error("the resource manager listens on loopback only, so this node must too; start that with --listen first")]
    ManagerOnLoopback,
    #[error("cannot find a route to {url}: {cause}; check the network, or give --listen")]
    NoRoute { url: String, cause: io::Error },
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    File(#[from] FileError),
}
