//! Commits a batch in one transaction, in as few statements as its tables allow.

use std::{collections::BTreeMap, fmt::Write};

use heddle_protocol::{AppId, AppSpec, AttemptId};
use sqlx::{AnyConnection, Arguments, AssertSqlSafe, any::AnyArguments};

use super::{Result, StoreError, StoreWriter, encode_json, integrity::IntegrityGuard};
use crate::records::{AppRow, ContainerBlock, Stored, WriteBatch, container_record};

/// Up to this many rows, a SQLite transaction is sent to its connection's thread as one multi-statement string.
const MAX_SMALL_BATCH_ROW_COUNT: usize = 24;

enum SqlValue {
    Number(i64),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Statement {
    /// With `?` for each value.
    sql: String,
    values: Vec<SqlValue>,
    row_count: usize,
    /// Whether to bypass the prepared statement cache.
    is_uncached: bool,
}

impl Statement {
    pub fn new_uncached(sql: String) -> Self {
        Self { sql, is_uncached: true, ..Self::default() }
    }

    fn with_number(mut self, number: impl TryInto<i64>) -> Self {
        self.values.push(SqlValue::Number(number.try_into().unwrap_or(i64::MAX)));
        self
    }

    fn with_text(mut self, text: impl Into<Option<String>>) -> Self {
        self.values.push(SqlValue::Text(text.into()));
        self
    }

    fn with_bytes(mut self, bytes: Vec<u8>) -> Self {
        self.values.push(SqlValue::Bytes(bytes));
        self
    }

    fn append_statement(mut self, next: Self) -> Self {
        self.sql = format!("{};{}", self.sql, next.sql);
        self.values.extend(next.values);
        self.is_uncached |= next.is_uncached;
        self
    }

    /// PostgreSQL requires numbered parameters. SQLite would do a linear search for each numbered parameter.
    async fn execute(self, connection: &mut AnyConnection, has_numbered_parameters: bool) -> Result<u64> {
        let append_numbered_part = |mut sql: String, (index, part): (usize, &str)| {
            _ = if index == 0 { write!(sql, "{part}") } else { write!(sql, "${index}{part}") };
            sql
        };
        let sql = if has_numbered_parameters {
            self.sql.split('?').enumerate().fold(String::new(), append_numbered_part)
        } else {
            self.sql
        };
        let mut arguments = AnyArguments::default();
        arguments.reserve(self.values.len(), 0);
        let query = sqlx::query_with(AssertSqlSafe(sql), arguments).persistent(!self.is_uncached);
        let query = self.values.into_iter().fold(query, |query, value| match value {
            SqlValue::Number(number) => query.bind(number),
            SqlValue::Text(text) => query.bind(text),
            SqlValue::Bytes(bytes) => query.bind(bytes),
        });
        Ok(query.execute(connection).await?.rows_affected())
    }
}

impl From<&str> for Statement {
    fn from(sql: &str) -> Self {
        Self { sql: sql.into(), ..Self::default() }
    }
}

/// Keeps the number of distinct statements within the capacity of the prepared statement cache.
const ROWS_PER_STATEMENT: [usize; 15] = [256, 128, 64, 32, 16, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1];

struct Table {
    name: &'static str,
    column_count: usize,
    on_conflict: &'static str,
}

const APPS: Table = Table {
    name: "apps",
    column_count: 9,
    on_conflict: "(number) DO UPDATE SET queue = excluded.queue, state = excluded.state, retired = excluded.retired, \
                  acknowledged = excluded.acknowledged, record = excluded.record, size = excluded.size",
};
const SPECS: Table = Table { name: "specs", column_count: 2, on_conflict: "DO NOTHING" };
const TITLES: Table = Table { name: "titles", ..SPECS };
const SECRETS: Table = Table { name: "secrets", ..SPECS };
const REVOCATIONS: Table = Table { name: "revocations", column_count: 3, ..SPECS };
const ASKS: Table =
    Table { name: "asks", column_count: 4, on_conflict: "(app, attempt, id) DO UPDATE SET record = excluded.record" };
const CONTAINERS: Table = Table {
    name: "containers",
    column_count: 5,
    on_conflict: "(app, attempt, serial) DO UPDATE SET needed_until = excluded.needed_until, record = excluded.record",
};
const BLOCKS: Table = Table {
    name: "blocks",
    column_count: 5,
    on_conflict: "(app, attempt, first_serial) DO UPDATE SET needed_until = excluded.needed_until",
};
const NODES: Table =
    Table { name: "nodes", column_count: 2, on_conflict: "(id) DO UPDATE SET record = excluded.record" };
const TOKENS: Table = Table { name: "tokens", ..NODES };
const UPLOADS: Table = Table { name: "uploads", ..NODES };
const RESERVED_APP_IDS: Table = Table { name: "reserved_app_ids", ..NODES };
const RESERVATIONS: Table = Table { name: "reservations", ..NODES };

impl Table {
    fn upsert_rows<T>(
        &self,
        rows: impl ExactSizeIterator<Item = T>,
        bind: impl Fn(Statement, T) -> Statement,
        statements: &mut Vec<Statement>,
    ) {
        let build_sql = |row_count| {
            format!(
                "INSERT INTO {} VALUES {} ON CONFLICT {}",
                self.name,
                format_parameter_tuples(row_count, self.column_count),
                self.on_conflict
            )
        };
        push_chunked_statements(rows, build_sql, bind, statements);
    }

    fn upsert_or_delete_rows<T>(
        &self,
        rows: &BTreeMap<impl ToString, Option<T>>,
        encode: impl Fn(&T) -> String,
        statements: &mut Vec<Statement>,
    ) {
        let upserted_rows: Vec<_> = rows.iter().filter_map(|(id, row)| Some((id, row.as_ref()?))).collect();
        self.upsert_rows(
            upserted_rows.into_iter(),
            |query, (id, row)| query.with_text(id.to_string()).with_text(encode(row)),
            statements,
        );
        let deleted_ids =
            rows.iter().filter(|(_, row)| row.is_none()).map(|(id, _)| id.to_string()).collect::<Vec<_>>();
        let build_sql =
            |row_count| format!("DELETE FROM {} WHERE id IN {}", self.name, format_parameter_tuples(1, row_count));
        push_chunked_statements(deleted_ids.into_iter(), build_sql, Statement::with_text, statements);
    }
}

/// `(?,?),(?,?)`
fn format_parameter_tuples(row_count: usize, column_count: usize) -> String {
    vec![format!("({})", vec!["?"; column_count].join(",")).as_str(); row_count].join(",")
}

fn push_chunked_statements<T>(
    mut rows: impl ExactSizeIterator<Item = T>,
    build_sql: impl Fn(usize) -> String,
    bind: impl Fn(Statement, T) -> Statement,
    statements: &mut Vec<Statement>,
) {
    while let Some(row_count) = ROWS_PER_STATEMENT.into_iter().find(|row_count| *row_count <= rows.len()) {
        statements.push(
            rows.by_ref()
                .take(row_count)
                .fold(Statement { sql: build_sql(row_count), row_count, ..Statement::default() }, &bind),
        );
    }
}

pub(super) fn get_app_number(app: AppId) -> i64 {
    app.number.into()
}

fn build_statements(
    WriteBatch {
        apps,
        specs,
        asks,
        containers,
        blocks,
        nodes,
        tokens,
        reservations,
        uploads,
        revocations,
        reserved_app_ids,
    }: &WriteBatch,
) -> Vec<Statement> {
    let mut statements = Vec::new();
    let bind_app = |query: Statement, row: &AppRow| {
        let retired_at = row.app.ended_at.filter(|_| !row.is_live).map_or(0, |ended_at| ended_at.as_millis().max(1));
        let query = query.with_number(row.app.id.number).with_text(row.app.user.to_string());
        let query = query
            .with_text(row.idempotency_key.as_ref().map(|idempotency_key| idempotency_key.key.clone()))
            .with_text(row.app.queue.to_string());
        let query = query
            .with_text(Stored(&row.app.state).to_string())
            .with_number(retired_at)
            .with_number(row.allocate_progress.acknowledged_cursor);
        query.with_text(encode_json(row)).with_number(row.estimate_stored_size())
    };
    APPS.upsert_rows(apps.values(), bind_app, &mut statements);
    let encode_spec = |spec: &AppSpec| {
        if spec.has_secrets() { encode_json(&spec.without_secret_values()) } else { encode_json(spec) }
    };
    SPECS.upsert_rows(
        specs.iter(),
        |query, (id, spec)| query.with_number(id.number).with_text(encode_spec(spec)),
        &mut statements,
    );
    let build_title =
        |spec: &AppSpec| spec.tags.iter().fold(spec.get_display_name(), |title, tag| title + "\n" + tag).to_lowercase();
    TITLES.upsert_rows(
        specs.iter(),
        |query, (id, spec)| query.with_number(id.number).with_text(build_title(spec)),
        &mut statements,
    );
    let bind_attempt =
        |query: Statement, attempt: AttemptId| query.with_number(attempt.app.number).with_number(attempt.number);
    ASKS.upsert_rows(
        asks.values(),
        |query, row| bind_attempt(query, row.attempt).with_number(row.id).with_text(encode_json(row)),
        &mut statements,
    );
    CONTAINERS.upsert_rows(
        containers.iter(),
        |query, (id, row)| {
            bind_attempt(query, id.attempt)
                .with_number(id.serial)
                .with_number(row.get_retention_cursor())
                .with_bytes(container_record::encode_container_row(row))
        },
        &mut statements,
    );
    BLOCKS.upsert_rows(
        blocks.iter(),
        |query, (ContainerBlock { first_id, last_id }, retention_cursor)| {
            bind_attempt(query, first_id.attempt)
                .with_number(first_id.serial)
                .with_number(last_id.serial)
                .with_number(*retention_cursor)
        },
        &mut statements,
    );
    NODES.upsert_or_delete_rows(nodes, encode_json, &mut statements);
    TOKENS.upsert_or_delete_rows(tokens, |row| encode_json(&Stored(row)), &mut statements);
    RESERVATIONS.upsert_or_delete_rows(reservations, |row| encode_json(&Stored(row)), &mut statements);
    RESERVED_APP_IDS.upsert_or_delete_rows(reserved_app_ids, encode_json, &mut statements);
    UPLOADS.upsert_or_delete_rows(uploads, encode_json, &mut statements);
    REVOCATIONS.upsert_rows(
        revocations.iter(),
        |query, row| query.with_text(row.id.clone()).with_text(row.owner.clone()).with_number(row.expires_at),
        &mut statements,
    );
    statements
}

impl StoreWriter {
    /// If `writes` is empty, this only renews the lease. After an error, drop the writer to roll back.
    pub async fn commit_writes(&mut self, writes: &WriteBatch) -> Result<()> {
        let mut statements = build_statements(writes);
        let has_ended = |id: &AppId| writes.apps.get(id).is_some_and(|row| row.app.state.has_ended());
        let apps_gaining_secrets: Vec<_> =
            writes.specs.iter().filter(|(id, spec)| spec.has_secrets() && !has_ended(id)).collect();
        SECRETS.upsert_rows(
            apps_gaining_secrets.iter(),
            |query, (id, spec)| query.with_number(id.number).with_bytes(self.cipher.encrypt_secrets(spec)),
            &mut statements,
        );
        let apps_losing_secrets: Vec<_> =
            writes.apps.keys().filter(|id| self.apps_with_secrets.contains(&id.number) && has_ended(id)).collect();
        let build_delete_sql =
            |row_count| format!("DELETE FROM secrets WHERE app IN {}", format_parameter_tuples(1, row_count));
        push_chunked_statements(
            apps_losing_secrets.iter(),
            build_delete_sql,
            |query, id| query.with_number(id.number),
            &mut statements,
        );
        self.commit_statements(statements).await?;
        self.apps_with_secrets.extend(apps_gaining_secrets.iter().map(|(id, _)| id.number));
        apps_losing_secrets.iter().for_each(|id| _ = self.apps_with_secrets.remove(&id.number));
        self.has_deleted_secrets |= !self.supports_standby && !apps_losing_secrets.is_empty();
        Ok(())
    }

    pub(super) async fn commit_statements(&mut self, mut statements: Vec<Statement>) -> Result<()> {
        if !self.supports_standby {
            statements.push("UPDATE cluster SET beat = beat + 1".into());
        }
        let result = self.execute_transaction(statements).await;
        self.verify_files().await.and(result)?;
        self.integrity_guard.iter_mut().for_each(IntegrityGuard::record_commit);
        Ok(())
    }

    async fn execute_transaction(&mut self, statements: Vec<Statement>) -> Result<()> {
        let (connection, supports_standby) = (&mut self.connection, self.supports_standby);
        if !supports_standby
            && statements.iter().map(|statement| statement.row_count).sum::<usize>() <= MAX_SMALL_BATCH_ROW_COUNT
        {
            let combined_statement =
                statements.into_iter().chain(["COMMIT".into()]).fold("BEGIN".into(), Statement::append_statement);
            return combined_statement.execute(connection, false).await.map(drop);
        }
        Statement::from("BEGIN").execute(connection, supports_standby).await?;
        // The row stays locked until the commit, so a takeover is ordered entirely before or after this transaction.
        let build_fence_statement =
            || Statement::from("UPDATE cluster SET beat = beat + 1 WHERE epoch = ?").with_number(self.epoch);
        if supports_standby && build_fence_statement().execute(connection, true).await? == 0 {
            return Err(StoreError::Fenced);
        }
        for statement in statements.into_iter().chain(["COMMIT".into()]) {
            statement.execute(connection, supports_standby).await?;
        }
        Ok(())
    }
}
