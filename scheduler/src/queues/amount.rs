//! Guarantees and limits, as amounts or as percentages of the cluster.

use std::{collections::BTreeMap, fmt};

use heddle_protocol::{Bytes, Cpus, Name, Resources};
use serde::{Deserialize, de};

/// What a limit resolves to for a resource that it does not mention.
pub(crate) const UNLIMITED: u64 = u64::MAX;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Quantity {
    Fixed(u64),
    Percent(f64),
}

/// `"40%"`, or a table such as `{ cpus = 16, memory = "64g", gpu = "50%" }`.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Amount {
    /// Applies to every resource that is not in `by_resource`.
    default_percent: Option<f64>,
    by_resource: BTreeMap<Name, Quantity>,
}

impl Amount {
    fn get_quantity(&self, resource: &str) -> Option<Quantity> {
        self.by_resource.get(resource).copied().or(self.default_percent.map(Quantity::Percent))
    }

    /// Converts to absolute amounts of `cluster`. An unspecified resource becomes `default_amount`.
    pub fn resolve_resources(&self, cluster: &Resources, default_amount: u64) -> Resources {
        let resolve_amount = |resource: &str, total: u64| match self.get_quantity(resource) {
            Some(Quantity::Fixed(amount)) => amount,
            Some(Quantity::Percent(percent)) => (total as f64 * percent / 100.0).round() as u64,
            None => default_amount,
        };
        let cpus_and_memory = Resources::new(
            Cpus(resolve_amount("cpus", cluster.cpus.0)),
            Bytes(resolve_amount("memory", cluster.memory.0)),
        );
        cluster.iter_named().fold(cpus_and_memory, |sum, (name, total)| {
            sum.with_named(name.clone(), resolve_amount(name.as_str(), total))
        })
    }

    /// Every container uses CPU and memory, so a guarantee that omits either gets its dominant share of that
    /// resource. Otherwise the queue could use any amount of it and still be under its guarantee.
    pub fn resolve_guarantee(&self, cluster: &Resources) -> Resources {
        let mut guarantee = self.resolve_resources(cluster, 0);
        let implied_guarantee = Self::from_percent(guarantee.compute_dominant_share(cluster).min(1.0) * 100.0)
            .resolve_resources(cluster, 0);
        guarantee.cpus = self.get_quantity("cpus").map_or(implied_guarantee.cpus, |_| guarantee.cpus);
        guarantee.memory = self.get_quantity("memory").map_or(implied_guarantee.memory, |_| guarantee.memory);
        guarantee
    }

    /// Whether this amount specifies any resource that `size` needs.
    pub fn covers_any_resource(&self, size: &Resources) -> bool {
        ["cpus", "memory"]
            .into_iter()
            .chain(size.iter_named().map(|(name, _)| name.as_str()))
            .any(|resource| self.get_quantity(resource).is_some())
    }

    /// Returns a resource for which the sum of `parts` exceeds `self`, on a cluster of any size.
    pub fn find_exceeded_resource<'a>(&'a self, parts: &[&'a Self]) -> Option<&'a str> {
        let resource_names = parts.iter().chain([&self]).flat_map(|amount| amount.by_resource.keys().map(Name::as_str));
        ["cpus", "memory"].into_iter().chain(resource_names).find(|resource| {
            let (mut fixed, mut percent) = (0u64, 0.0);
            for part in parts.iter().filter_map(|part| part.get_quantity(resource)) {
                match part {
                    Quantity::Fixed(amount) => fixed = fixed.saturating_add(amount),
                    Quantity::Percent(amount) => percent += amount,
                }
            }
            match self.get_quantity(resource) {
                Some(Quantity::Fixed(total)) => fixed > total,
                Some(Quantity::Percent(total)) => percent > total + 1e-6,
                None => false,
            }
        })
    }

    pub fn from_percent(percent: f64) -> Self {
        Self { default_percent: Some(percent), by_resource: BTreeMap::new() }
    }
}

/// None unless the text ends with `%`.
pub(crate) fn parse_percent(text: &str) -> Option<Result<f64, String>> {
    let number = text.trim().strip_suffix('%')?.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
    Some(number.ok_or_else(|| format!("{text:?} is not a percentage from 0% to 100%")))
}

fn parse_quantity(resource: &Name, value: toml::Value) -> Result<Quantity, String> {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    if let Some(percent) = parse_percent(&text) {
        return percent.map(Quantity::Percent);
    }
    let fixed = match resource.as_str() {
        "cpus" => text.parse().map(|Cpus(millis)| millis).map_err(|error| error.to_string()),
        "memory" => match text.parse() {
            Ok(Bytes(1..1_048_576)) => Err(format!("memory is {text} bytes; write a unit, as in \"64GiB\"")),
            other => other.map(|Bytes(bytes)| bytes).map_err(|error| error.to_string()),
        },
        _ => text
            .trim()
            .parse()
            .map_err(|_| format!("`{resource}` is not cpus or memory, so it must be a whole number or a percentage")),
    };
    fixed.map(Quantity::Fixed)
}

struct AmountVisitor;

impl<'de> de::Visitor<'de> for AmountVisitor {
    type Value = Amount;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a percentage such as \"40%\", or a table such as { cpus = 16, memory = \"64g\" }")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Amount, E> {
        let percent = parse_percent(text).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))?;
        percent.map(Amount::from_percent).map_err(E::custom)
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<Amount, M::Error> {
        let mut amount = Amount::default();
        while let Some((resource, value)) = map.next_entry::<Name, _>()? {
            if !["cpus", "memory"].contains(&resource.as_str()) {
                Resources::check_name(&resource).map_err(de::Error::custom)?;
            }
            let quantity = parse_quantity(&resource, value).map_err(de::Error::custom)?;
            amount.by_resource.insert(resource, quantity);
        }
        Ok(amount)
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AmountVisitor)
    }
}
