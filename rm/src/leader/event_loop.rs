//! The one task that owns the cluster state. It passes each batch of changes to the [`Committer`].
//!
//! While a batch commits, the next one grows. No reply or message of a batch is sent before its commit. If the commit
//! fails, all unsent replies are dropped, and their callers get a 503.

use std::{sync::Arc, time::Instant};

use heddle_transport::Clock;
use tokio::sync::mpsc;

use super::{
    commands::{EventLoopState, StateCommand},
    committer::Committer,
    context::LeaderContext,
};
use crate::{state::ClusterState, store::StoreError};

const MAX_COMMANDS_PER_ITERATION: usize = 64;
/// A batch with this many container rows is queued even while another commits. With unbounded batches, the database
/// and the rest of the cluster would wait for each other alternately.
const BATCH_FLUSH_ROW_COUNT: usize = 2000;
const MAX_PENDING_COMMITS: usize = 8;

/// Runs until the store fails or `stop` resolves.
pub async fn run_event_loop(
    context: &Arc<LeaderContext>,
    command_receiver: &mut mpsc::Receiver<StateCommand>,
    (cluster, mut clock): (ClusterState, Clock),
    committer: Committer,
    stop_signal: impl Future<Output = ()>,
) -> Result<(), StoreError> {
    let mut state = EventLoopState::new(cluster);
    let (commit_sender, commit_receiver) = mpsc::channel(MAX_PENDING_COMMITS);
    let (completion_sender, mut completion_receiver) = mpsc::channel(MAX_PENDING_COMMITS);
    let mut commit_task = tokio::spawn(committer.run_commit_loop(context.clone(), commit_receiver, completion_sender));
    let (mut pending_commit_count, mut commands) = (0, Vec::new());
    let timer = tokio::time::sleep_until(clock.compute_wake_time(None));
    tokio::pin!(stop_signal, timer);
    let outcome = loop {
        tokio::select! {
            biased;
            () = &mut stop_signal => {
                drop(commit_sender);
                break commit_task.await;
            }
            outcome = &mut commit_task => break outcome,
            Some(()) = completion_receiver.recv() => pending_commit_count -= 1,
            _ = command_receiver.recv_many(&mut commands, MAX_COMMANDS_PER_ITERATION) => {}
            () = &mut timer => {}
        }
        state.cluster.advance_clock(clock.now());
        commands.drain(..).for_each(|command| command(&mut state));
        let start_time = Instant::now();
        state.cluster.run_scheduler();
        context.committed.metrics.observe_schedule(start_time.elapsed());
        let should_flush = pending_commit_count == 0
            || pending_commit_count < MAX_PENDING_COMMITS
                && state.cluster.count_unflushed_containers() >= BATCH_FLUSH_ROW_COUNT;
        if should_flush && let Some(commit) = state.take_pending_commit() {
            pending_commit_count += usize::from(commit_sender.try_send(commit).is_ok());
        }
        // An early wake-up is harmless, so the timer is reset only when it has to be.
        let deadline = clock.compute_wake_time(state.cluster.get_next_timer_deadline());
        if timer.is_elapsed() || deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
    };
    outcome.unwrap_or_else(|join_error| Err(StoreError::Unavailable(join_error.to_string())))
}
