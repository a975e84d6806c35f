//! Decides until when the supervisor may start a process. It does no I/O and reads no clock.
//!
//! The resource manager declares a node lost no sooner than the node timeout after the node sent the last message that
//! got a response. A lease that ends before then keeps the node from starting a container that may have been declared
//! lost. Leases are short, and each is sent only after the previous one is acknowledged, so they also detect a hung
//! supervisor and prove that it can start no more containers.
//!
//! Leases are on the wall clock, which both processes share and which runs while either is paused.

use std::{collections::VecDeque, time::Duration};

use heddle_protocol::{ClockReading, Timestamp};

const MAX_LEASE_DURATION: Duration = Duration::from_secs(5);
/// A lease is renewed once it has less than this left.
const RENEWAL_THRESHOLD: Duration = Duration::from_secs(4);
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(4);
/// The fraction of the node timeout that a lease may use. The remainder covers clock drift.
const NODE_TIMEOUT_FRACTION: f64 = 0.9;

#[derive(Debug, Default)]
pub struct LaunchLease {
    node_timeout: Duration,
    /// The send time of each registration or heartbeat that has no response yet.
    send_times: VecDeque<Timestamp>,
    /// Until then the resource manager cannot declare this node lost.
    safe_until: Timestamp,
    granted_until: Timestamp,
    /// The uptime at which the lease that is not yet acknowledged was sent.
    pending_since: Option<Duration>,
}

impl LaunchLease {
    pub fn record_registration(&mut self, now: ClockReading) {
        self.send_times = [now.wall].into();
    }

    pub fn record_heartbeat(&mut self, now: ClockReading) {
        self.send_times.push_back(now.wall);
    }

    pub fn record_registration_response(&mut self, node_timeout: Duration) {
        self.node_timeout = node_timeout;
        self.record_response();
    }

    pub fn record_response(&mut self) {
        if let Some(send_time) = self.send_times.pop_front() {
            self.safe_until = send_time + self.node_timeout.mul_f64(NODE_TIMEOUT_FRACTION);
        }
    }

    /// A supervisor that has just been attached holds no lease.
    pub fn reset_supervisor(&mut self) {
        (self.granted_until, self.pending_since) = Default::default();
    }

    pub fn record_acknowledgement(&mut self) {
        self.pending_since = None;
    }

    /// Returns the end of the lease to send to the supervisor, if a renewal is due.
    pub fn renew_if_due(&mut self, now: ClockReading) -> Option<Timestamp> {
        let (lease_end, remaining_time) =
            (self.safe_until.min(now.wall + MAX_LEASE_DURATION), self.granted_until.duration_since(now.wall));
        let has_clock_stepped_back = remaining_time > MAX_LEASE_DURATION;
        let is_due = has_clock_stepped_back
            || remaining_time < RENEWAL_THRESHOLD && lease_end > self.granted_until.max(now.wall);
        (is_due && self.pending_since.is_none()).then(|| {
            (self.granted_until, self.pending_since) = (lease_end, Some(now.uptime));
            lease_end
        })
    }

    /// Returns the end of the last lease if the supervisor is unresponsive and that lease has expired.
    pub fn find_expired_lease(&self, now: ClockReading) -> Option<Timestamp> {
        let is_overdue =
            self.pending_since.is_some_and(|send_uptime| now.uptime - send_uptime >= ACKNOWLEDGEMENT_TIMEOUT);
        (is_overdue && now.wall > self.granted_until).then_some(self.granted_until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_clock_reading(second: u64) -> ClockReading {
        ClockReading { wall: Timestamp::from_millis(second * 1000), uptime: Duration::from_secs(second) }
    }

    #[test]
    fn response_read_after_a_pause_grants_no_lease() {
        let mut lease = LaunchLease::default();
        lease.record_registration(create_clock_reading(100));
        lease.record_registration_response(Duration::from_secs(10));
        assert_eq!(lease.renew_if_due(create_clock_reading(100)), Some(create_clock_reading(105).wall));
        lease.record_acknowledgement();
        lease.record_heartbeat(create_clock_reading(101));
        lease.record_response();
        assert_eq!(lease.renew_if_due(create_clock_reading(111)), None);
        lease.record_heartbeat(create_clock_reading(111));
        lease.record_response();
        assert_eq!(lease.renew_if_due(create_clock_reading(111)), Some(create_clock_reading(116).wall));
    }

    #[test]
    fn unresponsive_supervisor_gets_no_further_lease() {
        let mut lease = LaunchLease::default();
        lease.record_registration(create_clock_reading(100));
        lease.record_registration_response(Duration::from_secs(30));
        lease.renew_if_due(create_clock_reading(100)).unwrap();
        assert_eq!(
            (lease.renew_if_due(create_clock_reading(104)), lease.find_expired_lease(create_clock_reading(104))),
            (None, None)
        );
        assert_eq!(lease.find_expired_lease(create_clock_reading(106)), Some(create_clock_reading(105).wall));
        lease.record_acknowledgement();
        assert_eq!(lease.find_expired_lease(create_clock_reading(106)), None);
    }
}
