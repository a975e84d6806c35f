//! Amounts of CPU, memory and named countable resources, as exact integers.

use std::{
    collections::BTreeMap,
    fmt,
    ops::{AddAssign, SubAssign},
    str::FromStr,
};

use serde::{Deserialize, Serialize, de, ser::SerializeMap};
use utoipa::openapi::schema::{ObjectBuilder, Type};

use crate::{Name, ParseError};

/// The largest count or number of CPUs. With it, sums over a whole cluster cannot overflow.
const MAX_RESOURCE_COUNT: u64 = 1_000_000_000;
/// For one container or one node. A sum over several may name more.
const MAX_NAMED_RESOURCES: usize = 32;

/// CPUs, in thousandths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cpus(pub u64);

impl Cpus {
    pub const fn from_count(count: u64) -> Self {
        Self(count * 1000)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl FromStr for Cpus {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        (text.trim().parse::<f64>().ok())
            .filter(|count| (0.0..=MAX_RESOURCE_COUNT as f64).contains(count))
            .map(|count| Self((count * 1000.0).round() as u64))
            .ok_or_else(|| ParseError::new(text, "a number of CPUs such as 2 or 0.5"))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

impl Serialize for Cpus {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 % 1000 {
            0 => serializer.serialize_u64(self.0 / 1000),
            _ => serializer.serialize_f64(self.as_f64()),
        }
    }
}

parsed_form!(Cpus, [Number, String], "a number of CPUs, to a thousandth");

/// A size. `2g` and `2GiB` are the same, as in Docker, Slurm and Spark; `2GB` is 2,000,000,000.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }
}

impl FromStr for Bytes {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut size = text.trim().to_ascii_lowercase();
        if size.ends_with(['k', 'm', 'g', 't', 'p']) {
            size.push_str("ib");
        }
        (size.parse::<bytesize::ByteSize>().ok())
            .filter(|size| size.0 <= 1 << 62)
            .map(|size| Self(size.0))
            .ok_or_else(|| ParseError::new(text, "a size such as 512MiB or 2g"))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let amount = (self.0 as f64 / (1u64 << (10 * power)) as f64 * 100.0).round() / 100.0;
        write!(f, "{amount} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize])
    }
}

parsed_form!(Bytes, [Number, String], "a size such as \"512MiB\" or \"2g\", or a number of bytes");

/// The resources that a container requests, a node has, or a group of containers uses.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources {
    pub cpus: Cpus,
    pub memory: Bytes,
    /// Never holds a zero, so that equal amounts compare equal.
    named: BTreeMap<Name, u64>,
}

impl Resources {
    /// The default size of an executor.
    pub const EXECUTOR: Self = Self::new(Cpus::from_count(1), Bytes::gib(1));
    pub const BUILT_IN_AM: Self = Self::new(Cpus(100), Bytes::mib(128));
    pub const GPU: &str = "gpu";

    pub const fn new(cpus: Cpus, memory: Bytes) -> Self {
        Self { cpus, memory, named: BTreeMap::new() }
    }

    /// Sets the count of a named resource such as `gpu`.
    #[must_use]
    pub fn with_named(mut self, name: Name, count: u64) -> Self {
        match count {
            0 => self.named.remove(&name),
            _ => self.named.insert(name, count),
        };
        self
    }

    pub fn get_named_count(&self, name: &str) -> u64 {
        self.named.get(name).copied().unwrap_or(0)
    }

    pub fn iter_named(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.named.iter().map(|(name, count)| (name, *count))
    }

    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    pub fn fits_in(&self, available: &Self) -> bool {
        self.cpus <= available.cpus
            && self.memory <= available.memory
            && self.iter_named().all(|(name, count)| count <= available.get_named_count(name.as_str()))
    }

    /// Formats the amounts by which `self` exceeds `available`.
    pub fn format_shortfall(&self, available: &Self) -> String {
        let shortfall = self.saturating_sub(available);
        let cpus_and_memory = [
            (shortfall.cpus.0, format!("{} CPU{}", shortfall.cpus, shortfall.get_cpu_plural_suffix())),
            (shortfall.memory.0, shortfall.memory.to_string()),
        ];
        let named = shortfall.iter_named().map(|(name, count)| (count, format!("{count} {name}")));
        cpus_and_memory
            .into_iter()
            .chain(named)
            .filter(|(amount, _)| *amount > 0)
            .map(|(_, description)| description)
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn get_cpu_plural_suffix(&self) -> &'static str {
        if self.cpus == Cpus::from_count(1) { "" } else { "s" }
    }

    /// Returns how many containers of size `self` fit in `available`.
    pub fn count_fitting_in(&self, available: &Self) -> u64 {
        self.iter_amount_pairs(available)
            .filter_map(|(unit_amount, total)| total.checked_div(unit_amount))
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Returns the largest fraction of `total` that `self` uses of any one resource.
    pub fn compute_dominant_share(&self, total: &Self) -> f64 {
        (self.iter_amount_pairs(total).filter(|(_, total)| *total > 0))
            .map(|(amount, total)| amount as f64 / total as f64)
            .fold(0.0, f64::max)
    }

    fn iter_amount_pairs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u64, u64)> + 'a {
        let named = self.iter_named().map(|(name, count)| (count, other.get_named_count(name.as_str())));
        [(self.cpus.0, other.cpus.0), (self.memory.0, other.memory.0)].into_iter().chain(named)
    }

    /// Combines two amounts, resource by resource.
    #[must_use]
    #[inline]
    pub fn zip_with(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let cpus_and_memory =
            Self::new(Cpus(combine(self.cpus.0, other.cpus.0)), Bytes(combine(self.memory.0, other.memory.0)));
        if self.named.is_empty() && other.named.is_empty() {
            return cpus_and_memory;
        }
        (self.named.keys().chain(other.named.keys())).fold(cpus_and_memory, |sum, name| {
            sum.with_named(
                name.clone(),
                combine(self.get_named_count(name.as_str()), other.get_named_count(name.as_str())),
            )
        })
    }

    /// Subtracts `other` from each resource, saturating at zero.
    #[must_use]
    pub fn saturating_sub(&self, other: &Self) -> Self {
        self.zip_with(other, u64::saturating_sub)
    }

    #[must_use]
    pub fn saturating_add(&self, other: &Self) -> Self {
        self.zip_with(other, u64::saturating_add)
    }

    #[must_use]
    pub fn saturating_mul(&self, count: u64) -> Self {
        self.zip_with(self, |amount, _| amount.saturating_mul(count))
    }

    /// Whether a container or a node can have this size.
    pub fn validate(&self) -> Result<(), String> {
        if self.cpus == Cpus(0) {
            Err("cpus must be at least 0.001".into())
        } else if self.cpus > Cpus::from_count(MAX_RESOURCE_COUNT) {
            Err(format!("cpus is {} and can be at most {MAX_RESOURCE_COUNT}", self.cpus))
        } else if self.memory < Bytes::mib(1) {
            Err(format!("memory is {} bytes and must be at least 1 MiB; write a unit, as in \"512MiB\"", self.memory.0))
        } else if self.memory > Bytes::gib(1 << 18) {
            Err(format!("memory is {} and can be at most 256 TiB", self.memory))
        } else if self.named.len() > MAX_NAMED_RESOURCES {
            Err(format!(
                "resources has {} names, and at most {MAX_NAMED_RESOURCES} named resources are allowed",
                self.named.len()
            ))
        } else if let Some((name, _)) = self.iter_named().find(|(_, count)| *count > MAX_RESOURCE_COUNT) {
            Err(format!("{name} can be at most {MAX_RESOURCE_COUNT}"))
        } else {
            self.named.keys().try_for_each(Self::check_name)
        }
    }

    /// Rejects a misspelling of `cpus`, `memory` or `gpu`. As a named resource, it would never be granted.
    pub fn check_name(name: &Name) -> Result<(), String> {
        let suggested_name = match name.as_str().to_ascii_lowercase().as_str() {
            "cpu" | "cpus" | "core" | "cores" | "vcores" => "cpus",
            "mem" | "memory" | "ram" | "memory_mb" | "memory-mb" => "memory",
            "gpu" | "gpus" if name.as_str() != Self::GPU => Self::GPU,
            _ => return Ok(()),
        };
        Err(format!("unknown resource `{name}`; write `{suggested_name}`"))
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        *self = self.saturating_add(other);
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        debug_assert!(other.fits_in(self), "{other} was never added to {self}");
        *self = self.saturating_sub(other);
    }
}

impl<'a> std::iter::Sum<&'a Self> for Resources {
    fn sum<I: Iterator<Item = &'a Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |sum, amount| sum.saturating_add(amount))
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} CPU{}, {}", self.cpus, self.get_cpu_plural_suffix(), self.memory)?;
        self.iter_named().try_for_each(|(name, count)| write!(f, ", {count} {name}"))
    }
}

impl Serialize for Resources {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(2 + self.named.len()))?;
        map.serialize_entry("cpus", &self.cpus)?;
        map.serialize_entry("memory", &self.memory)?;
        self.named.iter().try_for_each(|(name, count)| map.serialize_entry(name, count))?;
        map.end()
    }
}

struct ResourcesVisitor;

impl<'de> de::Visitor<'de> for ResourcesVisitor {
    type Value = Resources;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table of cpus, memory and named resources")
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<Resources, M::Error> {
        let mut resources = Resources::EXECUTOR;
        while let Some(name) = map.next_key::<Name>()? {
            match name.as_str() {
                "cpus" => resources.cpus = map.next_value()?,
                "memory" => resources.memory = map.next_value()?,
                _ => {
                    Resources::check_name(&name).map_err(de::Error::custom)?;
                    let count = map.next_value().map_err(|_| {
                        de::Error::custom(format_args!("`{name}` is not cpus or memory, so it must be a whole number"))
                    })?;
                    resources = resources.with_named(name, count);
                }
            }
        }
        Ok(resources)
    }
}

impl<'de> Deserialize<'de> for Resources {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ResourcesVisitor)
    }
}

impl utoipa::PartialSchema for Resources {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        ObjectBuilder::new()
            .description(Some(
                "CPUs (1 if left out), memory (1 GiB if left out) and counts of named resources such as `gpu`",
            ))
            .property("cpus", Cpus::schema())
            .property("memory", Bytes::schema())
            .additional_properties(Some(ObjectBuilder::new().schema_type(Type::Integer).minimum(Some(0))))
            .into()
    }
}

impl utoipa::ToSchema for Resources {}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_resources(json: &str) -> Result<Resources, String> {
        serde_json::from_str(json).map_err(|error| error.to_string())
    }

    #[test]
    fn sizes_parse_with_binary_and_decimal_units() {
        for text in ["2g", "2G", "2 GiB", "2Gi", " 2gib ", "2048m", "2147483648"] {
            assert_eq!(text.parse(), Ok(Bytes::gib(2)), "{text}");
        }
        assert_eq!("2GB".parse(), Ok(Bytes(2_000_000_000)));
        for text in ["", "-1", "two", "2 gigs", "1,5g", "99999999999999999999999"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
        let formatted = [Bytes(10), Bytes::mib(100), Bytes::mib(1536), Bytes::mib(1280)].map(|size| size.to_string());
        assert_eq!(formatted, ["10 B", "100 MiB", "1.5 GiB", "1.25 GiB"]);
    }

    #[test]
    fn amounts_round_trip_and_default() {
        let resources = parse_resources(r#"{"cpus": 0.5, "gpu": 2, "fpga": 0}"#).unwrap();
        assert_eq!(resources.to_string(), "0.5 CPUs, 1 GiB, 2 gpu");
        assert_eq!(parse_resources(&serde_json::to_string(&resources).unwrap()), Ok(resources));
    }

    #[test]
    fn misspelled_resources_are_rejected_by_name() {
        assert!(parse_resources(r#"{"cpu": 2}"#).unwrap_err().contains("`cpu`; write `cpus`"));
        assert!(parse_resources(r#"{"memroy": "2g"}"#).unwrap_err().contains("`memroy`"));
        assert!(parse_resources(r#"{"memory": 512}"#).unwrap().validate().unwrap_err().contains("write a unit"));
    }

    #[test]
    fn every_resource_must_fit() {
        let node = parse_resources(r#"{"cpus": 8, "memory": "4g", "gpu": 1}"#).unwrap();
        let gpu = parse_resources(r#"{"gpu": 1}"#).unwrap();
        assert_eq!((Resources::EXECUTOR.count_fitting_in(&node), gpu.count_fitting_in(&node)), (4, 1));
        assert!(!gpu.fits_in(&node.saturating_sub(&gpu)));
        assert_eq!(gpu.compute_dominant_share(&node), 1.0);
    }
}
