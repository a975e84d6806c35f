//! Samples a container's CPU and memory, and determines whether the container or the machine ran out of memory.

use std::time::Duration;

use heddle_protocol::{Bytes, Cpus, LossKind, StopCause, Usage};
use tokio::time::Instant;

use super::{
    cgroup::{self, MemoryBreakdown},
    reaper::Reaper,
    tree::ProcessTree,
};

/// The sampling intervals when the kernel enforces the memory limit, and when the supervisor does.
const CGROUP_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const POLLED_SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
pub const FIRST_SAMPLE_DELAY: Duration = POLLED_SAMPLE_INTERVAL;
const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(20);
/// Below this peak the page cache is not worth a read of `memory.stat`, which would slow short tasks.
const MIN_ANALYZED_PEAK_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OutOfMemory {
    /// The container reached its own limit.
    Container,
    /// The OOM killer chose the container when the machine, or a cgroup above the node's, ran out of memory.
    Machine,
}

pub struct Sample {
    /// Some if the usage should be reported.
    pub changed_usage: Option<Usage>,
    pub out_of_memory: Option<OutOfMemory>,
    /// The time until the next sample.
    pub interval: Duration,
}

pub struct UsageSampler {
    memory_limit: Bytes,
    /// The highest sampled usage, excluding page cache.
    sampled_peak_bytes: Option<u64>,
    /// The kernel's own peak. It misses no spike, but includes page cache.
    kernel_peak_bytes: Option<u64>,
    max_cache_bytes: u64,
    memory_bytes: u64,
    /// When its CPU time was last read, and what it was.
    cpu_sample: (Instant, Duration),
    last_report: Option<(Instant, Usage)>,
}

impl UsageSampler {
    pub fn new(memory_limit: Bytes) -> Self {
        Self {
            memory_limit,
            sampled_peak_bytes: None,
            kernel_peak_bytes: None,
            max_cache_bytes: 0,
            memory_bytes: 0,
            cpu_sample: (Instant::now(), Duration::ZERO),
            last_report: None,
        }
    }

    pub fn get_peak_bytes(&self) -> Option<u64> {
        self.sampled_peak_bytes.max(self.kernel_peak_bytes.map(|peak| peak.saturating_sub(self.max_cache_bytes)))
    }

    fn record_memory(&mut self, memory_bytes: u64) {
        self.memory_bytes = memory_bytes;
        self.sampled_peak_bytes = self.sampled_peak_bytes.max(Some(memory_bytes));
    }

    pub fn record_kernel_usage(
        &mut self,
        tree: &ProcessTree,
        usage: Option<cgroup::CgroupUsage>,
    ) -> Option<OutOfMemory> {
        let usage = usage?;
        self.kernel_peak_bytes = Some(usage.peak_memory_bytes);
        let is_analyzed = usage.peak_memory_bytes >= MIN_ANALYZED_PEAK_BYTES || self.last_report.is_some();
        let MemoryBreakdown { unbacked_bytes, cache_bytes } =
            if is_analyzed { tree.read_memory_breakdown() } else { Default::default() };
        self.max_cache_bytes = self.max_cache_bytes.max(cache_bytes);
        self.record_memory(unbacked_bytes);
        if !usage.was_oom_killed {
            return None;
        }
        // Version 1 does not count the limit's own events. At the limit, the kernel has reclaimed the cache first.
        let was_at_limit =
            || usage.peak_memory_bytes >= self.memory_limit.0 / 100 * 95 && cache_bytes < self.memory_limit.0 / 4 * 3;
        if !usage.has_reached_limit.unwrap_or_else(was_at_limit) {
            return Some(OutOfMemory::Machine);
        }
        self.sampled_peak_bytes = self.sampled_peak_bytes.max(Some(usage.peak_memory_bytes));
        Some(OutOfMemory::Container)
    }

    pub fn take_sample(&mut self, tree: &mut ProcessTree, reaper: &Reaper) -> Sample {
        let (out_of_memory, interval) = match tree.read_cgroup_usage() {
            Some(usage) => {
                self.record_memory(tree.read_memory_breakdown().unbacked_bytes);
                (self.record_kernel_usage(tree, Some(usage)), CGROUP_SAMPLE_INTERVAL)
            }
            None => {
                self.record_memory(tree.measure_memory(self.memory_limit.0, reaper));
                ((self.memory_bytes > self.memory_limit.0).then_some(OutOfMemory::Container), POLLED_SAMPLE_INTERVAL)
            }
        };
        tree.close_files();
        let (previous_sample_time, previous_cpu_time) = self.cpu_sample;
        let usage =
            (self.last_report.is_none() || previous_sample_time.elapsed() >= CGROUP_SAMPLE_INTERVAL).then(|| {
                self.cpu_sample = (Instant::now(), tree.read_cpu_time(reaper));
                let cpu_fraction = self
                    .cpu_sample
                    .1
                    .saturating_sub(previous_cpu_time)
                    .div_duration_f64(previous_sample_time.elapsed());
                let (cpus, peak_memory_bytes) =
                    (Cpus((cpu_fraction * 100.0).round() as u64 * 10), self.get_peak_bytes().unwrap_or(0));
                Usage { cpus, memory_bytes: self.memory_bytes, peak_memory_bytes }
            });
        let changed_usage = usage.filter(|usage| self.should_report_usage(usage));
        self.last_report = changed_usage.map(|usage| (Instant::now(), usage)).or(self.last_report);
        Sample { changed_usage, out_of_memory, interval }
    }

    /// Small changes are delayed, because a large cluster's samples would overload the resource manager.
    fn should_report_usage(&self, usage: &Usage) -> bool {
        let exceeds_threshold =
            |previous: u64, current: u64, threshold: u64| previous.abs_diff(current) > threshold.max(previous / 10);
        self.last_report.is_none_or(|(report_time, reported_usage)| {
            report_time.elapsed() > MAX_REPORT_INTERVAL
                || exceeds_threshold(reported_usage.memory_bytes, usage.memory_bytes, 1 << 20)
                || exceeds_threshold(reported_usage.cpus.0, usage.cpus.0, 50)
        })
    }

    pub fn describe_out_of_memory(&self, out_of_memory: OutOfMemory) -> StopCause {
        let (memory_limit, peak) = (self.memory_limit, Bytes(self.get_peak_bytes().unwrap_or(0)));
        let message = match out_of_memory {
            OutOfMemory::Container => {
                format!(
                    "it ran out of memory, with a limit of {memory_limit} and a peak of {peak}; ask for more memory"
                )
            }
            OutOfMemory::Machine => format!(
                "its machine ran out of memory, and the kernel killed it at a peak of {peak}, within its limit of {memory_limit}; \
                 the node's --memory offers more than the machine can spare"
            ),
        };
        StopCause::new(LossKind::OutOfMemory, message)
    }
}
