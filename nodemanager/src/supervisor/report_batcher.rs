//! Each message to the resource manager costs a commit and a response, regardless of its size. So in a burst of short
//! tasks, start reports are delayed and exit reports are batched. An isolated task is reported immediately.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use heddle_protocol::node_stream::ContainerStatus;

/// Starts that are less than this interval apart form a burst.
const MAX_BURST_INTERVAL: Duration = Duration::from_millis(5);
/// A short task ends within this delay, and then needs only one report.
const START_REPORT_DELAY: Duration = Duration::from_millis(20);
const EXIT_REPORT_DELAY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct ReportBatcher {
    last_start_time: Cell<Option<Instant>>,
    /// Each [`UnreportedStartGuard`] holds a clone.
    unreported_starts: Rc<()>,
    pending_exits: RefCell<Vec<ContainerStatus>>,
}

/// Held for a container whose start has not been reported, and which may be about to end.
pub struct UnreportedStartGuard(#[expect(dead_code, reason = "it is only counted")] Rc<()>);

impl ReportBatcher {
    pub fn track_unreported_start(&self) -> UnreportedStartGuard {
        UnreportedStartGuard(self.unreported_starts.clone())
    }

    /// Returns once a start that has just happened is to be reported.
    pub async fn delay_start_report(&self) {
        if self
            .last_start_time
            .replace(Some(Instant::now()))
            .is_some_and(|previous_time| previous_time.elapsed() < MAX_BURST_INTERVAL)
        {
            tokio::time::sleep(START_REPORT_DELAY).await;
        }
    }

    pub fn queue_end_report(&self, report: ContainerStatus) -> FlushTime {
        let is_first = self.pending_exits.borrow().is_empty();
        self.pending_exits.borrow_mut().push(report);
        match (Rc::strong_count(&self.unreported_starts), is_first) {
            (1, _) => FlushTime::Now,
            (_, true) => FlushTime::After(EXIT_REPORT_DELAY),
            (_, false) => FlushTime::AlreadyScheduled,
        }
    }

    pub fn take_end_reports(&self) -> Vec<ContainerStatus> {
        self.pending_exits.take()
    }
}

/// When the queued reports of ends are to be sent.
pub enum FlushTime {
    Now,
    After(Duration),
    AlreadyScheduled,
}
