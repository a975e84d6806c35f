//! Records the last hour's resource usage and losses, in bounded memory.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use heddle_protocol::{Container, History, LossKind, LossReason, RecentLoss, Sample};
use heddle_transport::read_wall_time;

use parking_lot::{Mutex, MutexGuard};

use super::commands::StateHandle;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_SAMPLE_COUNT: usize = 720;
const MAX_LATEST_LOSS_COUNT: usize = 10;
const MAX_LOSSES_PER_KIND: usize = 100;

type LossCounts = BTreeMap<LossKind, u64>;

#[derive(Default)]
pub struct HistoryRecorder(Mutex<HistoryBuffer>);

#[derive(Default)]
struct HistoryBuffer {
    /// Each sample, with the loss counts since the previous sample.
    samples: VecDeque<(Sample, LossCounts)>,
    losses_since_last_sample: LossCounts,
    /// Newest first.
    losses_by_kind: BTreeMap<LossKind, VecDeque<RecentLoss>>,
}

impl HistoryRecorder {
    fn lock_buffer(&self) -> MutexGuard<'_, HistoryBuffer> {
        self.0.lock()
    }

    pub fn record_container_end(&self, container: &Container, LossReason { kind, message, node, at, .. }: &LossReason) {
        let mut buffer = self.lock_buffer();
        *buffer.losses_since_last_sample.entry(*kind).or_default() += 1;
        let losses = buffer.losses_by_kind.entry(*kind).or_default();
        losses.truncate(MAX_LOSSES_PER_KIND - 1);
        let (container, task) = (container.id, container.describe_task());
        losses.push_front(RecentLoss {
            container,
            task,
            kind: *kind,
            message: message.clone(),
            node: node.clone(),
            at: *at,
        });
    }

    fn add_sample(&self, sample: Sample) {
        let mut buffer = self.lock_buffer();
        if buffer.samples.len() == MAX_SAMPLE_COUNT {
            buffer.samples.pop_front();
        }
        let losses = std::mem::take(&mut buffer.losses_since_last_sample);
        buffer.samples.push_back((sample, losses));
    }

    pub fn get_history(&self) -> History {
        let buffer = self.lock_buffer();
        let mut losses = buffer.losses_since_last_sample.clone();
        for (kind, count) in buffer.samples.iter().flat_map(|(_, losses)| losses) {
            *losses.entry(*kind).or_default() += count;
        }
        let failures = buffer.losses_by_kind.iter().filter(|(kind, _)| !kind.is_intended());
        let mut latest_losses: Vec<_> =
            failures.flat_map(|(_, losses)| losses.iter().take(MAX_LATEST_LOSS_COUNT)).filter(is_recent).collect();
        latest_losses.sort_by_key(|loss| std::cmp::Reverse(loss.at));
        History {
            samples: buffer.samples.iter().map(|(sample, _)| sample.clone()).collect(),
            losses,
            latest_losses: latest_losses.into_iter().take(MAX_LATEST_LOSS_COUNT).cloned().collect(),
        }
    }

    /// Returns up to `MAX_LOSSES_PER_KIND` losses of `kind` from the last hour, newest first.
    pub fn list_losses(&self, kind: LossKind) -> Vec<RecentLoss> {
        self.lock_buffer().losses_by_kind.get(&kind).into_iter().flatten().filter(is_recent).cloned().collect()
    }
}

fn is_recent(loss: &&RecentLoss) -> bool {
    read_wall_time().duration_since(loss.at) < SAMPLE_INTERVAL * MAX_SAMPLE_COUNT as u32
}

pub async fn run_sampling_loop(state: &StateHandle, recorder: &HistoryRecorder) {
    loop {
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        if let Ok(summary) = state.run_command(|cluster| cluster.get_summary()).await {
            recorder.add_sample(summary.to_sample(read_wall_time()));
        }
    }
}
