//! Reaps every child, including orphans, and sends each exit status to its waiter.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
};

use rustix::process::{Pid, WaitOptions, wait};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Reaper(RefCell<ReaperState>);

#[derive(Default)]
struct ReaperState {
    waiters: HashMap<Pid, oneshot::Sender<ExitStatus>>,
    last_launch_id: u64,
    /// Launches on other threads, whose pids are not known here yet.
    pending_launch_ids: BTreeSet<u64>,
    /// Exits that may belong to a pending launch, each with the id of the last launch begun before it.
    unclaimed_exits: HashMap<Pid, (ExitStatus, u64)>,
}

/// Keeps the exit of a child that ends before its launch has returned.
pub struct PendingChild<'a> {
    reaper: &'a Reaper,
    launch_id: u64,
}

impl Reaper {
    pub fn expect_child(&self) -> PendingChild<'_> {
        let mut state = self.0.borrow_mut();
        state.last_launch_id += 1;
        let launch_id = state.last_launch_id;
        state.pending_launch_ids.insert(launch_id);
        PendingChild { reaper: self, launch_id }
    }

    pub fn reap_children(&self) {
        let state = &mut *self.0.borrow_mut();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            match state.waiters.remove(&pid) {
                Some(waiter) => _ = waiter.send(status),
                None if state.pending_launch_ids.is_empty() => {}
                None => _ = state.unclaimed_exits.insert(pid, (status, state.last_launch_id)),
            }
        }
    }

    /// False for an orphan.
    pub fn is_awaited(&self, pid: Pid) -> bool {
        self.0.borrow().waiters.contains_key(&pid)
    }
}

impl PendingChild<'_> {
    pub fn into_exit_receiver(self, pid: Pid) -> oneshot::Receiver<ExitStatus> {
        let (waiter, exit_receiver) = oneshot::channel();
        let mut state = self.reaper.0.borrow_mut();
        // An exit from before this launch began belongs to another process, whose pid was reused.
        match state.unclaimed_exits.remove(&pid).filter(|(_, last_launch_id)| *last_launch_id >= self.launch_id) {
            Some((status, _)) => _ = waiter.send(status),
            None => _ = state.waiters.insert(pid, waiter),
        }
        exit_receiver
    }
}

impl Drop for PendingChild<'_> {
    fn drop(&mut self) {
        let state = &mut *self.reaper.0.borrow_mut();
        state.pending_launch_ids.remove(&self.launch_id);
        let oldest_launch_id = state.pending_launch_ids.first().copied().unwrap_or(u64::MAX);
        state.unclaimed_exits.retain(|_, (_, last_launch_id)| *last_launch_id >= oldest_launch_id);
    }
}
