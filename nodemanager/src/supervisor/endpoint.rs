//! The supervisor's lock file and socket. Both are recreated if they are deleted, for example by a temp file cleaner.

use std::{
    fs::{self, File},
    io,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        net,
    },
    time::Duration,
};

use heddle_transport::files;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::mpsc,
    task::{JoinHandle, spawn_blocking},
};

use crate::storage::paths::NodePaths;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Endpoint {
    listener: UnixListener,
    lock: File,
    replacements: mpsc::Receiver<Replacement>,
    check_task: JoinHandle<()>,
}

enum Replacement {
    Lock(File),
    Listener(net::UnixListener),
}

/// Returns None if another supervisor holds the lock.
pub fn acquire_lock(paths: &NodePaths) -> io::Result<Option<File>> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(paths.get_supervisor_directory())?;
    files::try_lock_file(&paths.get_supervisor_directory().join("lock")).map_err(io::Error::other)
}

fn bind_socket(paths: &NodePaths) -> io::Result<net::UnixListener> {
    let listener = paths.with_socket(|path| {
        _ = fs::remove_file(path);
        net::UnixListener::bind(path)
    })?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn replace_missing_files(paths: &NodePaths) -> Vec<Replacement> {
    // The node's own directory is gone only if the operator has removed the node.
    if !paths.root().exists() {
        return Vec::new();
    }
    let is_missing = |name| paths.get_supervisor_directory().join(name).symlink_metadata().is_err();
    let lock = is_missing("lock").then(|| acquire_lock(paths).ok()?).flatten().map(Replacement::Lock);
    let has_socket = paths
        .get_supervisor_directory()
        .join(NodePaths::SOCKET_NAME)
        .symlink_metadata()
        .is_ok_and(|metadata| metadata.mode() & libc::S_IFMT == libc::S_IFSOCK);
    let listener = (!has_socket).then(|| bind_socket(paths).ok()).flatten().map(Replacement::Listener);
    lock.into_iter().chain(listener).collect()
}

impl Endpoint {
    pub fn bind(paths: NodePaths, lock: File) -> io::Result<Self> {
        let listener = UnixListener::from_std(bind_socket(&paths)?)?;
        let (sender, replacements) = mpsc::channel(16);
        let check_task = tokio::spawn(async move {
            loop {
                tokio::time::sleep(CHECK_INTERVAL).await;
                let paths = paths.clone();
                for replacement in spawn_blocking(move || replace_missing_files(&paths)).await.unwrap_or_default() {
                    _ = sender.send(replacement).await;
                }
            }
        });
        Ok(Self { listener, lock, replacements, check_task })
    }

    /// Cancel-safe.
    pub async fn accept(&mut self) -> UnixStream {
        loop {
            tokio::select! {
                biased;
                Some(replacement) = self.replacements.recv() => match replacement {
                    Replacement::Lock(lock) => self.lock = lock,
                    Replacement::Listener(listener) => {
                        _ = UnixListener::from_std(listener).map(|listener| self.listener = listener);
                    }
                },
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, _)) => return socket,
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        }
    }

    /// Stops listening.
    pub fn into_lock(self) -> File {
        self.check_task.abort();
        self.lock
    }
}
