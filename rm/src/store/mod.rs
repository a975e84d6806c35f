//! The database. SQLite and PostgreSQL run the same queries.

mod backup;
mod database;
mod idempotency_keys;
mod integrity;
mod leadership;
mod read;
mod retention;
mod revocation_file;
mod revocations;
mod secrets;
mod write;

use std::sync::Arc;

use heddle_protocol::{Code, Name, Problem, Timestamp, UserToken, tokens::Secret};
use heddle_transport::{files, read_wall_time, tls::CertificateAuthority};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{AnyPool, any::AnyPoolOptions, migrate::MigrateError};

pub use self::{
    backup::{RestoredDatabase, back_up_database, restore_database},
    database::Database,
    leadership::{Lease, StoreWriter},
    read::{AppFilter, ContainerFilter, SortOrder},
    retention::RetentionPolicy,
    revocation_file::{extend_revocation_file, read_revocation_file},
};
use crate::records::{ContainerRow, Stored, container_record};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// A transient failure, such as a full disk or an unreachable database.
    #[error("the database failed: {0}")]
    Unavailable(String),
    /// A permanent failure. No write may follow.
    #[error("{0}")]
    Corrupt(String),
    /// Acknowledged commits are missing from a SQLite database that is otherwise intact.
    #[error("{0}")]
    DataLoss(String),
    /// SQLite's files were deleted or replaced while they were open.
    #[error("{} was deleted or replaced while the resource manager ran", file.display())]
    Unlinked { file: std::path::PathBuf, recovery_copy: Option<std::path::PathBuf> },
    #[error("it was written by a newer Heddle (format {0})")]
    NewerFormat(i64),
    #[error("another resource manager has become the leader")]
    Fenced,
    #[error(transparent)]
    File(#[from] files::FileError),
}

impl StoreError {
    /// Whether the resource manager must exit, because retrying cannot help.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Corrupt(_) | Self::DataLoss(_) | Self::Unlinked { .. } | Self::NewerFormat(_))
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        // SQLITE_CORRUPT with its extended codes, SQLITE_NOTADB, and PostgreSQL's corruption classes.
        const CORRUPTION_CODES: [&str; 7] = ["11", "267", "523", "779", "26", "XX001", "XX002"];
        match &error {
            sqlx::Error::Database(cause) if cause.code().is_some_and(|code| CORRUPTION_CODES.contains(&&*code)) => {
                Self::Corrupt(cause.message().into())
            }
            sqlx::Error::Database(cause) => Self::Unavailable(cause.message().into()),
            sqlx::Error::ColumnDecode { .. } | sqlx::Error::RowNotFound => Self::Corrupt(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<MigrateError> for StoreError {
    fn from(error: MigrateError) -> Self {
        match error {
            MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => cause.into(),
            MigrateError::VersionMissing(version) => Self::NewerFormat(version),
            error => Self::Corrupt(error.to_string()),
        }
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Self::new(Code::Unavailable, format!("{error}; try again"))
    }
}

impl From<StoreError> for heddle_transport::server::ApiError {
    fn from(error: StoreError) -> Self {
        Self(error.into())
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

/// The immutable properties of a cluster.
#[derive(Debug, Clone)]
pub struct ClusterIdentity {
    pub secret: Secret,
    pub created_at: Timestamp,
}

/// Reads from any task. Batches are written through a [`StoreWriter`].
#[derive(Clone)]
pub struct Store {
    database: Database,
    pool: AnyPool,
    highest_keys: Arc<idempotency_keys::HighestKeys>,
}

impl Store {
    /// Opens and migrates the database. Unless `may_create`, a database without a cluster is rejected.
    pub async fn open(database: Database, may_create: bool) -> Result<Self> {
        let mut connection = database.open_connection(may_create).await?;
        if !may_create
            && sqlx::query("SELECT id FROM cluster")
                .fetch_one(&mut connection)
                .await
                .is_err_and(is_missing_row_or_table)
        {
            let cause = "it is empty, although this directory has held a cluster";
            return Err(StoreError::Corrupt(match &database {
                Database::Sqlite(path) => format!("{cause}, so it or {}-wal was deleted or truncated", path.display()),
                _ => cause.into(),
            }));
        }
        if let Database::Sqlite(path) = &database
            && !may_create
        {
            integrity::verify_commit_marker(path, &mut connection).await?;
        }
        database.get_migrator().run(&mut connection).await?;
        let pool = AnyPoolOptions::new()
            .max_connections(4)
            .test_before_acquire(database.supports_standby())
            .acquire_timeout(std::time::Duration::from_secs(5))
            .connect_lazy_with(database.get_connect_options()?);
        let store = Self { database, pool, highest_keys: Arc::default() };
        // The pool connects before `connection` closes, or SQLite would checkpoint and delete its write-ahead log.
        sqlx::query("INSERT INTO cluster VALUES (1, $1, $2, 0, 0, '', 0, 0) ON CONFLICT DO NOTHING")
            .bind(files::generate_secret().expose())
            .bind(read_wall_time().as_millis() as i64)
            .execute(&store.pool)
            .await?;
        Ok(store)
    }

    /// Closes the read connections. The last connection to close removes SQLite's write-ahead log.
    pub async fn close(&self) {
        self.pool.close().await;
    }

    /// The bytes in a SQLite file's free pages, which it reuses before it grows.
    pub async fn get_reusable_bytes(&self) -> Result<u64> {
        let query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
        Ok(sqlx::query_scalar::<_, i64>(query).fetch_one(&self.pool).await? as u64)
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub async fn get_identity(&self) -> Result<ClusterIdentity> {
        let (secret, created_at): (String, i64) =
            sqlx::query_as("SELECT secret, created FROM cluster").fetch_one(&self.pool).await?;
        Ok(ClusterIdentity { secret: Secret::new(secret), created_at: Timestamp::from_millis(created_at as u64) })
    }

    /// Returns the admin's token record, creating it if it is missing.
    pub async fn get_or_create_admin_token(&self, account: Name) -> Result<UserToken> {
        let name = Name::from_static(UserToken::ADMIN);
        let new_token = UserToken { admin: true, ..UserToken::new(name.clone(), name, account, read_wall_time()) };
        let insert = sqlx::query("INSERT INTO tokens VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(UserToken::ADMIN).bind(encode_json(&Stored(&new_token))).execute(&self.pool).await?;
        self.get_admin_token().await
    }

    pub async fn get_admin_token(&self) -> Result<UserToken> {
        let select = sqlx::query_scalar("SELECT record FROM tokens WHERE id = $1");
        decode_token(select.bind(UserToken::ADMIN).fetch_one(&self.pool).await?)
    }

    /// Returns the cluster's certificate authority, storing `new_authority` if there is none.
    pub async fn get_or_insert_authority(&self, new_authority: &CertificateAuthority) -> Result<CertificateAuthority> {
        sqlx::query("INSERT INTO authority VALUES (1, $1) ON CONFLICT DO NOTHING")
            .bind(encode_json(new_authority))
            .execute(&self.pool)
            .await?;
        decode_json(sqlx::query_scalar("SELECT record FROM authority").fetch_one(&self.pool).await?)
    }

    /// Stores the URL of the resource manager `manager_id`.
    pub async fn register_resource_manager(&self, manager_id: &str, url: &str) -> Result<()> {
        let upsert =
            sqlx::query("INSERT INTO managers VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET url = excluded.url");
        upsert.bind(manager_id).bind(url).execute(&self.pool).await?;
        Ok(())
    }

    /// The id and URL of every resource manager that has used this database.
    pub async fn list_resource_managers(&self) -> Result<Vec<(String, String)>> {
        Ok(sqlx::query_as("SELECT id, url FROM managers ORDER BY url").fetch_all(&self.pool).await?)
    }
}

fn is_missing_row_or_table(error: sqlx::Error) -> bool {
    // No such table, in SQLite and in PostgreSQL.
    let code = error.as_database_error().and_then(|cause| cause.code());
    matches!(error, sqlx::Error::RowNotFound) || code.is_some_and(|code| code == "1" || code == "42P01")
}

fn encode_json(record: &impl Serialize) -> String {
    // Enough capacity for most rows, to avoid reallocation.
    let mut json = Vec::with_capacity(640);
    serde_json::to_writer(&mut json, record).expect("rows are serializable");
    String::from_utf8(json).expect("JSON is valid UTF-8")
}

fn decode_json<T: DeserializeOwned>(record: String) -> Result<T> {
    // The cause is omitted because it may quote a user's environment.
    serde_json::from_str(&record)
        .map_err(|_| StoreError::Corrupt(format!("a stored {} is unreadable", std::any::type_name::<T>())))
}

fn decode_json_records<T: DeserializeOwned>(records: Vec<String>) -> Result<Vec<T>> {
    records.into_iter().map(decode_json).collect()
}

fn decode_token(record: String) -> Result<UserToken> {
    decode_json(record).map(|Stored(token)| token)
}

fn decode_container(record: Vec<u8>) -> Result<ContainerRow> {
    container_record::decode_container_row(record)
        .ok_or_else(|| StoreError::Corrupt("a stored container is unreadable".into()))
}
