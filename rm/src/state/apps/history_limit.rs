//! Limits the stored size of live apps, which pruning cannot remove.

use std::collections::HashMap;

use heddle_protocol::{AppState, Bytes, Outcome};

use crate::state::ClusterState;

impl ClusterState {
    /// Kills the largest app of each user whose live apps take more than `max_bytes` in the database.
    pub fn kill_oversized_apps(&mut self, max_bytes: u64) {
        // By user: the total size, and the largest app with its size.
        let mut sizes_by_user = HashMap::new();
        for (id, app) in self.apps.iter().filter(|(_, app)| !app.has_ended()) {
            let stored_bytes = app.row.estimate_stored_size();
            let (total_bytes, largest_app) = sizes_by_user.entry(&app.row.app.user).or_insert((0, (stored_bytes, *id)));
            (*total_bytes, *largest_app) = (*total_bytes + stored_bytes, (stored_bytes, *id).max(*largest_app));
        }
        let oversized_users: Vec<_> =
            sizes_by_user.into_values().filter(|(total_bytes, _)| *total_bytes > max_bytes).collect();
        for (_, (_, id)) in oversized_users {
            let diagnostics = format!(
                "killed because the records of its user's live apps exceed {}, the limit of --history-size, and its \
                 own are the largest; split the work into several apps",
                Bytes(max_bytes)
            );
            self.end_app(id, Outcome { state: AppState::Killed, diagnostics });
        }
    }
}
