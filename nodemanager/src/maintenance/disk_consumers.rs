//! Finds the consumer that filled the node's disk.
//!
//! Other programs write to that disk too, as do containers in their callers' directories. Their files cannot be
//! measured, so they count as one consumer, whose size is the part of the drop in free space that nothing else
//! explains. A container or an account is reported as the cause only if it uses at least as much.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use heddle_protocol::{AppId, ContainerId, node_stream::ProcessStart};

use crate::{
    node_state::Node,
    os::processes::list_descendants,
    storage::{
        disk_space::DiskShortage,
        file_tree::{DiskUsage, measure_disk_usage},
    },
};

/// More than the interval between two samples, so that a window includes the last sample before it.
const WINDOW_MARGIN: Duration = Duration::from_millis(1500);
/// Rounding samples to this precision bounds the length of the history.
const SIGNIFICANT_BIT_COUNT: u32 = 8;

/// Tracks the maximum value since any given time.
pub struct PeakHistory {
    /// The times increase and the values decrease.
    peaks: Vec<(SystemTime, u64)>,
}

impl PeakHistory {
    /// Before `start_time` nothing is known, so `upper_bound` is assumed.
    pub fn new(start_time: SystemTime, upper_bound: u64) -> Self {
        Self { peaks: vec![(start_time - WINDOW_MARGIN, upper_bound)] }
    }

    pub fn record_sample(&mut self, time: SystemTime, value: u64) {
        let shift = (u64::BITS - value.leading_zeros()).saturating_sub(SIGNIFICANT_BIT_COUNT);
        let rounded_value = value >> shift << shift;
        self.peaks.truncate(self.peaks.partition_point(|(_, peak)| *peak > rounded_value));
        self.peaks.push((time, rounded_value));
    }

    fn find_peak_since(&self, start_time: SystemTime) -> u64 {
        self.peaks.iter().find(|(time, _)| *time >= start_time).map_or(0, |(_, peak)| *peak)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DiskConsumer {
    Container(ContainerId, DiskUsage),
    /// The retained files of the account with this user id.
    Account(u32),
}

/// Measures the unlinked files on `device` that `main_pid` or its descendants hold open.
fn measure_unlinked_files(main_pid: i32, device: u64) -> DiskUsage {
    let pids = list_descendants(main_pid).into_iter().map(|pid| pid.as_raw_pid()).chain([main_pid]);
    let descriptors = pids.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    let files = descriptors.flat_map(|descriptor| descriptor.path().metadata());
    let unlinked_files = files.filter(|file| file.nlink() == 0 && file.dev() == device);
    let sizes: BTreeMap<_, _> = unlinked_files.map(|file| (file.ino(), file.blocks() * 512)).collect();
    DiskUsage { byte_count: sizes.values().sum(), entry_count: sizes.len() as u64 }
}

/// `free_history` tracks the resource that `shortage` is about, bytes or inodes. It blocks on the disk.
pub fn find_largest_consumer(node: &Node, shortage: DiskShortage, free_history: &PeakHistory) -> Option<DiskConsumer> {
    let running_containers: Vec<_> = node.update_state(|state, _| state.containers.list_running().collect());
    let mut app_usages = BTreeMap::<AppId, DiskUsage>::new();
    let (mut candidates, mut running_usage) = (Vec::new(), 0);
    let device = node.paths.root().metadata().ok()?.dev();
    for (id, ProcessStart { pid, at: start_time }, directory) in running_containers {
        let roots: [PathBuf; 2] = node.paths.list_container_roots(&directory);
        let own_usage =
            measure_disk_usage(&roots[0]) + measure_disk_usage(&roots[1]) + measure_unlinked_files(pid as i32, device);
        let app_usage = *app_usages
            .entry(id.get_app_id())
            .or_insert_with(|| measure_disk_usage(&node.paths.get_app_directory(id.get_app_id())));
        running_usage += shortage.measure_usage(own_usage);
        let (usage, start_time) =
            (own_usage + app_usage, SystemTime::UNIX_EPOCH + Duration::from_millis(start_time.as_millis()));
        candidates.push((DiskConsumer::Container(id, usage), shortage.measure_usage(usage), start_time));
    }
    running_usage += app_usages.values().map(|usage| shortage.measure_usage(*usage)).sum::<u64>();
    let accounts = node.retained_files.list_accounts(shortage).into_iter();
    candidates.extend(
        accounts
            .map(|(uid, consumer_usage, last_end_time)| (DiskConsumer::Account(uid), consumer_usage, last_end_time)),
    );
    candidates.retain(|(_, consumer_usage, window_start)| {
        let window_start = *window_start - WINDOW_MARGIN;
        let estimate_unexplained_usage = || {
            let explained_usage = running_usage + node.retained_files.measure_added_since(shortage, window_start);
            free_history.find_peak_since(window_start).saturating_sub(shortage.free_count + explained_usage)
        };
        *consumer_usage >= shortage.min_significant_usage && *consumer_usage >= estimate_unexplained_usage()
    });
    candidates.into_iter().max_by_key(|(_, consumer_usage, _)| *consumer_usage).map(|(consumer, ..)| consumer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_returns_peak_of_each_window_and_has_bounded_length() {
        let get_time = |second: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(1000 + second);
        let mut history = PeakHistory::new(get_time(0), 250);
        for (second, value) in [(1, 100), (2, 200), (3, 50), (4, 80)] {
            history.record_sample(get_time(second), value);
        }
        assert_eq!([1, 2, 3, 4].map(|second| history.find_peak_since(get_time(second))), [200, 200, 80, 80]);
        assert_eq!(history.find_peak_since(SystemTime::UNIX_EPOCH), 250);
        (0..1_000_000).for_each(|step| history.record_sample(get_time(5 + step), (1_000_000 - step) << 20));
        assert!(history.peaks.len() < 2000, "{}", history.peaks.len());
    }
}
