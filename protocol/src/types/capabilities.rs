//! The features that a node supports beyond the first release. Work that needs one waits for a node that has it.

use std::{fmt, ops::BitOr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A bit set. A bit is never given another meaning, and bits from a newer version are kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
pub struct Capabilities(u32);

impl Capabilities {
    /// The node keeps outputs and log files, and accepts `outputs`.
    pub const OUTPUTS: Self = Self(1);
    /// The node accepts `stdin`.
    pub const STDIN: Self = Self(1 << 1);
    /// The node accepts `grace_period`, `warn_signal` and `warn_before`.
    pub const GRACEFUL_STOP: Self = Self(1 << 2);
    /// The node's built-in AM accepts `restart = "at-most-once"`.
    pub const AT_MOST_ONCE: Self = Self(1 << 3);
    /// The node accepts `caller`.
    pub const CALLER_CONTEXT: Self = Self(1 << 4);
    /// The node accepts `secret_env`.
    pub const SECRET_ENV: Self = Self(1 << 5);
    /// It takes a Hadoop launch context that is too long for an environment variable.
    pub const LARGE_HADOOP_CONTEXT: Self = Self(1 << 6);
    /// All capabilities of this version.
    pub const ALL: Self = Self((1 << Self::NAMES.len()) - 1);

    /// By bit index.
    const NAMES: [&str; 7] =
        ["outputs", "stdin", "graceful-stop", "at-most-once", "caller-context", "secret-env", "large-hadoop-context"];

    pub fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, other: Self) -> bool {
        other.difference(self).is_empty()
    }

    #[must_use]
    pub fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn iter_names(self) -> impl Iterator<Item = &'static str> {
        Self::NAMES.into_iter().zip(0..).filter(move |(_, index)| self.0 >> index & 1 == 1).map(|(name, _)| name)
    }

    /// The union of the capabilities whose conditions hold.
    pub(crate) fn from_conditions<const N: usize>(conditions: [(bool, Self); N]) -> Self {
        conditions
            .into_iter()
            .filter(|(is_enabled, _)| *is_enabled)
            .fold(Self::default(), |combined, (_, capability)| combined | capability)
    }
}

impl BitOr for Capabilities {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.iter_names().collect::<Vec<_>>().join(", "))
    }
}
