//! Reads of committed rows. They use their own connections, and never block the writer.

use std::fmt::Write;

use heddle_protocol::{
    AppId, AppSpec, AppState, Container, ContainerId, ContainerState, LossKind, Name, Page, UserToken,
};
use serde::Deserialize;
use sqlx::AssertSqlSafe;
use utoipa::ToSchema;

use super::{Result, Store, decode_container, decode_json, decode_json_records, decode_token, write::get_app_number};
use crate::records::{AppRow, Stored};

#[derive(Debug, Clone, Default)]
pub struct AppFilter {
    pub user: Option<Name>,
    /// A queue's full name, or else its last part. It also matches the queues below that one.
    pub queue: Option<Name>,
    pub state: Option<AppState>,
    /// A part of the name or of a tag, in any case.
    pub search: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ContainerFilter {
    pub state: Option<ContainerState>,
    /// Matches any of these kinds. An empty list matches every container.
    pub loss_kinds: Vec<LossKind>,
    pub group: Option<Name>,
    pub index: Option<u32>,
}

impl ContainerFilter {
    fn matches_container(&self, container: &Container) -> bool {
        let (slot, reason) = (container.slot.as_ref(), container.loss_reason.as_ref());
        self.state.is_none_or(|state| state == container.state)
            && (self.loss_kinds.is_empty() || reason.is_some_and(|reason| self.loss_kinds.contains(&reason.kind)))
            && self.group.as_ref().is_none_or(|group| slot.is_some_and(|slot| slot.group == *group))
            && self.index.is_none_or(|index| slot.is_some_and(|slot| slot.index == index))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SortOrder {
    #[default]
    Oldest,
    Newest,
}

/// If no single index covers a filter, one read scans at most this many apps or containers.
const MAX_SCAN_ROW_COUNT: u32 = 10_000;
const CONTAINERS_PER_SCAN: usize = 1000;

impl Store {
    pub async fn list_tokens(&self) -> Result<Vec<UserToken>> {
        sqlx::query_scalar("SELECT record FROM tokens")
            .fetch_all(&self.pool)
            .await?
            .into_iter()
            .map(decode_token)
            .collect()
    }

    pub async fn get_last_app_number(&self) -> Result<u32> {
        let query = sqlx::query_as("SELECT highest_pruned, (SELECT COALESCE(MAX(number), 0) FROM apps) FROM cluster");
        let (highest_pruned, highest_stored): (i64, i64) = query.fetch_one(&self.pool).await?;
        Ok(highest_pruned.max(highest_stored) as u32)
    }

    pub async fn get_app(&self, id: AppId) -> Result<Option<AppRow>> {
        let query =
            sqlx::query_scalar("SELECT record FROM apps WHERE number = $1 AND retired >= 0").bind(get_app_number(id));
        let row: Option<AppRow> = query.fetch_optional(&self.pool).await?.map(decode_json).transpose()?;
        Ok(row.filter(|row| row.app.id == id))
    }

    /// The app's owner, and whether it is live. None if no app with this number is stored.
    pub async fn get_app_owner(&self, app_number: u32) -> Result<Option<(String, bool)>> {
        let query = sqlx::query_as("SELECT owner, retired FROM apps WHERE number = $1 AND retired >= 0");
        let row: Option<(String, i64)> = query.bind(i64::from(app_number)).fetch_optional(&self.pool).await?;
        Ok(row.map(|(owner, retired)| (owner, retired == 0)))
    }

    pub async fn get_highest_pruned_number(&self) -> Result<u32> {
        Ok(sqlx::query_scalar::<_, i64>("SELECT highest_pruned FROM cluster").fetch_one(&self.pool).await? as u32)
    }

    /// Whether `id` is not stored but is within the range of ids that have been pruned.
    pub async fn is_pruned(&self, id: AppId) -> Result<bool> {
        let query = sqlx::query_scalar::<_, i64>(
            "SELECT id FROM cluster WHERE $1 BETWEEN 1 AND highest_pruned AND $2 BETWEEN created AND stamp
             AND NOT EXISTS (SELECT 1 FROM apps WHERE number = $1 AND retired >= 0)",
        );
        Ok(query.bind(get_app_number(id)).bind(id.cluster_timestamp as i64).fetch_optional(&self.pool).await?.is_some())
    }

    pub async fn get_spec(&self, id: AppId) -> Result<Option<AppSpec>> {
        let query = sqlx::query_scalar("SELECT record FROM specs WHERE app = $1").bind(get_app_number(id));
        query.fetch_optional(&self.pool).await?.map(decode_json).transpose()
    }

    /// The newest apps whose numbers are below `before`. A page may be short, or empty, and not be the last.
    pub async fn list_apps(&self, filter: &AppFilter, before: Option<u32>, limit: usize) -> Result<Page<AppRow>> {
        let escape_like_pattern =
            |text: &String| text.to_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_");
        let queues = match &filter.queue {
            Some(name) => self.find_matching_queues(name).await?,
            None => Vec::new(),
        };
        let has_several_queues = queues.len() > 1;
        // A name contains no quote and no `$`.
        let other_queues: String = queues.iter().skip(1).map(|queue| format!(", '{queue}'")).collect();
        let queue_predicate = format!("queue IN (${other_queues})");
        let conditions = [
            ("owner = $", filter.user.as_ref().map(Name::to_string)),
            (&queue_predicate, queues.first().or(filter.queue.as_ref()).map(Name::to_string)),
            ("state = $", filter.state.map(|state| Stored(&state).to_string())),
            ("title LIKE $ ESCAPE '!'", filter.search.as_ref().map(|text| format!("%{}%", escape_like_pattern(text)))),
        ];
        let conditions: Vec<_> =
            conditions.into_iter().filter_map(|(predicate, value)| Some((predicate, value?))).collect();
        let (mut before, mut lower_bound) = (before.unwrap_or(u32::MAX), 0);
        let mut has_older = false;
        if conditions.len() > 1 || filter.search.is_some() || has_several_queues {
            let range_sql =
                "SELECT (SELECT COALESCE(MIN(number), 0) FROM apps), (SELECT COALESCE(MAX(number), 0) FROM apps)";
            let (min_number, max_number): (i64, i64) = sqlx::query_as(range_sql).fetch_one(&self.pool).await?;
            before = before.min(max_number as u32 + 1);
            lower_bound = before.saturating_sub(MAX_SCAN_ROW_COUNT);
            has_older = min_number < lower_bound.into();
        }
        let (tables, key_column) = match filter.search {
            Some(_) => ("titles CROSS JOIN apps WHERE number = app AND", "app"),
            None => ("apps WHERE", "number"),
        };
        // `+ 0` prevents the planner from using an index that would require sorting every app.
        let mut sql =
            format!("SELECT record FROM {tables} retired + 0 >= 0 AND {key_column} >= $1 AND {key_column} < $2");
        for (index, (predicate, _)) in conditions.iter().enumerate() {
            _ = write!(sql, " AND {}", predicate.replace('$', &format!("${}", index + 4)));
        }
        _ = write!(sql, " ORDER BY {key_column} DESC LIMIT $3");
        let query = sqlx::query_scalar(AssertSqlSafe(sql))
            .bind(i64::from(lower_bound))
            .bind(i64::from(before))
            .bind(limit as i64 + 1);
        let query = conditions.into_iter().fold(query, |query, (_, value)| query.bind(value));
        let page = Page::from_items(decode_json_records(query.fetch_all(&self.pool).await?)?, limit, |row: &AppRow| {
            row.app.id.number.to_string()
        });
        Ok(Page { next: page.next.or(has_older.then(|| lower_bound.to_string())), ..page })
    }

    /// The queues of stored apps that [`AppFilter::queue`] selects.
    async fn find_matching_queues(&self, name: &Name) -> Result<Vec<Name>> {
        // Skips from each queue to the next in the index. A range would depend on the database's collation.
        let distinct_queues_sql = "WITH RECURSIVE queues (name) AS (
                SELECT MIN(queue) FROM apps
                UNION ALL SELECT (SELECT MIN(queue) FROM apps WHERE queue > name) FROM queues WHERE name IS NOT NULL
            ) SELECT name FROM queues WHERE name IS NOT NULL";
        let stored_queues: Vec<String> = sqlx::query_scalar(distinct_queues_sql).fetch_all(&self.pool).await?;
        let mut queues: Vec<Name> = stored_queues.iter().filter_map(|queue| queue.parse().ok()).collect();
        let find_name = |queue: &Name| format!(".{queue}.").find(&format!(".{name}."));
        let is_full_name = queues.iter().any(|queue| find_name(queue) == Some(0));
        queues.retain(|queue| find_name(queue).is_some_and(|position| position == 0 || !is_full_name));
        Ok(queues)
    }

    /// Returns up to four of the app's containers that have this `sequence`. There are several only if Heddle 0.1.0
    /// granted them, since it numbered the containers of each attempt and each epoch from 1.
    pub async fn find_containers_by_sequence(&self, app: AppId, sequence: u64) -> Result<Vec<ContainerId>> {
        let next_key_sql = "SELECT attempt, serial FROM containers WHERE app = $1 AND (attempt, serial) >= ($2, $3)
                    ORDER BY attempt, serial LIMIT 1";
        let (mut matching_ids, mut scan_start) = (Vec::new(), app.to_attempt_id(0).to_container_id(0, sequence));
        // Skips from each attempt and epoch to the next, since an app can have millions of containers.
        while matching_ids.len() < 4 && scan_start.get_sequence() == sequence {
            let query =
                sqlx::query_as(next_key_sql).bind(get_app_number(app)).bind(i64::from(scan_start.attempt.number));
            let key: Option<(i64, i64)> = query.bind(scan_start.serial as i64).fetch_optional(&self.pool).await?;
            let Some((attempt, serial)) = key else { break };
            let id = ContainerId { attempt: app.to_attempt_id(attempt as u32), serial: serial as u64 };
            matching_ids.extend((id.get_sequence() == sequence).then_some(id));
            scan_start =
                id.attempt.to_container_id(id.get_epoch() as u32 + u32::from(id.get_sequence() >= sequence), sequence);
        }
        Ok(matching_ids)
    }

    /// The caller must have checked that the app exists, since the key omits the cluster timestamp.
    pub async fn get_container(&self, id: ContainerId) -> Result<Option<Container>> {
        let query = sqlx::query_scalar("SELECT record FROM containers WHERE app = $1 AND attempt = $2 AND serial = $3");
        let query =
            query.bind(get_app_number(id.get_app_id())).bind(i64::from(id.attempt.number)).bind(id.serial as i64);
        query.fetch_optional(&self.pool).await?.map(read_container).transpose()
    }

    /// The app's containers that come after `after`, in the order of their grants or its reverse.
    pub async fn list_containers(
        &self,
        app: AppId,
        order: SortOrder,
        after: Option<ContainerId>,
        limit: usize,
    ) -> Result<Vec<Container>> {
        let (initial_attempt, query) = match order {
            SortOrder::Oldest => (
                0,
                "SELECT record FROM containers WHERE app = $1 AND (attempt, serial) > ($2, $3)
                ORDER BY attempt, serial LIMIT $4",
            ),
            SortOrder::Newest => (
                i64::MAX,
                "SELECT record FROM containers WHERE app = $1 AND (attempt, serial) < ($2, $3)
                ORDER BY attempt DESC, serial DESC LIMIT $4",
            ),
        };
        let (attempt, serial) =
            after.map_or((initial_attempt, 0), |id| (i64::from(id.attempt.number), id.serial as i64));
        let query = sqlx::query_scalar(query);
        let records =
            query.bind(get_app_number(app)).bind(attempt).bind(serial).bind(limit as i64).fetch_all(&self.pool).await?;
        records.into_iter().map(read_container).collect()
    }

    /// As [`Self::list_containers`]. With a filter, a page may be short, or empty, and not be the last.
    pub async fn find_containers(
        &self,
        app: AppId,
        filter: &ContainerFilter,
        order: SortOrder,
        mut after: Option<ContainerId>,
        limit: usize,
    ) -> Result<Page<Container>> {
        let scan_size = if *filter == ContainerFilter::default() { limit + 1 } else { CONTAINERS_PER_SCAN };
        let mut matching_containers = Vec::new();
        for _ in 0..MAX_SCAN_ROW_COUNT as usize / CONTAINERS_PER_SCAN {
            let scanned_containers = self.list_containers(app, order, after, scan_size).await?;
            let is_last_scan = scanned_containers.len() < scan_size;
            after = scanned_containers.last().map(|container| container.id);
            matching_containers
                .extend(scanned_containers.into_iter().filter(|container| filter.matches_container(container)));
            if is_last_scan || matching_containers.len() > limit {
                return Ok(Page::from_items(matching_containers, limit, |container| container.id.to_string()));
            }
        }
        Ok(Page { items: matching_containers, next: after.map(|id| id.to_string()) })
    }
}

fn read_container(record: Vec<u8>) -> Result<Container> {
    decode_container(record).map(|row| Container { stopping: row.stop_cause, ..row.container })
}
