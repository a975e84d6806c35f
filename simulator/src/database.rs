//! An in-memory store. It stores and loads the same rows as the real one.

use std::{collections::BTreeMap, sync::Arc};

use heddle_protocol::{AppId, AppSpec, AttemptId, ContainerId, Name, Timestamp, tokens::Secret};
use heddle_rm::records::{AppRow, AskRow, ContainerBlock, ContainerRow, NodeRow, Snapshot, WriteBatch};
use heddle_scheduler::{Reservation, ReservationId};

#[derive(Debug, Default)]
pub struct Database {
    epoch: u32,
    pub apps: BTreeMap<AppId, AppRow>,
    specs: BTreeMap<AppId, Arc<AppSpec>>,
    asks: BTreeMap<(AttemptId, u32), AskRow>,
    pub containers: BTreeMap<ContainerId, ContainerRow>,
    blocks: BTreeMap<ContainerBlock, u64>,
    pub nodes: BTreeMap<Name, NodeRow>,
    pub reservations: BTreeMap<ReservationId, Reservation>,
}

pub(crate) fn get_cluster_secret() -> Secret {
    Secret::new("cluster".repeat(8))
}

fn upsert_or_delete_rows<K: Ord, V>(table: &mut BTreeMap<K, V>, rows: BTreeMap<K, Option<V>>) {
    for (id, row) in rows {
        match row {
            Some(row) => table.insert(id, row),
            None => table.remove(&id),
        };
    }
}

impl Database {
    pub(crate) fn apply_writes(
        &mut self,
        WriteBatch { apps, specs, asks, containers, blocks, nodes, reservations, .. }: WriteBatch,
    ) {
        self.apps.extend(apps);
        self.specs.extend(specs);
        self.asks.extend(asks);
        self.containers.extend(containers.into_iter().map(|(id, row)| (id, Arc::unwrap_or_clone(row))));
        self.blocks.extend(blocks);
        upsert_or_delete_rows(&mut self.nodes, nodes);
        upsert_or_delete_rows(&mut self.reservations, reservations);
    }

    pub(crate) fn acquire_lease_and_load_snapshot(&mut self, now: Timestamp) -> Snapshot {
        self.epoch += 1;
        let get_live_app = |id: AppId| Some(&self.apps[&id]).filter(|row| row.is_live);
        let is_needed = |row: &&ContainerRow| {
            let retention_cursor =
                row.get_retention_cursor().min(self.blocks[&ContainerBlock::from_container_id(row.container.id)]);
            get_live_app(row.container.id.get_app_id())
                .is_some_and(|app| retention_cursor > app.allocate_progress.acknowledged_cursor)
        };
        Snapshot {
            secret: get_cluster_secret(),
            epoch: self.epoch,
            cluster_timestamp: now.as_millis(),
            last_app_number: self.apps.keys().last().map_or(0, |id| id.number),
            tokens: Vec::new(),
            uploads: Vec::new(),
            reserved_app_ids: Vec::new(),
            nodes: self.nodes.values().cloned().collect(),
            apps: self
                .apps
                .values()
                .filter(|row| row.is_live)
                .map(|row| (row.clone(), self.specs[&row.app.id].clone()))
                .collect(),
            asks: self.asks.values().filter(|ask| get_live_app(ask.attempt.app).is_some()).cloned().collect(),
            containers: self.containers.values().filter(is_needed).cloned().collect(),
            reservations: self.reservations.clone().into_iter().collect(),
        }
    }

    pub(crate) fn get_ask_count(&self, attempt: AttemptId, ask: u32) -> Option<u64> {
        self.asks.get(&(attempt, ask)).map(|row| row.count)
    }

    pub fn iter_app_containers(&self, app: AppId) -> impl Iterator<Item = &heddle_protocol::Container> {
        self.containers
            .range(app.to_attempt_id(0).to_container_id(0, 0)..)
            .map(|(_, row)| &row.container)
            .take_while(move |container| container.id.get_app_id() == app)
    }
}
