//! Ids, sizes and loss reasons, from Heddle's to YARN's and back.

pub mod asks;
pub mod outcome;

use std::collections::BTreeSet;

use heddle_protocol::{AppId, AttemptId, Bytes, ContainerId, Cpus, LossKind, LossReason, Name, Resources};

use crate::{
    exception::{RemoteException, Result},
    wire,
};

/// YARN's prefix for the names of its two predefined resource types, GPUs and FPGAs.
const YARN_PREFIX: &str = "yarn.io/";
const FPGA_RESOURCE: &str = "fpga";
const BUILT_IN_RESOURCES: [&str; 2] = ["memory-mb", "vcores"];
/// The exit status of a container that has none.
pub const INVALID_EXIT_STATUS: i32 = -1000;

impl From<AppId> for wire::AppId {
    fn from(id: AppId) -> Self {
        Self { number: Some(id.number as i32), cluster_timestamp: Some(id.cluster_timestamp as i64) }
    }
}

impl From<AttemptId> for wire::AttemptId {
    fn from(id: AttemptId) -> Self {
        Self { app: Some(id.app.into()), number: Some(id.number as i32) }
    }
}

impl From<ContainerId> for wire::ContainerId {
    fn from(id: ContainerId) -> Self {
        Self { attempt: Some(id.attempt.into()), serial: Some(id.serial as i64) }
    }
}

pub fn to_app_id(id: Option<wire::AppId>) -> Result<AppId> {
    let id = id.ok_or_else(|| RemoteException::from_missing_field("application id"))?;
    Ok(AppId { number: id.number() as u32, cluster_timestamp: id.cluster_timestamp() as u64 })
}

pub fn to_attempt_id(id: Option<wire::AttemptId>) -> Result<AttemptId> {
    let id = id.unwrap_or_default();
    Ok(AttemptId { number: id.number() as u32, app: to_app_id(id.app)? })
}

pub fn to_container_id(id: Option<wire::ContainerId>) -> Result<ContainerId> {
    let id = id.unwrap_or_default();
    Ok(ContainerId {
        serial: id.serial().try_into().map_err(|_| RemoteException::from_missing_field("container id"))?,
        attempt: to_attempt_id(id.attempt)?,
    })
}

pub fn parse_name(text: &str) -> Result<Name> {
    text.parse()
        .map_err(|error: heddle_protocol::ParseError| RemoteException::from_invalid_resource_request(error.to_string()))
}

pub fn parse_queue_name(yarn_name: &str) -> Result<Name> {
    parse_name(if yarn_name.is_empty() { "default" } else { yarn_name.strip_prefix("root.").unwrap_or(yarn_name) })
}

impl From<i32> for wire::Priority {
    fn from(value: i32) -> Self {
        Self { value: Some(value) }
    }
}

impl wire::NodeId {
    /// A daemon serves Hadoop's protocols on the port of its URL.
    pub fn from_url(url: &str) -> Self {
        let url = url::Url::parse(url).ok();
        let (host, port) =
            url.map(|url| (url.host_str().map(String::from), url.port_or_known_default())).unwrap_or_default();
        Self { host: Some(host.unwrap_or_default()), port: Some(port.map_or(0, i32::from)) }
    }

    pub fn format_address(&self) -> String {
        format!("{}:{}", self.host(), self.port())
    }
}

/// A client may know `fpga` by either name, and ignores the one that it does not know.
fn to_yarn_resource_names(name: &str) -> impl Iterator<Item = String> {
    let prefixed_name = [Resources::GPU, FPGA_RESOURCE].contains(&name).then(|| format!("{YARN_PREFIX}{name}"));
    prefixed_name.into_iter().chain((name != Resources::GPU).then(|| name.into()))
}

pub fn to_heddle_resource_name(yarn_name: &str) -> Result<Name> {
    parse_name(yarn_name.strip_prefix(YARN_PREFIX).unwrap_or(yarn_name))
}

/// Includes GPUs and FPGAs even if no node has any, so that a request for one is refused rather than dropped.
pub fn list_yarn_resource_types<'a>(names: impl IntoIterator<Item = &'a Name>) -> BTreeSet<String> {
    let built_in_types = [Resources::GPU, FPGA_RESOURCE].map(|name| format!("{YARN_PREFIX}{name}"));
    // Hadoop refuses to load a configuration with any other name.
    let is_valid = |name: &&str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    names
        .into_iter()
        .map(Name::as_str)
        .filter(is_valid)
        .flat_map(to_yarn_resource_names)
        .chain(built_in_types)
        .collect()
}

/// Returns the multiplier of a YARN unit, such as `k` or `Gi`.
pub fn get_unit_factor(unit: &str) -> Option<f64> {
    let decimal_index = ["p", "n", "u", "m", "", "k", "M", "G", "T", "P"].iter().position(|name| *name == unit);
    let binary_index = ["Ki", "Mi", "Gi", "Ti", "Pi"].iter().position(|name| *name == unit);
    decimal_index
        .map(|index| 1000f64.powi(index as i32 - 4))
        .or(binary_index.map(|index| 1024f64.powi(index as i32 + 1)))
}

impl From<&Resources> for wire::Resource {
    fn from(resources: &Resources) -> Self {
        let named_resources = resources.iter_named().flat_map(|(name, count)| {
            to_yarn_resource_names(name.as_str()).map(move |name| wire::NamedResource {
                name: Some(name),
                count: Some(count as i64),
                unit: None,
            })
        });
        Self {
            mebibytes: Some((resources.memory.0 >> 20) as i64),
            cores: Some(resources.cpus.0.div_ceil(1000).try_into().unwrap_or(i32::MAX)),
            named: named_resources.collect(),
        }
    }
}

/// As on YARN, a request for 0 cores gets 1.
pub fn to_resources(resources: Option<&wire::Resource>) -> Result<Resources> {
    let resources = resources.ok_or_else(|| RemoteException::from_missing_field("resource"))?;
    let memory = u64::try_from(resources.mebibytes()).ok().and_then(|count| count.checked_mul(1 << 20));
    let memory = memory.ok_or_else(|| {
        RemoteException::from_invalid_resource_request(format!("{} MiB is not a size", resources.mebibytes()))
    })?;
    let mut named_resources = resources
        .named
        .iter()
        .filter(|named_resource| named_resource.count() > 0 && !BUILT_IN_RESOURCES.contains(&named_resource.name()));
    named_resources.try_fold(
        Resources::new(Cpus::from_count(resources.cores().max(1) as u64), Bytes(memory)),
        |total, named_resource| {
            let build_unknown_unit_error = || {
                RemoteException::from_invalid_resource_request(format!(
                    "{} has the unknown unit {:?}",
                    named_resource.name(),
                    named_resource.unit()
                ))
            };
            let count = named_resource.count() as f64
                * get_unit_factor(named_resource.unit()).ok_or_else(build_unknown_unit_error)?;
            Ok(total.with_named(to_heddle_resource_name(named_resource.name())?, count.ceil() as u64))
        },
    )
}

/// Returns an exit status that an AM counts as an app failure exactly when Heddle does.
pub fn to_exit_status(reason: &LossReason) -> i32 {
    const ABORTED: i32 = -100;
    const DISKS_FAILED: i32 = -101;
    const PREEMPTED: i32 = -102;
    const EXCEEDED_MEMORY: i32 = -104;
    const KILLED_BY_MANAGER: i32 = -106;
    match reason.kind {
        LossKind::Succeeded => 0,
        LossKind::Exited | LossKind::Signaled | LossKind::TimedOut => reason
            .exit_code
            .filter(|code| *code != 0)
            .or(reason.signal.map(|signal| 128 + signal))
            .unwrap_or(INVALID_EXIT_STATUS),
        LossKind::OutOfMemory => EXCEEDED_MEMORY,
        LossKind::LaunchFailed | LossKind::LocalizationFailed if reason.caused_by_app => INVALID_EXIT_STATUS,
        LossKind::LaunchFailed | LossKind::LocalizationFailed => DISKS_FAILED,
        LossKind::Preempted => PREEMPTED,
        LossKind::Killed => KILLED_BY_MANAGER,
        LossKind::Released | LossKind::Expired | LossKind::NodeLost | LossKind::NodeDrained => ABORTED,
    }
}

impl wire::ContainerStatus {
    pub fn from_loss_reason(id: ContainerId, reason: Option<&LossReason>) -> Self {
        const RUNNING: i32 = 2;
        const COMPLETE: i32 = 3;
        let diagnostics = reason.map(|reason| match &reason.stderr_tail {
            Some(tail) if reason.caused_by_app => format!("{reason}\nThe end of its stderr:\n{tail}"),
            _ => reason.to_string(),
        });
        Self {
            id: Some(id.into()),
            state: Some(reason.map_or(RUNNING, |_| COMPLETE)),
            diagnostics: Some(diagnostics.unwrap_or_default()),
            exit_status: Some(reason.map_or(INVALID_EXIT_STATUS, to_exit_status)),
        }
    }
}
