//! A container's processes: those in its cgroup, or the descendants of its subreaper.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use procfs::process::Process;
use rustix::process::{Pid, Signal};
use tokio::{io::AsyncReadExt, net::UnixStream, sync::oneshot};

use super::{
    cgroup::{Cgroup, CgroupUsage, MemoryBreakdown},
    launcher::{self, ChildMessage},
    reaper::Reaper,
};
use crate::os::processes::{list_children, list_descendants, signal_processes};

pub enum ProcessTree {
    Cgroup { cgroup: Cgroup, exit_receiver: oneshot::Receiver<ExitStatus> },
    Subreaper(SubreaperProcess),
}

pub struct SubreaperProcess {
    pub pid: Pid,
    pub message_socket: UnixStream,
    pub exit_receiver: oneshot::Receiver<ExitStatus>,
    /// None until the main process has exited.
    pub has_other_processes: Option<bool>,
    /// The container killed its subreaper, so its processes were reparented to the supervisor.
    pub was_killed: bool,
}

impl ProcessTree {
    /// Returns the main process's exit status. Cancel-safe, and not to be called again once it has returned.
    pub async fn wait_for_main_exit(&mut self) -> ExitStatus {
        let killed_status = ExitStatus::from_raw(Signal::KILL.as_raw());
        match self {
            Self::Cgroup { exit_receiver, .. } => exit_receiver.await.unwrap_or(killed_status),
            Self::Subreaper(subreaper) => {
                let mut message = ChildMessage::default();
                // A message is written whole, so one read has all of it or none.
                if !matches!(subreaper.message_socket.read(&mut message).await, Ok(1..)) {
                    subreaper.was_killed = true;
                    return killed_status;
                }
                let (status, has_other_processes) = launcher::decode_message(message);
                subreaper.has_other_processes = Some(has_other_processes != 0);
                ExitStatus::from_raw(status)
            }
        }
    }

    /// Empty only if no process is left.
    pub fn list_members(&mut self, reaper: &Reaper) -> Vec<Pid> {
        let subreaper = match self {
            Self::Cgroup { cgroup, .. } => return cgroup.list_members(),
            Self::Subreaper(SubreaperProcess { has_other_processes: Some(false), .. }) => return Vec::new(),
            Self::Subreaper(subreaper) => subreaper,
        };
        match subreaper.exit_receiver.try_recv() {
            // The walk can miss a process that is being reparented, but the subreaper outlives them all.
            Err(oneshot::error::TryRecvError::Empty) => {
                return [list_descendants(subreaper.pid.as_raw_pid()), vec![subreaper.pid]].concat();
            }
            Ok(status) => subreaper.was_killed = !status.success(),
            Err(oneshot::error::TryRecvError::Closed) => {}
        }
        let orphans = list_children(std::process::id() as i32)
            .into_iter()
            .filter(|child| subreaper.was_killed && !reaper.is_awaited(*child));
        orphans.flat_map(|orphan| [list_descendants(orphan.as_raw_pid()), vec![orphan]].concat()).collect()
    }

    pub fn is_empty(&mut self, reaper: &Reaper) -> bool {
        matches!(self, Self::Cgroup { cgroup, .. } if cgroup.has_zero_pid_count())
            || self.list_members(reaper).is_empty()
    }

    /// Closes the cgroup's cached files for a long-running container, because a node may have thousands.
    pub fn close_files(&self) {
        if let Self::Cgroup { cgroup, .. } = self {
            cgroup.close_files();
        }
    }

    pub fn send_signal(&mut self, signal: Signal, reaper: &Reaper) {
        let mut members = self.list_members(reaper);
        match self {
            Self::Cgroup { cgroup, .. } if signal == Signal::KILL => cgroup.prevent_forks(),
            Self::Cgroup { .. } => {}
            Self::Subreaper(subreaper) => members.retain(|member| *member != subreaper.pid),
        }
        signal_processes(&members, signal);
        // A stopped process would not see SIGTERM.
        signal_processes(&members, Signal::CONT);
    }

    /// Returns the cgroup's memory accounting, if there is any.
    pub fn read_cgroup_usage(&self) -> Option<CgroupUsage> {
        match self {
            Self::Cgroup { cgroup, .. } => cgroup.read_usage(),
            Self::Subreaper(_) => None,
        }
    }

    pub fn read_memory_breakdown(&self) -> MemoryBreakdown {
        if let Self::Cgroup { cgroup, .. } = self { cgroup.read_memory_breakdown() } else { MemoryBreakdown::default() }
    }

    /// Returns the CPU time of the live processes, and of the children that they have waited for.
    pub fn read_cpu_time(&mut self, reaper: &Reaper) -> Duration {
        let stats =
            self.list_members(reaper).into_iter().filter_map(|pid| Process::new(pid.as_raw_pid()).ok()?.stat().ok());
        let ticks: u64 = stats.map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64).sum();
        Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
    }

    /// Returns the resident anonymous and shared memory of the processes, in bytes.
    pub fn measure_memory(&mut self, limit_bytes: u64, reaper: &Reaper) -> u64 {
        let subreaper_pid = match self {
            Self::Subreaper(subreaper) => Some(subreaper.pid),
            Self::Cgroup { .. } => None,
        };
        let members = self.list_members(reaper).into_iter().filter(|pid| Some(*pid) != subreaper_pid);
        let processes: Vec<_> = members.filter_map(|pid| Process::new(pid.as_raw_pid()).ok()).collect();
        let read_resident_bytes = |process: &Process| {
            process.status().map_or(0, |status| (status.rssanon.unwrap_or(0) + status.rssshmem.unwrap_or(0)) * 1024)
        };
        // Forked processes share pages. Computing PSS is slow, so it is done only when RSS exceeds `limit_bytes`.
        let read_proportional_bytes = |process: &Process| {
            let rollup = process.smaps_rollup().ok()?.memory_map_rollup.0.pop()?.extension.map;
            Some(rollup.get("Pss_Anon")? + rollup.get("Pss_Shmem")?)
        };
        match processes.iter().map(read_resident_bytes).sum() {
            total_bytes if total_bytes <= limit_bytes => total_bytes,
            _ => processes
                .iter()
                .map(|process| read_proportional_bytes(process).unwrap_or_else(|| read_resident_bytes(process)))
                .sum(),
        }
    }
}
