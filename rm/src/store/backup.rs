//! Backup and restore of a SQLite database. PostgreSQL has its own tools.

use std::{
    fs, io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use heddle_protocol::UserToken;
use heddle_transport::{files::FileError, read_wall_time};
use sqlx::{AnyConnection, ConnectOptions, Connection};

use super::{
    Database, Result, StoreError,
    database::append_path_suffix,
    decode_token, extend_revocation_file,
    integrity::get_marker_path,
    revocations::{SELECT_UNEXPIRED_SQL, decode_revocation},
};
use crate::records::Revocation;

/// Container ids contain the epoch, and those issued after the backup must not be issued again.
const RESTORE_EPOCH_INCREMENT: i64 = 1000;

pub struct RestoredDatabase {
    /// The path that the replaced database was moved to.
    pub replaced_path: Option<PathBuf>,
    /// Whether the replaced database or the revocation file records the credentials revoked since the backup.
    pub has_revocation_history: bool,
}

async fn connect_to_existing_database(database: &Path) -> Result<AnyConnection> {
    fs::metadata(database).map_err(FileError::build_mapper("read", database))?;
    Ok(Database::Sqlite(database.into()).get_connect_options()?.connect().await?)
}

/// Writes a consistent copy to a new file, also while a resource manager runs.
pub async fn back_up_database(database: &Path, copy_path: &Path) -> Result<()> {
    let mut connection = connect_to_existing_database(database).await?;
    let result = copy_database(&mut connection, copy_path).await;
    _ = connection.close().await;
    result
}

pub(super) async fn copy_database(connection: &mut AnyConnection, copy_path: &Path) -> Result<()> {
    // The copy will contain the signing key, so it gets mode 0600 before it has any content.
    let file = fs::File::options()
        .create_new(true)
        .write(true)
        .mode(0o600)
        .open(copy_path)
        .map_err(FileError::build_mapper("create", copy_path))?;
    if let Err(error) =
        sqlx::query("VACUUM INTO $1").bind(copy_path.to_string_lossy().into_owned()).execute(connection).await
    {
        _ = fs::remove_file(copy_path);
        return Err(error.into());
    }
    Ok(file.sync_all().map_err(FileError::build_mapper("write", copy_path))?)
}

/// The credentials stored in a database.
struct Credentials {
    secret: String,
    /// The epoch and the commit count.
    commit_position: (i64, i64),
    tokens: Vec<UserToken>,
    revocations: Vec<Revocation>,
}

async fn read_credentials(database: &Path) -> Result<Credentials> {
    let mut connection = connect_to_existing_database(database).await?;
    let read = async {
        let (secret, epoch, commit_count) =
            sqlx::query_as("SELECT secret, epoch, beat FROM cluster").fetch_one(&mut connection).await?;
        let tokens = sqlx::query_scalar("SELECT record FROM tokens").fetch_all(&mut connection).await?;
        let tokens = tokens.into_iter().map(decode_token).collect::<Result<_>>()?;
        // A database of Heddle 0.1.0 has no such table.
        let rows = sqlx::query_as(SELECT_UNEXPIRED_SQL)
            .bind(read_wall_time().as_millis() as i64)
            .fetch_all(&mut connection)
            .await;
        let revocations = rows.unwrap_or_default().into_iter().map(decode_revocation).collect();
        Ok(Credentials { secret, commit_position: (epoch, commit_count), tokens, revocations })
    };
    let credentials = read.await;
    _ = connection.close().await;
    credentials
}

fn find_later_revocations(backup: &Credentials, replaced_credentials: Credentials) -> Vec<Revocation> {
    // Across an earlier restore, a token may be missing because it is newer than that backup.
    let is_later_state = replaced_credentials.commit_position >= backup.commit_position
        && replaced_credentials.commit_position.0 - backup.commit_position.0 < RESTORE_EPOCH_INCREMENT / 2;
    let is_deleted = |token: &&UserToken| {
        !replaced_credentials.tokens.iter().any(|remaining_token| remaining_token.to_claims() == token.to_claims())
    };
    let deleted_tokens = backup.tokens.iter().filter(|_| is_later_state).filter(is_deleted).map(Revocation::from_token);
    deleted_tokens.chain(replaced_credentials.revocations.iter().cloned()).collect()
}

/// Replaces `database` with a checked copy of `backup`, and adds what the old database had revoked to
/// `revocation_file`. The caller must hold the directory's lock.
pub async fn restore_database(backup: &Path, database: &Path, revocation_file: &Path) -> Result<RestoredDatabase> {
    let staging_path = append_path_suffix(database, ".restoring");
    _ = fs::remove_file(&staging_path);
    // Copying through SQLite reads every page, so a corrupt backup is detected here.
    back_up_database(backup, &staging_path).await?;
    let Ok(restored_credentials) = read_credentials(&staging_path).await else {
        _ = fs::remove_file(&staging_path);
        return Err(StoreError::Corrupt("it holds no Heddle cluster".into()));
    };
    let replaced_credentials = read_credentials(database)
        .await
        .ok()
        .filter(|replaced_credentials| replaced_credentials.secret == restored_credentials.secret);
    // A second restore of one backup must not repeat the epochs that followed the first.
    let epoch =
        restored_credentials.commit_position.0.max(
            replaced_credentials.as_ref().map_or(0, |replaced_credentials| replaced_credentials.commit_position.0),
        ) + RESTORE_EPOCH_INCREMENT;
    let mut connection = connect_to_existing_database(&staging_path).await?;
    sqlx::query("UPDATE cluster SET epoch = $1").bind(epoch).execute(&mut connection).await?;
    connection.close().await?;
    let has_revocation_history = replaced_credentials.is_some() || revocation_file.exists();
    if let Some(replaced_credentials) = replaced_credentials {
        extend_revocation_file(revocation_file, find_later_revocations(&restored_credentials, replaced_credentials))?;
    }
    _ = fs::remove_file(get_marker_path(database));
    let replaced_path = append_path_suffix(database, &format!(".replaced-{}", read_wall_time().as_millis()));
    for suffix in ["", "-wal", "-shm"] {
        match fs::rename(append_path_suffix(database, suffix), append_path_suffix(&replaced_path, suffix)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(FileError::build_mapper("move", database)(error).into());
            }
            _ => {}
        }
    }
    fs::rename(&staging_path, database).map_err(FileError::build_mapper("replace", database))?;
    Ok(RestoredDatabase { replaced_path: replaced_path.exists().then_some(replaced_path), has_revocation_history })
}
