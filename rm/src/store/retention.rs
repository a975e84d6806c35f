//! Prunes ended apps by age, count and size, in transactions small enough to run between commits.

use std::time::Duration;

use heddle_protocol::Timestamp;

use super::{Result, Store, StoreWriter, write::Statement};
use crate::records::SizeLimit;

const MAX_APPS_PER_PRUNE: i64 = 200;

/// An ended app is kept while it is within both limits.
#[derive(Debug, Clone, Copy)]
pub struct RetentionPolicy {
    pub max_age: Duration,
    pub max_app_count: u32,
}

impl Store {
    /// Returns the numbers of some apps that are past `retention`, beginning with any that are partly pruned.
    pub async fn find_expired_apps(&self, retention: RetentionPolicy, now: Timestamp) -> Result<Vec<i64>> {
        let cutoff_millis = now.as_millis().saturating_sub(retention.max_age.as_millis() as u64) as i64;
        let by_age_sql = "SELECT number FROM apps WHERE retired <> 0 AND retired < $1 ORDER BY retired LIMIT $2";
        let by_count_sql =
            "SELECT number FROM apps WHERE retired > 0 ORDER BY retired DESC, number DESC LIMIT $2 OFFSET $1";
        for (query, bound) in [(by_age_sql, cutoff_millis), (by_count_sql, retention.max_app_count.into())] {
            let app_numbers =
                sqlx::query_scalar(query).bind(bound).bind(MAX_APPS_PER_PRUNE).fetch_all(&self.pool).await?;
            if !app_numbers.is_empty() {
                return Ok(app_numbers);
            }
        }
        Ok(Vec::new())
    }

    /// Returns the numbers of some ended apps that exceed `limit`: the oldest apps of the user with the largest total.
    /// A user's newest ended app is never included, so that a client that waits for it can read its outcome.
    pub async fn find_oversized_history(&self, limit: SizeLimit) -> Result<Vec<i64>> {
        let by_owner_sql =
            "SELECT owner, CAST(SUM(size) AS BIGINT), COUNT(*) FROM apps WHERE retired > 0 GROUP BY owner";
        let owners: Vec<(String, i64, i64)> = sqlx::query_as(by_owner_sql).fetch_all(&self.pool).await?;
        let total_bytes: u64 = owners.iter().map(|(_, size, _)| *size as u64).sum();
        let largest_owner =
            owners.into_iter().filter(|(_, _, app_count)| *app_count > 1).max_by_key(|(_, size, _)| *size);
        let Some((owner, size, app_count)) = largest_owner else { return Ok(Vec::new()) };
        let mut excess_bytes =
            (size as u64).saturating_sub(limit.per_user).max(total_bytes.saturating_sub(limit.total)) as i64;
        if excess_bytes == 0 {
            return Ok(Vec::new());
        }
        let oldest_apps_sql =
            "SELECT number, size FROM apps WHERE owner = $1 AND retired > 0 ORDER BY retired LIMIT $2";
        let query = sqlx::query_as(oldest_apps_sql).bind(owner).bind(MAX_APPS_PER_PRUNE.min(app_count - 1));
        let apps: Vec<(i64, i64)> = query.fetch_all(&self.pool).await?;
        let apps_to_prune = apps.into_iter().take_while(|(_, size)| {
            excess_bytes -= size;
            excess_bytes + size > 0
        });
        Ok(apps_to_prune.map(|(number, _)| number).collect())
    }
}

impl StoreWriter {
    /// Runs one bounded transaction. Reads omit the apps after the first call; repeat it until their rows are deleted.
    pub async fn prune_apps(&mut self, app_numbers: &[i64]) -> Result<()> {
        let Some(highest_number) = app_numbers.iter().max() else { return Ok(()) };
        let number_list = app_numbers.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
        let empty_apps_sql = format!(
            "SELECT number FROM apps WHERE number IN ({number_list}) AND NOT EXISTS (SELECT 1 FROM containers WHERE app = number)"
        );
        let statements = [
            format!("UPDATE cluster SET highest_pruned = {highest_number} WHERE highest_pruned < {highest_number}"),
            format!("UPDATE apps SET retired = -1 WHERE number IN ({number_list})"),
            format!(
                "DELETE FROM containers WHERE (app, attempt, serial) IN (SELECT app, attempt, serial FROM containers WHERE app IN ({number_list}) LIMIT 2000)"
            ),
            format!("DELETE FROM blocks WHERE app IN ({number_list})"),
            format!("DELETE FROM asks WHERE app IN ({number_list})"),
            format!("DELETE FROM titles WHERE app IN ({number_list})"),
            format!("DELETE FROM specs WHERE app IN ({number_list})"),
            format!("DELETE FROM secrets WHERE app IN ({number_list})"),
            format!("DELETE FROM apps WHERE number IN ({empty_apps_sql})"),
        ];
        self.commit_statements(statements.map(Statement::new_uncached).into()).await
    }
}
