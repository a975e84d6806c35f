//! Ids have YARN's format, because Hadoop clients parse them.

use std::{borrow::Borrow, fmt, str::FromStr};

use arrayvec::ArrayString;
use smol_str::SmolStr;

/// `text` does not parse as the `expected` kind of value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    text: String,
    expected: &'static str,
}

impl ParseError {
    pub fn new(text: &str, expected: &'static str) -> Self {
        Self { text: text.chars().take(80).collect(), expected }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AppId {
    /// Counts the cluster's apps from 1, across restarts.
    pub number: u32,
    /// When the resource manager that issued the id became the leader, in Unix milliseconds.
    pub cluster_timestamp: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId {
    pub app: AppId,
    pub number: u32,
}

/// Orders an app's containers by the time of their grant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContainerId {
    pub attempt: AttemptId,
    /// The epoch above a 40-bit sequence number, as YARN packs them.
    pub serial: u64,
}

const SEQUENCE_BITS: u32 = 40;
const EPOCH_BITS: u32 = 23;

impl AppId {
    pub fn to_attempt_id(self, number: u32) -> AttemptId {
        AttemptId { app: self, number }
    }

    fn from_parts(cluster_timestamp: &str, number: &str) -> Option<Self> {
        Some(Self { cluster_timestamp: cluster_timestamp.parse().ok()?, number: number.parse().ok()? })
    }
}

impl AttemptId {
    pub fn to_container_id(self, epoch: u32, sequence: u64) -> ContainerId {
        ContainerId { attempt: self, serial: u64::from(epoch) << SEQUENCE_BITS | sequence }
    }
}

impl ContainerId {
    pub fn get_app_id(self) -> AppId {
        self.attempt.app
    }

    pub fn get_epoch(self) -> u64 {
        self.serial >> SEQUENCE_BITS
    }

    pub fn get_sequence(self) -> u64 {
        self.serial & ((1 << SEQUENCE_BITS) - 1)
    }
}

impl fmt::Display for AppId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "application_{}_{:04}", self.cluster_timestamp, self.number)
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "appattempt_{}_{:04}_{:06}", self.app.cluster_timestamp, self.app.number, self.number)
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let AttemptId { app: AppId { cluster_timestamp, number }, number: attempt } = self.attempt;
        // `write!` is slow at padding, and each container's id is written in four messages.
        let (mut text, mut buffer) = (ArrayString::<80>::new(), itoa::Buffer::new());
        for (prefix, field, width) in [
            ("container_e", self.get_epoch(), 2),
            ("_", cluster_timestamp, 1),
            ("_", number.into(), 4),
            ("_", attempt.into(), 2),
            ("_", self.get_sequence(), 6),
        ] {
            let digits = buffer.format(field);
            [prefix, &"000000"[digits.len().min(width)..width], digits]
                .into_iter()
                .for_each(|part| text.push_str(part));
        }
        f.write_str(&text)
    }
}

fn split_fields<'a, const N: usize>(text: &'a str, prefix: &str) -> Option<[&'a str; N]> {
    let mut parts = text.strip_prefix(prefix)?.splitn(N, '_');
    Some(std::array::from_fn(|_| parts.next().unwrap_or_default()))
}

impl FromStr for AppId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        split_fields(text, "application_")
            .and_then(|[cluster_timestamp, number]| Self::from_parts(cluster_timestamp, number))
            .ok_or_else(|| ParseError::new(text, "an app id such as application_1800000000000_0001"))
    }
}

impl FromStr for AttemptId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        split_fields(text, "appattempt_")
            .and_then(|[cluster_timestamp, app, number]| {
                Some(AppId::from_parts(cluster_timestamp, app)?.to_attempt_id(number.parse().ok()?))
            })
            .ok_or_else(|| ParseError::new(text, "an attempt id such as appattempt_1800000000000_0001_000001"))
    }
}

impl FromStr for ContainerId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        split_fields(text, "container_e")
            .and_then(|[epoch, cluster_timestamp, app, attempt, sequence]| {
                let epoch = epoch.parse().ok().filter(|epoch| *epoch < 1 << EPOCH_BITS)?;
                let sequence = sequence.parse().ok().filter(|sequence| *sequence < 1 << SEQUENCE_BITS)?;
                Some(
                    AppId::from_parts(cluster_timestamp, app)?
                        .to_attempt_id(attempt.parse().ok()?)
                        .to_container_id(epoch, sequence),
                )
            })
            .ok_or_else(|| ParseError::new(text, "a container id such as container_e01_1800000000000_0001_01_000001"))
    }
}

text_form!(AppId, [String], "an app id");
text_form!(AttemptId, [String], "an attempt id");
text_form!(ContainerId, [String], "a container id");

/// The id of an app or of a container, as commands take them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Id {
    App(AppId),
    Container(ContainerId),
}

impl std::fmt::Display for Id {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::App(id) => id.fmt(formatter),
            Self::Container(id) => id.fmt(formatter),
        }
    }
}

impl FromStr for Id {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        (text.parse().map(Self::App))
            .or_else(|_| text.parse().map(Self::Container))
            .map_err(|_| ParseError::new(text, "an app or container id; `heddle apps` lists the apps"))
    }
}

/// An abbreviated id. Only the resource manager can resolve it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ShortId {
    /// The caller's newest app.
    Last,
    App(u32),
    /// An app's number, and the container's within it.
    Container(u32, u64),
}

impl FromStr for ShortId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parsed = match text.split_once('.') {
            Some((app, sequence)) => {
                app.parse().ok().zip(sequence.parse().ok()).map(|(app, sequence)| Self::Container(app, sequence))
            }
            None => text.parse().ok().map(Self::App).or((text == "last").then_some(Self::Last)),
        };
        parsed.ok_or_else(|| ParseError::new(text, "a short id such as 12, 12.3 or last"))
    }
}

impl fmt::Display for ShortId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Last => f.write_str("last"),
            Self::App(number) => number.fmt(f),
            Self::Container(app, sequence) => write!(f, "{app}.{sequence}"),
        }
    }
}

text_form!(ShortId, [String], "a short id such as 12, 12.3 or last");

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
pub struct FullId {
    /// An app's or a container's.
    pub id: String,
}

/// One connection of one node. Never used twice, because it includes the epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct SessionId(pub u64);

/// The name of a node, user, account, queue, group or resource. It is safe in a path or a URL.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(SmolStr);

impl Name {
    /// # Panics
    /// If `text` is not a valid name.
    pub fn from_static(text: &'static str) -> Self {
        text.parse().expect("a literal name is valid")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_allowed = |c: char| c.is_alphanumeric() || "._-@".contains(c);
        if (1..=128).contains(&text.len()) && text.chars().all(is_allowed) && !text.starts_with(['.', '-']) {
            Ok(Self(text.into()))
        } else {
            Err(ParseError::new(text, "a name: use 1 to 128 letters, digits and . _ - @, not starting with . or -"))
        }
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

text_form!(Name, [String, Number], "a name of letters, digits and . _ - @");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_have_the_yarn_format_and_round_trip() {
        let app = AppId { cluster_timestamp: 1_800_000_000_000, number: 7 };
        let container = app.to_attempt_id(2).to_container_id(3, 41);
        assert_eq!(app.to_string(), "application_1800000000000_0007");
        assert_eq!(container.attempt.to_string(), "appattempt_1800000000000_0007_000002");
        assert_eq!(container.to_string(), "container_e03_1800000000000_0007_02_000041");
        let longest_id = ContainerId {
            attempt: AppId { cluster_timestamp: u64::MAX, number: u32::MAX }.to_attempt_id(u32::MAX),
            serial: u64::MAX,
        };
        assert_eq!(
            longest_id.to_string(),
            "container_e16777215_18446744073709551615_4294967295_4294967295_1099511627775"
        );
        assert_eq!(container.serial, 3 << 40 | 41);
        assert_eq!(app.to_string().parse(), Ok(Id::App(app)));
        assert_eq!(container.to_string().parse(), Ok(Id::Container(container)));
        assert_eq!(container.attempt.to_string().parse(), Ok(container.attempt));
    }

    #[test]
    fn malformed_ids_and_names_are_rejected() {
        for text in
            ["", "application_1", "application_1_2_3", "container_e01_1_1_1", "container_e1_1_1_1_1099511627776"]
        {
            assert!(text.parse::<Id>().is_err(), "{text}");
        }
        for text in ["", "..", "a/b", "a b", "-rf", "a\n"] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
