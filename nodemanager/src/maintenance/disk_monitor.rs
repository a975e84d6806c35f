//! Monitors the node's disk, and frees space when it is low: first cached and archived files, then the files of the
//! largest consumer.

use std::{
    fs, io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use heddle_protocol::{Bytes, LossKind, StopCause};
use parking_lot::Mutex;
use rustix::fs::statvfs;
use tokio::{task::spawn_blocking, time::Instant};

use super::{
    cleanup,
    disk_consumers::{DiskConsumer, PeakHistory, find_largest_consumer},
};
use crate::{
    node_state::Node,
    storage::{
        disk_space::{DiskShortage, find_disk_shortage},
        paths::NodePaths,
    },
    supervisor_protocol::SupervisorCommand,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A process can write gigabytes a second, so free space is sampled more often while a container runs.
const FREE_SPACE_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the disk's error, if any, and the shortage if that is the cause.
pub fn probe_disk(paths: &NodePaths, min_free_disk: Bytes) -> (Option<String>, Option<DiskShortage>) {
    let directory = paths.root().display();
    let run_probe = || {
        let shortage = find_disk_shortage(paths.root(), min_free_disk)?;
        let error = match shortage {
            Some(DiskShortage { is_inode_shortage: true, .. }) => {
                Some(format!("its disk has too few free inodes, in {directory}"))
            }
            Some(_) => Some(format!("its disk has less than {min_free_disk} free, in {directory}")),
            None => fs::write(paths.get_file_path("probe"), "probe")
                .and_then(|()| fs::remove_file(paths.get_file_path("probe")))
                .map(|()| None)?,
        };
        io::Result::Ok((error, shortage))
    };
    run_probe().unwrap_or_else(|error| (Some(format!("its disk fails in {directory}: {error}")), None))
}

struct DiskWatcher {
    node: Arc<Node>,
    min_free_disk: Bytes,
    /// The histories of free bytes and of free inodes. None before the first sample.
    free_histories: Mutex<Option<[PeakHistory; 2]>>,
}

/// Reports each change in the disk's health to the resource manager.
pub async fn watch_disk(node: Arc<Node>, min_free_disk: Bytes) {
    let watcher = Arc::new(DiskWatcher { node: node.clone(), min_free_disk, free_histories: Mutex::default() });
    let mut pending_probe = None;
    loop {
        let probe = pending_probe.get_or_insert_with(|| {
            let watcher = watcher.clone();
            spawn_blocking(move || {
                watcher.sample_free_space();
                probe_disk(&watcher.node.paths, min_free_disk)
            })
        });
        let (mut error, shortage) = match tokio::time::timeout(PROBE_TIMEOUT, probe).await {
            Ok(probe_result) => pending_probe.take().and(probe_result.ok()).unwrap_or_default(),
            Err(_) => (Some("its disk does not respond".into()), None),
        };
        if shortage.is_some() {
            node.update_state(|state, _| state.disk_error.is_none().then(|| state.set_disk_error(error.clone())));
            let watcher = watcher.clone();
            let action_description = spawn_blocking(move || watcher.free_disk_space()).await.unwrap_or_default();
            error = error.map(|error| format!("{error}; {action_description}"));
        }
        node.update_state(|state, _| state.set_disk_error(error));
        match shortage {
            Some(_) => tokio::time::sleep(PROBE_INTERVAL / 2).await,
            None => watcher.wait_for_next_probe().await,
        }
    }
}

impl DiskWatcher {
    /// Returns the shortage, if there is one. It blocks on the disk.
    fn sample_free_space(&self) -> Option<DiskShortage> {
        let (disk, now) = (statvfs(self.node.paths.root()).ok()?, SystemTime::now());
        let mut histories = self.free_histories.lock();
        let [byte_history, inode_history] = histories.get_or_insert_with(|| {
            [disk.f_blocks * disk.f_frsize, disk.f_files].map(|size| PeakHistory::new(now, size))
        });
        byte_history.record_sample(now, disk.f_bavail * disk.f_frsize);
        inode_history.record_sample(now, disk.f_favail);
        DiskShortage::detect(&disk, self.min_free_disk)
    }

    async fn wait_for_next_probe(self: &Arc<Self>) {
        let deadline = Instant::now() + PROBE_INTERVAL;
        while Instant::now() < deadline {
            tokio::time::sleep(FREE_SPACE_INTERVAL).await;
            if self.node.update_state(|state, _| state.containers.list_live_containers().next().is_some()) {
                let watcher = self.clone();
                let sample = spawn_blocking(move || watcher.sample_free_space());
                if !matches!(tokio::time::timeout_at(deadline, sample).await, Ok(Ok(None))) {
                    return;
                }
            }
        }
    }

    /// Returns a description of the action taken, for the node's health message. It blocks on the disk.
    fn free_disk_space(&self) -> &'static str {
        let node = &self.node;
        node.update_state(|state, _| state.command(SupervisorCommand::ClearCache));
        cleanup::remove_logs(node, Duration::ZERO);
        let Some(shortage) = self.sample_free_space() else { return "cached files are being removed" };
        let consumer = self.free_histories.lock().as_ref().and_then(|histories| {
            find_largest_consumer(node, shortage, &histories[usize::from(shortage.is_inode_shortage)])
        });
        match consumer {
            // This container stays the largest consumer until its files are removed, so no other is stopped.
            Some(DiskConsumer::Container(id, usage)) => {
                let message =
                    format!("it filled the node's disk with {usage}; write less, or to a working_dir on another disk");
                let cause = StopCause::new(LossKind::Killed, message);
                node.update_state(|state, _| state.command(SupervisorCommand::StopForDisk { id, cause }));
                "the container that filled it is being stopped"
            }
            Some(DiskConsumer::Account(uid)) => {
                node.retained_files.evict_for_shortage(&node.paths, uid, shortage, self.min_free_disk);
                "retained files are being removed"
            }
            None => "no container's files are the cause, so look for others on that disk",
        }
    }
}
