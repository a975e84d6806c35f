//! Rebuilds the cluster state from its rows. Every timeout restarts from its full duration, so that an outage does
//! not expire any; nodes and AMs then reconnect as usual.

use std::{collections::BTreeSet, sync::Arc};

use heddle_protocol::{ClockReading, Code, ContainerState, Problem, tokens::Key};
use heddle_scheduler::{QueueConfig, Scheduler};

use super::{
    Batch, ClusterState, Timeouts, Timer, apps::AppTable, nodes::NodeTable, tokens::TokenTable, uploads::UploadTable,
};
use crate::records::Snapshot;

impl ClusterState {
    /// Fails if the rows of `snapshot` are inconsistent.
    pub fn from_snapshot(
        mut snapshot: Snapshot,
        timeouts: Timeouts,
        queues: Arc<QueueConfig>,
        now: ClockReading,
    ) -> Result<Self, Problem> {
        let mut cluster = Self {
            timeouts,
            signing_key: Key::new(&snapshot.secret)?,
            epoch: snapshot.epoch,
            cluster_timestamp: snapshot.cluster_timestamp,
            now,
            apps: AppTable::new(snapshot.last_app_number, snapshot.reserved_app_ids),
            nodes: NodeTable::new(snapshot.epoch),
            tokens: TokenTable::default(),
            uploads: UploadTable::new(snapshot.uploads),
            scheduler: Scheduler::new(queues),
            usage: Default::default(),
            max_apps_per_user: u32::MAX,
            has_more_to_schedule: false,
            pending_preemptions: Default::default(),
            timers: Default::default(),
            apps_with_ready_poll: Default::default(),
            pending_batch: Batch::default(),
        };
        cluster.scheduler.advance_clock(now);
        snapshot.tokens.into_iter().for_each(|token| cluster.insert_token(token));
        snapshot.nodes.into_iter().try_for_each(|node| cluster.insert_node(node))?;
        snapshot.apps.into_iter().for_each(|(row, spec)| cluster.insert_app(row, spec));

        for ask in snapshot.asks {
            let Some(app) = cluster.apps.get_mut(&ask.attempt.app).filter(|app| app.is_live_attempt(ask.attempt))
            else {
                continue;
            };
            app.row.allocate_progress.seq = app.row.allocate_progress.seq.max(ask.seq);
            cluster.insert_ask(ask);
        }

        snapshot.containers.sort_by_key(|row| row.container.id);
        for rows in snapshot.containers.chunk_by(|a, b| a.container.id.get_app_id() == b.container.id.get_app_id()) {
            let build_orphan_error =
                |id| Problem::new(Code::Unknown, format!("{id} is stored without its app or node"));
            let first_id = rows[0].container.id;
            let app = cluster.apps.get_mut(&first_id.get_app_id()).ok_or_else(|| build_orphan_error(first_id))?;
            app.event_log.restore_events(rows);
            let mut uncounted_rows: Vec<_> =
                rows.iter().filter(|row| row.event_cursors.ended > app.row.loss_count_cursor).collect();
            uncounted_rows.sort_by_key(|row| row.event_cursors.ended);
            uncounted_rows.into_iter().for_each(|row| app.count_loss(&row.container));
            for row in rows.iter().filter(|row| row.container.state != ContainerState::Ended) {
                cluster.nodes.get(&row.container.node).ok_or_else(|| build_orphan_error(row.container.id))?;
                cluster.insert_container(row.clone());
            }
        }

        for id in cluster.apps.iter().map(|(id, _)| *id).collect::<BTreeSet<_>>() {
            // Sequence numbers continue across attempts and epochs, so that a short id identifies one container.
            let app = cluster.app_mut(id);
            let ended_count: u64 = app.row.app.losses.values().map(|loss_count| loss_count.count).sum();
            app.last_sequence = ended_count + app.containers.len() as u64;
            match cluster.apps[&id].has_ended() {
                true => cluster.set_timer(Timer::AmExitTimeout(id), cluster.apps[&id].get_am_exit_timeout()),
                false => cluster.request_or_await_am(id),
            }
        }
        snapshot.reservations.into_iter().for_each(|(id, row)| cluster.scheduler.restore_reservation(id, row));
        Ok(cluster)
    }
}
