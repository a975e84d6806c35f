//! The queue file. It is applied atomically: any error rejects the whole file.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
    time::Duration,
};

use heddle_protocol::{HumanDuration, Name, QueueState};
use serde::Deserialize;
use toml::Spanned;

use super::amount::{Amount, parse_percent};

const MAX_QUEUE_COUNT: usize = 10_000;
const MAX_QUEUE_DEPTH: usize = 16;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct ConfigError {
    pub line: usize,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum AppOrder {
    /// The user with the smallest dominant share goes first, and then that user's app with the smallest.
    #[default]
    Fair,
    #[serde(alias = "first-come")]
    Fifo,
}

/// A number, or a percentage, which counts as its number.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Weight(pub f64);

impl TryFrom<toml::Value> for Weight {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let percent = value.as_str().and_then(|text| parse_percent(text)?.ok());
        let weight = percent.or(value.as_float()).or(value.as_integer().map(|weight| weight as f64));
        weight
            .filter(|weight| (1e-6..1e9).contains(weight))
            .map(Self)
            .ok_or("weight must be a number or a percentage above zero")
    }
}

/// One `[[queue]]`. From `users` onwards, a field that is `None` is inherited from the parent.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct QueueRules {
    name: Option<Name>,
    pub guarantee: Option<Amount>,
    pub maximum: Option<Amount>,
    pub weight: Option<Weight>,
    pub max_apps: Option<u32>,
    pub users: Option<BTreeSet<Name>>,
    pub user_maximum: Option<Amount>,
    pub user_soft_maximum: Option<Amount>,
    pub user_max_apps: Option<u32>,
    pub max_priority: Option<i32>,
    pub priority_ceiling: Option<i32>,
    pub state: Option<QueueState>,
    pub preemptible: Option<bool>,
    pub order: Option<AppOrder>,
    pub am_share: Option<Amount>,
}

impl QueueRules {
    fn inherit_from_parent(&mut self, parent: &Self) {
        self.users = self.users.take().or_else(|| parent.users.clone());
        self.user_maximum = self.user_maximum.take().or_else(|| parent.user_maximum.clone());
        self.am_share = self.am_share.take().or_else(|| parent.am_share.clone());
        self.user_max_apps = self.user_max_apps.or(parent.user_max_apps);
        self.max_priority = self.max_priority.or(parent.max_priority);
        self.order = self.order.or(parent.order);
        self.user_soft_maximum = self.user_soft_maximum.take().or_else(|| parent.user_soft_maximum.clone());
        self.priority_ceiling = self.priority_ceiling.or(parent.priority_ceiling);
        self.preemptible = self.preemptible.or(parent.preemptible);
        // A child cannot run while its parent is stopped.
        self.state = self.state.max(parent.state);
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct QueueFile {
    reserve_after: Option<HumanDuration>,
    preempt_after: Option<HumanDuration>,
    preempt_notice: Option<HumanDuration>,
    am_share: Option<Amount>,
    queue: Vec<Spanned<QueueRules>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct QueueConfig {
    /// How long the first request in scheduling order waits before resources are reserved for it.
    pub(crate) reserve_after: Duration,
    /// How long a queue stays under its guarantee before it preempts.
    pub(crate) preempt_after: Duration,
    /// How long a victim's AM is warned.
    pub preempt_notice: Duration,
    /// How much of the cluster, or of a queue's maximum, AMs may take.
    pub(crate) am_share: Amount,
    /// By full name, so every parent comes before its children.
    pub(crate) queues: BTreeMap<Name, QueueRules>,
}

impl Default for QueueConfig {
    fn default() -> Self {
        "[[queue]]\nname = 'default'".parse().expect("the default is valid")
    }
}

pub(crate) fn get_parent_name(name: &Name) -> Option<Name> {
    name.as_str().rsplit_once('.')?.0.parse().ok()
}

impl FromStr for QueueConfig {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let build_error_at = |offset: usize, cause: String| ConfigError {
            line: text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1,
            cause,
        };
        let file: QueueFile = toml::from_str(text)
            .map_err(|error| build_error_at(error.span().map_or(0, |span| span.start), error.message().into()))?;
        if !(1..=MAX_QUEUE_COUNT).contains(&file.queue.len()) {
            return Err(build_error_at(
                0,
                format!("the file needs 1 to {MAX_QUEUE_COUNT} tables [[queue]], each with a `name`"),
            ));
        }
        let (mut queues, mut offsets) = (BTreeMap::<Name, QueueRules>::new(), BTreeMap::new());
        for table in file.queue {
            let (offset, rules) = (table.span().start, table.into_inner());
            let name = rules.name.clone().ok_or_else(|| build_error_at(offset, "this queue needs a `name`".into()))?;
            let parts: Vec<_> = name.as_str().split('.').collect();
            if parts.contains(&"") || parts[0] == "root" || parts.len() > MAX_QUEUE_DEPTH {
                return Err(build_error_at(
                    offset,
                    format!(
                        "{name:?} must be 1 to {MAX_QUEUE_DEPTH} names joined by dots, and must not start with root"
                    ),
                ));
            }
            if offsets.insert(name.clone(), offset).is_some() {
                return Err(build_error_at(offset, format!("the queue {name} is declared twice")));
            }
            for parent in std::iter::successors(get_parent_name(&name), get_parent_name) {
                queues.entry(parent).or_default();
            }
            queues.insert(name, rules);
        }
        check_amounts(&queues)
            .map_err(|(name, cause)| build_error_at(offsets.get(name).copied().unwrap_or(0), cause))?;
        for name in queues.keys().cloned().collect::<Vec<_>>() {
            let parent = get_parent_name(&name).map(|parent| queues[&parent].clone()).unwrap_or_default();
            queues.entry(name).and_modify(|rules| rules.inherit_from_parent(&parent));
        }
        Ok(Self {
            reserve_after: file.reserve_after.map_or(Duration::from_secs(1), |duration| duration.0),
            preempt_after: file.preempt_after.map_or(Duration::from_secs(10), |duration| duration.0),
            preempt_notice: file.preempt_notice.map_or(Duration::from_secs(10), |duration| duration.0),
            am_share: file.am_share.unwrap_or(Amount::from_percent(50.0)),
            queues,
        })
    }
}

/// Rejects guarantees that cannot be met, and returns the name of the queue to report.
fn check_amounts(queues: &BTreeMap<Name, QueueRules>) -> Result<(), (&Name, String)> {
    let cluster = Amount::from_percent(100.0);
    // Each guarantee counts against that of the nearest ancestor that has one.
    let mut guarantees_by_source: BTreeMap<Option<Name>, Vec<(&Name, &Amount)>> = BTreeMap::new();
    for (name, guarantee) in queues.iter().filter_map(|(name, rules)| Some((name, rules.guarantee.as_ref()?))) {
        let mut ancestors = std::iter::successors(Some(name.clone()), get_parent_name);
        let exceeded_maximum = ancestors
            .find_map(|queue| Some((queues[&queue].maximum.as_ref()?.find_exceeded_resource(&[guarantee])?, queue)));
        if let Some((resource, queue)) = exceeded_maximum {
            return Err((name, format!("{name} is guaranteed more {resource} than the maximum of {queue}")));
        }
        let source = std::iter::successors(get_parent_name(name), get_parent_name)
            .find(|parent| queues[parent].guarantee.is_some());
        guarantees_by_source.entry(source).or_default().push((name, guarantee));
    }
    for (source, parts) in guarantees_by_source {
        let source_guarantee = source.as_ref().and_then(|source| queues[source].guarantee.as_ref()).unwrap_or(&cluster);
        let amounts: Vec<_> = parts.iter().map(|(_, amount)| *amount).collect();
        if let Some((resource, (last_queue, _))) = source_guarantee.find_exceeded_resource(&amounts).zip(parts.last()) {
            let source = source.map_or("the cluster has".into(), |source| format!("{source} is"));
            return Err((
                last_queue,
                format!("{last_queue} and the queues beside it are guaranteed more {resource} than {source}"),
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn config_errors_report_the_line_number() {
        let prefix = "[[queue]]\r\nname = 'a'\r\nguarantee = '60%'\r\n\r\n[[queue]]\r\n";
        for (suffix, line, cause) in [
            ("name = 'b'\nmaximun = '5%'", 7, "unknown field `maximun`"),
            ("name = 'b'\nmaximum = '150%'", 7, "not a percentage"),
            ("name = 'b'\nmaximum = 50", 7, "a percentage such as"),
            ("name = 'b'\nmaximum = { memory = 4096 }", 7, "write a unit"),
            ("name = 'b'\nmaximum = { cpu = 4 }", 7, "write `cpus`"),
            ("name = 'b'\nweight = 0", 7, "above zero"),
            ("name = 'b'\nstate = 'paused'", 7, "`running`"),
            ("name = 'b'\nguarantee = '50%'", 5, "more cpus than the cluster has"),
            ("name = 'a.b'\nguarantee = { gpu = '70%' }", 5, "more gpu than a is"),
            ("name = 'b'\nguarantee = { cpus = 4 }\nmaximum = { cpus = 2 }", 5, "than the maximum of b"),
            ("name = 'a'", 5, "declared twice"),
            ("name = 'a..b'", 5, "joined by dots"),
            ("weight = 1", 5, "needs a `name`"),
        ] {
            let error = format!("{prefix}{suffix}").parse::<QueueConfig>().unwrap_err();
            assert!(error.line == line && error.cause.contains(cause), "{suffix}: {error}");
        }
        assert!("".parse::<QueueConfig>().is_err());
    }

    #[test]
    fn parents_are_implied_and_children_inherit_their_rules() {
        let config: QueueConfig =
            "[[queue]]\nname = 'a.b.c'\n[[queue]]\nname = 'a'\norder = 'fifo'\nmax_apps = 2".parse().unwrap();
        let leaf = &config.queues["a.b.c"];
        assert_eq!((config.queues.len(), leaf.order, leaf.max_apps), (3, Some(AppOrder::Fifo), None));
    }
}
