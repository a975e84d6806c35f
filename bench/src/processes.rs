//! Memory and CPU statistics of the processes that a benchmark has started.

use std::time::Duration;

use procfs::process::{Process, Status};

/// Returns `pids` and their children that run the same executable: a supervisor, but not its containers.
pub fn list_with_helpers(pids: impl IntoIterator<Item = u32>) -> Vec<Process> {
    let list_parent_and_helpers = |parent: Process| {
        let threads = parent.tasks().into_iter().flatten().flatten();
        let children = threads.flat_map(|thread| thread.children().unwrap_or_default());
        let helpers = children
            .filter_map(|pid| Process::new(pid as i32).ok())
            .filter(|child| child.exe().ok() == parent.exe().ok());
        helpers.collect::<Vec<_>>().into_iter().chain([parent])
    };
    pids.into_iter().filter_map(|pid| Process::new(pid as i32).ok()).flat_map(list_parent_and_helpers).collect()
}

fn sum_status_mib(processes: &[Process], get_field: fn(Status) -> Option<u64>) -> f64 {
    processes.iter().filter_map(|process| get_field(process.status().ok()?)).sum::<u64>() as f64 / 1024.0
}

pub fn sum_resident_mib(processes: &[Process]) -> f64 {
    sum_status_mib(processes, |status| status.vmrss)
}

/// A page that several processes share is divided among them.
pub fn sum_proportional_mib(processes: &[Process]) -> f64 {
    let read_pss =
        |process: &Process| process.smaps_rollup().ok()?.memory_map_rollup.0.pop()?.extension.map.remove("Pss");
    processes.iter().filter_map(read_pss).sum::<u64>() as f64 / f64::from(1 << 20)
}

/// Sums each process's own peak.
pub fn sum_peak_mib(processes: &[Process]) -> f64 {
    sum_status_mib(processes, |status| status.vmhwm)
}

pub fn sum_cpu_time(processes: &[Process]) -> Duration {
    let ticks: u64 =
        processes.iter().filter_map(|process| process.stat().ok()).map(|stat| stat.utime + stat.stime).sum();
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}
