//! The database's location, and everything that differs between SQLite and PostgreSQL.

use std::{
    fmt,
    fs::File,
    io::ErrorKind,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use heddle_protocol::tokens::Secret;
use heddle_transport::files::FileError;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{AnyConnection, ConnectOptions, any::AnyConnectOptions, migrate::Migrator};

use super::{Result, StoreError};

static SQLITE_MIGRATIONS: Migrator = sqlx::migrate!("./migrations/sqlite");
static POSTGRES_MIGRATIONS: Migrator = sqlx::migrate!("./migrations/postgres");

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(500);

/// `FULL` syncs the write-ahead log at each commit, so that a power failure loses no acknowledged commit.
/// The sizes let the log hold several full batches between checkpoints. `secure_delete` zeroes deleted secrets.
const SQLITE_SETUP_SQL: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY; \
    PRAGMA cache_size = -4096; PRAGMA wal_autocheckpoint = 3000; PRAGMA journal_size_limit = 16777216; \
    PRAGMA secure_delete = ON";
/// A leader that is suspended during a commit holds the lock on the `cluster` row. The server must end that session,
/// so that a standby can take over.
const POSTGRES_SETUP_SQL: &str = "SET idle_in_transaction_session_timeout = '2s'; SET client_min_messages = warning";

/// SQLite joins tables in the order in which they are named.
const SQLITE_RESTORE_CONTAINERS_SQL: &str = "
    SELECT containers.record FROM apps CROSS JOIN blocks CROSS JOIN containers
    WHERE retired = 0 AND blocks.app = apps.number AND blocks.needed_until > acknowledged
    AND containers.app = blocks.app AND containers.attempt = blocks.attempt
    AND serial BETWEEN first_serial AND last_serial AND containers.needed_until > acknowledged";
/// Without `OFFSET 0`, the planner may compare each of an app's containers with each of its blocks.
const POSTGRES_RESTORE_CONTAINERS_SQL: &str = "
    SELECT needed.record FROM apps JOIN blocks ON blocks.app = apps.number CROSS JOIN LATERAL (
        SELECT record FROM containers WHERE app = blocks.app AND attempt = blocks.attempt
        AND serial BETWEEN first_serial AND last_serial AND needed_until > acknowledged OFFSET 0
    ) AS needed WHERE retired = 0 AND blocks.needed_until > acknowledged";

#[derive(Debug, Clone)]
pub enum Database {
    Sqlite(PathBuf),
    /// The URL may hold a password.
    Postgres(Secret),
}

impl Database {
    /// Whether several resource managers may use the database. A file lock limits SQLite to one.
    pub fn supports_standby(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub(super) fn get_migrator(&self) -> &'static Migrator {
        if self.supports_standby() { &POSTGRES_MIGRATIONS } else { &SQLITE_MIGRATIONS }
    }

    /// Selects the records of the containers that a restart loads.
    pub(super) fn get_restore_containers_sql(&self) -> &'static str {
        if self.supports_standby() { POSTGRES_RESTORE_CONTAINERS_SQL } else { SQLITE_RESTORE_CONTAINERS_SQL }
    }

    pub(super) fn get_connect_options(&self) -> Result<AnyConnectOptions> {
        sqlx::any::install_default_drivers();
        let options = match self {
            Self::Sqlite(path) => {
                let path = std::path::absolute(path).map_err(FileError::build_mapper("find", path))?;
                let parts = path
                    .iter()
                    .skip(1)
                    .map(|part| format!("/{}", percent_encode(part.as_encoded_bytes(), NON_ALPHANUMERIC)));
                format!("sqlite://{}", parts.collect::<String>()).parse::<AnyConnectOptions>()
            }
            Self::Postgres(url) => url.expose().parse(),
        };
        Ok(options?.disable_statement_logging())
    }

    /// Returns once the database server responds, even if it rejects the login. It may start later than Heddle.
    pub async fn wait_until_reachable(&self) {
        // PostgreSQL's codes for connection failures, too many connections, and a server that starts or stops.
        const TRANSIENT_CODE_PREFIXES: [&str; 3] = ["08", "53300", "57P0"];
        let (Self::Postgres(_), Ok(options)) = (self, self.get_connect_options()) else { return };
        let mut last_cause = String::new();
        loop {
            let cause = match tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await {
                Err(elapsed) => elapsed.to_string(),
                // A certificate that fails verification is reported as invalid data.
                Ok(Err(sqlx::Error::Io(error))) if error.kind() != ErrorKind::InvalidData => error.to_string(),
                Ok(Err(sqlx::Error::Database(error)))
                    if error
                        .code()
                        .is_some_and(|code| TRANSIENT_CODE_PREFIXES.iter().any(|prefix| code.starts_with(prefix))) =>
                {
                    error.message().into()
                }
                Ok(_) => return,
            };
            if cause != last_cause {
                tracing::error!(database = %self, cause, "cannot reach the database; retrying until it responds");
                last_cause = cause;
            }
            tokio::time::sleep(CONNECT_RETRY_DELAY).await;
        }
    }

    pub(super) async fn open_connection(&self, may_create: bool) -> Result<AnyConnection> {
        if let Self::Sqlite(path) = self
            && !path.metadata().is_ok_and(|metadata| metadata.len() > 0)
        {
            if !may_create {
                return Err(StoreError::Corrupt("it is missing or empty".into()));
            }
            // The file contains the signing key. SQLite gives its write-ahead log the same mode.
            File::options()
                .create(true)
                .append(true)
                .mode(0o600)
                .open(path)
                .map_err(FileError::build_mapper("create", path))?;
        }
        let mut connection = self.get_connect_options()?.connect().await?;
        sqlx::raw_sql(if self.supports_standby() { POSTGRES_SETUP_SQL } else { SQLITE_SETUP_SQL })
            .execute(&mut connection)
            .await?;
        Ok(connection)
    }
}

impl FromStr for Database {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, &'static str> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(Secret::new(url))),
            Some(("sqlite", path)) if !path.contains(['?', ':']) => {
                Ok(Self::Sqlite(path.strip_prefix("//").unwrap_or(path).into()))
            }
            _ => Err("the database must be postgres://USER@HOST/NAME or sqlite:PATH"),
        }
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self, self.get_connect_options()) {
            (Self::Sqlite(path), _) => path.display().fmt(f),
            (Self::Postgres(_), Ok(AnyConnectOptions { database_url: url, .. })) => {
                write!(
                    f,
                    "postgres://{}:{}{}",
                    url.host_str().unwrap_or_default(),
                    url.port().unwrap_or(5432),
                    url.path()
                )
            }
            (Self::Postgres(_), Err(_)) => f.write_str("postgres://"),
        }
    }
}

pub(super) fn append_path_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
