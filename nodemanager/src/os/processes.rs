//! Identifies, lists and signals processes by pid.

use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

/// Identifies a process: a pid can be reused, but not with the same start time within one boot.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    #[serde(rename = "started")]
    start_ticks: u64,
}

impl ProcessId {
    /// None if the process has exited.
    pub fn from_pid(pid: i32) -> Option<Self> {
        let stat = Process::new(pid).ok()?.stat().ok().filter(|stat| stat.state != 'Z')?;
        Some(Self { pid, start_ticks: stat.starttime })
    }

    pub fn is_alive(&self) -> bool {
        Self::from_pid(self.pid) == Some(*self)
    }
}

pub fn list_children(pid: i32) -> Vec<Pid> {
    let threads = Process::new(pid).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    threads
        .flat_map(|thread| thread.children().unwrap_or_default())
        .filter_map(|child| Pid::from_raw(child as i32))
        .collect()
}

pub fn list_descendants(pid: i32) -> Vec<Pid> {
    let (mut pids, mut searched_count) = (list_children(pid), 0);
    while let Some(parent_pid) = pids.get(searched_count) {
        pids.extend(list_children(parent_pid.as_raw_pid()));
        searched_count += 1;
    }
    pids
}

pub fn signal_processes(processes: &[Pid], signal: Signal) {
    processes.iter().for_each(|pid| _ = kill_process(*pid, signal));
}
