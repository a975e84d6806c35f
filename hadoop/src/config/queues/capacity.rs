//! The values of `capacity` and `maximum-capacity`, and the amounts of the cluster that they represent.

use std::collections::{BTreeMap, BTreeSet};

use heddle_protocol::Resources;
use toml::{Table, Value};

use crate::convert::{get_unit_factor, to_heddle_resource_name};

const MEMORY: &str = "memory";
const CPUS: &str = "cpus";
const BYTES_PER_MIB: f64 = (1 << 20) as f64;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Quantity {
    /// Of the parent in a [`Capacity`], and of the cluster in an [`Amount`].
    Percent(f64),
    Weight(f64),
    /// Memory is in MiB.
    Absolute(f64),
}

/// One quantity for all resources, or one for each that is named.
#[derive(Debug, Clone, Default, PartialEq)]
struct Quantities {
    default: Option<Quantity>,
    by_resource: BTreeMap<String, Quantity>,
}

impl Quantities {
    fn get_quantity(&self, resource: Option<&str>) -> Option<Quantity> {
        resource.and_then(|name| self.by_resource.get(name).copied()).or(self.default)
    }

    /// Calls `compute` for each resource that one of `sources` names, and with None for all the others.
    fn compute_per_resource(sources: &[&Self], compute: impl Fn(Option<&str>) -> Option<Quantity>) -> Self {
        let names: BTreeSet<_> = sources.iter().flat_map(|source| source.by_resource.keys()).collect();
        let by_resource = names.into_iter().filter_map(|name| Some((name.clone(), compute(Some(name))?))).collect();
        Self { default: compute(None), by_resource }
    }
}

/// As written: `40`, `2w`, or a vector such as `[memory=10Gi,vcores=25%,yarn.io/gpu=1w]`.
#[derive(Debug, Clone)]
pub(super) struct Capacity(Quantities);

/// A part of the cluster. It contains no weight.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Amount(Quantities);

pub(super) fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// Rounded down, so that children never add up to more than their parent.
pub(super) fn format_percent(percent: f64) -> Value {
    format!("{}%", (percent.min(100.0) * 1e4 + 1e-6).floor() / 1e4).into()
}

/// A number with no unit is a percentage, except in a vector, where `resource` is Some.
fn parse_quantity(text: &str, resource: Option<&str>) -> Option<Quantity> {
    let digits = text.trim().trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == '%');
    let (number, unit) = (parse_number(digits).filter(|number| *number >= 0.0)?, &text.trim()[digits.len()..]);
    match (unit, resource) {
        ("w", _) => Some(Quantity::Weight(number)),
        ("%", _) | ("" | "f" | "F", None) => (number <= 100.0).then_some(Quantity::Percent(number)),
        (_, None) => None,
        ("", _) => Some(Quantity::Absolute(number)),
        (_, Some(MEMORY)) => Some(Quantity::Absolute(number * get_unit_factor(unit)? / BYTES_PER_MIB)),
        _ => Some(Quantity::Absolute(number * get_unit_factor(unit)?)),
    }
}

impl Capacity {
    pub fn from_percent(percent: f64) -> Self {
        Self(Quantities { default: Some(Quantity::Percent(percent)), by_resource: BTreeMap::new() })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let Some(vector) = text.trim().strip_prefix('[') else {
            return Some(Self(Quantities { default: Some(parse_quantity(text, None)?), by_resource: BTreeMap::new() }));
        };
        let parse_entry = |entry: &str| {
            let (name, value) = entry.split_once('=')?;
            let name = match name.trim() {
                "memory" | "memory-mb" => MEMORY.into(),
                "vcores" => CPUS.into(),
                yarn_name => to_heddle_resource_name(yarn_name)
                    .ok()
                    .filter(|name| Resources::check_name(name).is_ok())?
                    .to_string(),
            };
            Some((name.clone(), parse_quantity(value, Some(&name))?))
        };
        let by_resource = vector.strip_suffix(']')?.split(',').map(parse_entry).collect::<Option<_>>()?;
        Some(Self(Quantities { default: None, by_resource }))
    }

    /// The sums of the percentages and of the weights that these siblings have of a resource.
    fn sum_shares(siblings: &[Self], resource: Option<&str>) -> (f64, f64) {
        let quantities = siblings.iter().filter_map(|sibling| sibling.0.get_quantity(resource));
        quantities.fold((0.0, 0.0), |(percent_sum, weight_sum), quantity| match quantity {
            Quantity::Percent(percent) => (percent_sum + percent, weight_sum),
            Quantity::Weight(weight) => (percent_sum, weight_sum + weight),
            Quantity::Absolute(_) => (percent_sum, weight_sum),
        })
    }

    pub fn sum_percentages(siblings: &[Self]) -> f64 {
        Self::sum_shares(siblings, Some(MEMORY)).0
    }

    /// Weights divide what the percentages of `siblings`, which include `self`, leave of `parent`.
    pub fn resolve_amount(&self, parent: &Amount, siblings: &[Self]) -> Amount {
        let sources: Vec<_> = siblings.iter().map(|sibling| &sibling.0).chain([&self.0, &parent.0]).collect();
        Amount(Quantities::compute_per_resource(&sources, |resource| {
            let (percent_sum, weight_sum) = Self::sum_shares(siblings, resource);
            let fraction = match self.0.get_quantity(resource)? {
                absolute @ Quantity::Absolute(_) => return Some(absolute),
                // YARN tolerates a sum that rounding has taken just over 100.
                Quantity::Percent(percent) => percent / percent_sum.max(100.0),
                Quantity::Weight(weight) => {
                    weight / weight_sum.max(f64::MIN_POSITIVE) * (1.0 - percent_sum / 100.0).max(0.0)
                }
            };
            parent.0.get_quantity(resource).map(|parent_quantity| scale_quantity(parent_quantity, fraction))
        }))
    }
}

fn scale_quantity(quantity: Quantity, factor: f64) -> Quantity {
    match quantity {
        Quantity::Percent(percent) => Quantity::Percent(percent * factor),
        Quantity::Weight(weight) => Quantity::Weight(weight * factor),
        Quantity::Absolute(count) => Quantity::Absolute(count * factor),
    }
}

impl Amount {
    pub fn from_whole_cluster() -> Self {
        Self(Capacity::from_percent(100.0).0)
    }

    pub fn multiply_by(&self, factor: f64) -> Self {
        Self(Quantities::compute_per_resource(&[&self.0], |resource| {
            Some(scale_quantity(self.0.get_quantity(resource)?, factor))
        }))
    }

    /// A percentage and an absolute amount cannot be compared, so in that case the quantity of `self` is kept.
    pub fn limit_to(&self, maximum: &Self) -> Self {
        Self(Quantities::compute_per_resource(&[&self.0, &maximum.0], |resource| {
            Some(match (self.0.get_quantity(resource)?, maximum.0.get_quantity(resource)) {
                (Quantity::Percent(quantity), Some(Quantity::Percent(limit))) => Quantity::Percent(quantity.min(limit)),
                (Quantity::Absolute(quantity), Some(Quantity::Absolute(limit))) => {
                    Quantity::Absolute(quantity.min(limit))
                }
                (quantity, _) => quantity,
            })
        }))
    }

    /// Its memory, in percent or GiB. YARN divides spare resources among siblings in this proportion.
    pub fn to_weight(&self) -> f64 {
        let weight = match self.0.get_quantity(Some(MEMORY)) {
            Some(Quantity::Percent(percent)) => percent,
            Some(Quantity::Absolute(mebibytes)) => mebibytes / 1024.0,
            Some(Quantity::Weight(_)) | None => 0.0,
        };
        ((weight * 1e4).round() / 1e4).clamp(1e-4, 1e8)
    }

    pub fn is_whole_cluster(&self) -> bool {
        let mut quantities = self.0.by_resource.values().chain(&self.0.default);
        quantities.all(|quantity| matches!(quantity, Quantity::Percent(100.0..)))
    }

    /// None if it is zero. An absolute zero is omitted, because on YARN it means that the resource is not counted.
    pub fn to_toml(&self) -> Option<Value> {
        if let (Some(Quantity::Percent(percent)), true) = (self.0.default, self.0.by_resource.is_empty()) {
            return (percent >= 1e-4).then(|| format_percent(percent));
        }
        let format_entry = |name: &str| {
            let value = match self.0.get_quantity(Some(name))? {
                Quantity::Percent(percent @ 1e-4..) => format_percent(percent),
                Quantity::Absolute(count @ 0.001..) if name == CPUS => ((count * 1e3 + 1e-6).floor() / 1e3).into(),
                Quantity::Absolute(count @ 1.0..) if name == MEMORY => format!("{}MiB", (count + 1e-6) as u64).into(),
                Quantity::Absolute(count @ 1.0..) => ((count + 1e-6) as i64).into(),
                _ => return None,
            };
            Some((name.into(), value))
        };
        let table: Table =
            self.0.by_resource.keys().map(String::as_str).chain([CPUS, MEMORY]).filter_map(format_entry).collect();
        (!table.is_empty()).then(|| table.into())
    }
}
