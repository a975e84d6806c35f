//! Time types. Decision logic receives the time as a parameter and never reads a clock.

use std::{fmt, ops::Add, str::FromStr, time::Duration};

use crate::ParseError;

/// A wall-clock time with millisecond precision. RFC 3339 on the wire.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    pub const fn from_millis(unix_millis: u64) -> Self {
        Self(unix_millis)
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    /// Fails for a time that RFC 3339 cannot express, which could not be read back. The error names `key`.
    pub fn check_range(self, key: &str) -> Result<(), String> {
        if self.0 > jiff::Timestamp::MAX.as_millisecond() as u64 {
            return Err(format!("{key} is {} ms after 1970, and can be at most {:.3}", self.0, jiff::Timestamp::MAX));
        }
        Ok(())
    }

    /// Zero if `earlier` is later.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let timestamp = jiff::Timestamp::from_millisecond(self.0 as i64).unwrap_or(jiff::Timestamp::MAX);
        write!(f, "{timestamp:.3}")
    }
}

impl FromStr for Timestamp {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        (text.parse::<jiff::Timestamp>().ok())
            .and_then(|timestamp| timestamp.as_millisecond().try_into().ok())
            .map(Self)
            .ok_or_else(|| ParseError::new(text, "a time such as 2027-01-31T12:00:00Z"))
    }
}

text_form!(Timestamp, [String], "an RFC 3339 time");

/// The current time on the wall clock and on the uptime clock.
#[derive(Debug, Clone, Copy, Default)]
pub struct ClockReading {
    /// For timestamps that users see.
    pub wall: Timestamp,
    /// For timeouts: how long this process has been running, excluding pauses, so that no peer times
    /// out for a period in which its heartbeats could not have been received.
    pub uptime: Duration,
}

/// A duration in human-readable form: `90s`, `1h 30m`, `7d`, or a number of seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HumanDuration(pub Duration);

impl HumanDuration {
    /// Prevents overflow when a duration is added to a timestamp.
    const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// Fails for a duration that could not be read back. The error names `key`.
    pub fn check_range(self, key: &str) -> Result<(), String> {
        if self.0 > Self::MAX_DURATION {
            return Err(format!("{key} is {} seconds, and can be at most 100 years", self.0.as_secs()));
        }
        Ok(())
    }

    /// [`Self::check_range`] for each optional duration, with its key.
    pub(crate) fn check_ranges<const N: usize>(durations: [(&str, Option<Self>); N]) -> Result<(), String> {
        durations
            .into_iter()
            .try_for_each(|(key, duration)| duration.map_or(Ok(()), |duration| duration.check_range(key)))
    }

    /// Truncates `duration` to whole seconds, or to milliseconds if it is under one second.
    pub fn from_duration_truncated(duration: Duration) -> Self {
        match duration.as_secs() {
            0 => Self(Duration::from_millis(duration.as_millis() as u64)),
            seconds => Self::from_secs(seconds),
        }
    }
}

impl FromStr for HumanDuration {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let duration = match text.trim().parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => (text.trim().to_ascii_lowercase().parse::<jiff::Span>())
                .and_then(|duration| duration.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
                .and_then(Duration::try_from)
                .ok(),
        };
        (duration.filter(|duration| *duration <= Self::MAX_DURATION).map(Self))
            .ok_or_else(|| ParseError::new(text, "a length of time such as 500ms, 30s, 15m, 2h or 7d"))
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#}", jiff::SignedDuration::try_from(self.0).unwrap_or(jiff::SignedDuration::MAX))
    }
}

text_form!(HumanDuration, [String, Number], "a length of time such as \"30s\" or \"1h 30m\", or a number of seconds");

/// Returns the exponential backoff delay before retry `retry_number`, counted from 1.
pub fn compute_backoff_delay(initial_delay: Duration, max_delay: Duration, retry_number: u32) -> Duration {
    initial_delay.saturating_mul(2u32.saturating_pow(retry_number.saturating_sub(1))).min(max_delay)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_parse_and_round_trip() {
        for (text, millis) in
            [("0", 0), ("1.5", 1500), ("500ms", 500), ("15 min", 900_000), ("1H 30M", 5_400_000), ("7d", 604_800_000)]
        {
            let duration: HumanDuration = text.parse().unwrap();
            assert_eq!(duration.0.as_millis(), millis, "{text}");
            assert_eq!(duration.to_string().parse(), Ok(duration));
        }
        for text in ["", "-1s", "-1", "soon", "NaN", "1e30", "1 month"] {
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
        }
    }

    #[test]
    fn backoff_delay_doubles_up_to_the_maximum() {
        let compute_delay_millis =
            |retry| compute_backoff_delay(Duration::from_millis(100), Duration::from_secs(10), retry).as_millis();
        assert_eq!([1, 2, 3, 7, 8, 1000].map(compute_delay_millis), [100, 200, 400, 6400, 10_000, 10_000]);
    }
}
