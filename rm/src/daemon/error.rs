//! Why a resource manager cannot start or continue, with the remedy.

use std::path::{Path, PathBuf};

use heddle_transport::{ListenError, files::FileError, tls::TlsError};

use crate::{
    state_directory::StateDirectory,
    store::{Database, StoreError},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another resource manager is using {}; stop it, or choose another --dir", .0.display())]
    InUse(PathBuf),
    #[error("cannot use the database {database}: {cause}; {}", suggest_remedy(directory, database, cause))]
    Store { directory: PathBuf, database: Database, cause: StoreError },
    #[error("{0}")]
    QueueFile(String),
    #[error("cannot use --store: {0}")]
    FileStore(String),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    File(#[from] FileError),
}

fn suggest_remedy(directory: &Path, database: &Database, cause: &StoreError) -> String {
    let restore_command = match database {
        Database::Sqlite(path) if *path != directory.join(StateDirectory::DATABASE_FILE) => {
            format!("heddle restore --dir {} --database sqlite:{}", directory.display(), path.display())
        }
        _ => format!("heddle restore --dir {}", directory.display()),
    };
    match (cause, database.supports_standby()) {
        (StoreError::DataLoss(_), _) => {
            format!(
                "restore a backup with `{restore_command} FILE`, or accept the loss with `{restore_command} {database}`"
            )
        }
        (StoreError::Unlinked { recovery_copy: Some(copy_path), .. }, _) => {
            format!("its content was saved, so run `{restore_command} {}`", copy_path.display())
        }
        (StoreError::Unlinked { .. }, _) => format!("restore a backup with `{restore_command} FILE`"),
        (StoreError::NewerFormat(_), _) => "run that version, or restore a backup that this one made".into(),
        (StoreError::Corrupt(_), false) => {
            format!(
                "nothing was changed, so restore a backup with `{restore_command} FILE`, or start anew in another --dir"
            )
        }
        (StoreError::Corrupt(_), true) => {
            "nothing was changed, so restore a backup with pg_restore, or start anew in another --dir".into()
        }
        (_, false) => "check its disk and its permissions".into(),
        (_, true) => "check that the server runs and that --database is right".into(),
    }
}
