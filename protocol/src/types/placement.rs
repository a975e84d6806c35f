//! A container's placement constraints and preferences.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Name, ParseError};

/// The maximum number of names in one placement, or in one app's list of excluded nodes.
pub const MAX_PLACEMENT_NAMES: usize = 10_000;
const MAX_CONSTRAINT_COUNT: usize = 32;

pub type Labels = BTreeMap<Name, Name>;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    /// The node's labels must satisfy all of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<Constraint>,
    /// If `hosts` or `racks` is set, only a node that matches one of them is eligible.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub hosts: BTreeSet<Name>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub racks: BTreeSet<Name>,
    /// Used if they have enough free resources at the time; a request never waits for them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub prefer_hosts: BTreeSet<Name>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub prefer_racks: BTreeSet<Name>,
    /// By default, the node with the most free resources is selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    /// The node with the fewest of the app's containers.
    Spread,
    /// The node with the least free resources that fits the container.
    Pack,
}

impl Placement {
    pub fn is_unconstrained(&self) -> bool {
        *self == Self::default()
    }

    /// Whether `hosts` or `racks` restricts the eligible nodes.
    pub fn is_pinned(&self) -> bool {
        !self.hosts.is_empty() || !self.racks.is_empty()
    }

    /// Returns the number of hosts, racks, labels and label values in the placement.
    pub fn count_names(&self) -> usize {
        let label_name_count: usize = self.constraints.iter().map(|constraint| 1 + constraint.values.len()).sum();
        self.hosts.len() + self.racks.len() + self.prefer_hosts.len() + self.prefer_racks.len() + label_name_count
    }

    pub fn validate(&self) -> Result<(), String> {
        if self.count_names() > MAX_PLACEMENT_NAMES {
            Err(format!("placement can name at most {MAX_PLACEMENT_NAMES} hosts, racks and labels"))
        } else if self.constraints.len() > MAX_CONSTRAINT_COUNT {
            Err(format!("placement can have at most {MAX_CONSTRAINT_COUNT} constraints"))
        } else {
            Ok(())
        }
    }
}

/// A condition on one label: `ssd`, `!spot`, `zone=a|b` or `zone!=c`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Constraint {
    label: Name,
    /// Empty for any value.
    values: Vec<Name>,
    is_negated: bool,
}

impl Constraint {
    pub fn matches_labels(&self, labels: &Labels) -> bool {
        labels.get(&self.label).is_some_and(|value| self.values.is_empty() || self.values.contains(value))
            != self.is_negated
    }
}

impl FromStr for Constraint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse_constraint = || {
            let (label, values) =
                text.split_once('=').map_or((text.trim(), None), |(label, values)| (label.trim(), Some(values)));
            let negated_label = if values.is_some() { label.strip_suffix('!') } else { label.strip_prefix('!') };
            let values = values.into_iter().flat_map(|values| values.trim_start_matches('=').split('|'));
            let values = values.map(|value| value.trim().parse().ok()).collect::<Option<_>>()?;
            Some(Self {
                label: negated_label.unwrap_or(label).trim().parse().ok()?,
                values,
                is_negated: negated_label.is_some(),
            })
        };
        parse_constraint().ok_or_else(|| ParseError::new(text, "a constraint such as ssd, !spot, zone=a|b or zone!=c"))
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (label, negation) = (&self.label, if self.is_negated { "!" } else { "" });
        match self.values.iter().map(Name::as_str).collect::<Vec<_>>().join("|") {
            values if values.is_empty() => write!(f, "{negation}{label}"),
            values => write!(f, "{label}{negation}={values}"),
        }
    }
}

text_form!(Constraint, [String, Number], "a condition on a node's labels: ssd, !spot, zone=a|b or zone!=c");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constraints_round_trip_and_match_labels() {
        let labels = [("zone", "a"), ("ssd", "true")]
            .map(|(label, value)| (Name::from_static(label), Name::from_static(value)))
            .into();
        for (text, expected_match) in [
            ("ssd", true),
            ("!ssd", false),
            ("!spot", true),
            ("zone = b | a", true),
            ("zone!=a", false),
            ("os!=bsd", true),
            ("os==bsd", false),
        ] {
            let constraint: Constraint = text.parse().unwrap();
            assert_eq!(constraint.matches_labels(&labels), expected_match, "{text}");
            assert_eq!(constraint.to_string().parse(), Ok(constraint));
        }
        assert!(["", "zone=", "!zone=a", "a b"].iter().all(|text| text.parse::<Constraint>().is_err()));
    }
}
