//! The only module that reads the system clocks.

use std::time::{Duration, Instant, SystemTime};

use heddle_protocol::{ClockReading, Timestamp};

pub fn read_wall_time() -> Timestamp {
    Timestamp::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Measures uptime, excluding time in which the process was paused. Read it at least every [`Clock::TICK_INTERVAL`].
#[derive(Debug)]
pub struct Clock {
    last_read_time: Instant,
    uptime: Duration,
}

impl Default for Clock {
    fn default() -> Self {
        Self { last_read_time: Instant::now(), uptime: Duration::ZERO }
    }
}

impl Clock {
    pub const TICK_INTERVAL: Duration = Duration::from_millis(250);

    pub fn now(&mut self) -> ClockReading {
        let read_time = Instant::now();
        // A longer gap means that this process was paused and could not receive heartbeats.
        self.uptime += (read_time - self.last_read_time).min(Self::TICK_INTERVAL * 2);
        self.last_read_time = read_time;
        ClockReading { wall: read_wall_time(), uptime: self.uptime }
    }

    /// Returns the instant of `due_uptime`, or of the next tick if that is earlier.
    pub fn compute_wake_time(&self, due_uptime: Option<Duration>) -> tokio::time::Instant {
        let remaining_time = due_uptime
            .map_or(Self::TICK_INTERVAL, |due_uptime| due_uptime.saturating_sub(self.uptime).min(Self::TICK_INTERVAL));
        (self.last_read_time + remaining_time).into()
    }
}
