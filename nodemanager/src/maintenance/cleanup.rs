//! Removes what a node keeps of ended containers and apps, by age and by size.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use heddle_protocol::{AppId, ContainerId, node_stream::FromNode};
use tokio::task::spawn_blocking;

use crate::{
    node_state::Node,
    storage::{
        paths::{ARCHIVED_MARKER, REJECTED_MARKER, list_ids},
        removal::remove_tree,
        retained_files::{RetentionConfig, remove_directory},
    },
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SWEEP_INTERVAL: Duration = Duration::from_secs(300);

/// Removes the node's copies of logs that the store has had for `min_age`.
pub fn remove_logs(node: &Node, min_age: Duration) {
    remove_marked_logs(node, ARCHIVED_MARKER, min_age);
}

fn remove_marked_logs(node: &Node, marker: &str, min_age: Duration) {
    let is_old = |path: &Path| {
        path.metadata()
            .and_then(|file| file.modified())
            .is_ok_and(|modified| modified.elapsed().is_ok_and(|age| age >= min_age))
    };
    for (id, directory) in
        list_ids::<ContainerId>(&node.paths.get_logs_root()).filter(|(_, directory)| is_old(&directory.join(marker)))
    {
        if !node.update_state(|state, _| state.containers.is_live(id)) {
            remove_directory(&directory);
        }
    }
}

fn index_existing_directories(node: &Node) {
    let paths = &node.paths;
    for parent in
        [paths.get_outputs_root(), paths.get_preserved_root(), paths.get_pending_outputs_root(), paths.get_logs_root()]
    {
        let entry_paths = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
        entry_paths
            .filter(|path| path.extension().is_some_and(|extension| extension == "removed"))
            .for_each(|path| _ = remove_tree(&path));
    }
    let rejected_logs = list_ids(&paths.get_logs_root()).filter(|(_, path)| path.join(REJECTED_MARKER).exists());
    for (id, path) in
        list_ids(&paths.get_outputs_root()).chain(list_ids(&paths.get_preserved_root())).chain(rejected_logs)
    {
        // A supervisor of the first release runs containers in their preserved directories.
        if !node.update_state(|state, _| state.containers.is_live(id)) {
            node.retained_files.add_directory(paths, &path);
        }
    }
}

pub async fn enforce_retention(node: Arc<Node>, config: RetentionConfig) {
    let task_node = node.clone();
    _ = spawn_blocking(move || index_existing_directories(&task_node)).await;
    let sweep_interval =
        (config.log_retention.min(config.output_retention).min(config.preserved_retention) / 4).min(MAX_SWEEP_INTERVAL);
    let mut next_sweep = SystemTime::now();
    loop {
        let (node, is_sweep) = (node.clone(), SystemTime::now() >= next_sweep);
        if is_sweep {
            next_sweep = SystemTime::now() + sweep_interval;
        }
        let evict_files = move || {
            node.retained_files.take_evictable_paths(config, is_sweep).iter().for_each(|path| remove_directory(path));
            if is_sweep {
                remove_logs(&node, config.log_retention);
            }
            report_idle_apps(&node);
        };
        _ = spawn_blocking(evict_files).await;
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// Only the resource manager knows whether an app has finished, so that its directory can be removed.
fn report_idle_apps(node: &Node) {
    let mut idle_apps: BTreeSet<AppId> = list_ids(&node.paths.get_apps_root()).map(|(app, _)| app).collect();
    node.update_state(|state, _| {
        state.containers.list_live_containers().for_each(|id| _ = idle_apps.remove(&id.get_app_id()));
        (!idle_apps.is_empty()).then(|| state.send_to_manager(FromNode::IdleApps(idle_apps.into_iter().collect())));
    });
}
