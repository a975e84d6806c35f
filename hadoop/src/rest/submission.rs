//! Converts a JSON submission into the equivalent RPC submission.

use axum::{
    Json,
    http::{StatusCode, header},
    response::IntoResponse,
};
use heddle_protocol::AppId;
use heddle_transport::server::Body;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ExtractorResult, JsonResult, parse_value};
use crate::{
    exception::{RemoteException, Result},
    protocols::caller::Caller,
    protocols::{cluster::get_maximum_size, submit},
    wire,
};

/// YARN's own examples write numbers both bare and in quotes.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct LenientInteger(pub i32);

impl TryFrom<Value> for LenientInteger {
    type Error = String;

    fn try_from(value: Value) -> std::result::Result<Self, String> {
        value
            .as_str()
            .map_or_else(|| value.to_string().parse(), str::parse)
            .map(Self)
            .map_err(|_| format!("{value} is not a whole number"))
    }
}

fn parse_long(value: Value) -> Result<i64> {
    parse_value(value.to_string().trim_matches('"'))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Submission {
    application_id: String,
    application_name: Option<String>,
    application_type: Option<String>,
    application_tags: Tags,
    queue: Option<String>,
    priority: LenientInteger,
    max_app_attempts: LenientInteger,
    attempt_failures_validity_interval: Option<Value>,
    #[serde(rename = "unmanaged-AM")]
    unmanaged: bool,
    keep_containers_across_application_attempts: bool,
    am_container_node_label_expression: Option<String>,
    am_container_spec: ContainerSpec,
    resource: ResourceInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tags {
    tag: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceInfo {
    memory: LenientInteger,
    v_cores: LenientInteger,
    resource_informations: NamedAmounts,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NamedAmounts {
    resource_information: Vec<NamedAmount>,
}

#[derive(Deserialize)]
struct NamedAmount {
    name: String,
    value: Value,
    units: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ContainerSpec {
    local_resources: Entries<LocalResourceInfo>,
    environment: Entries<String>,
    commands: Commands,
    credentials: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Entries<T> {
    #[serde(default = "Vec::new")]
    entry: Vec<Entry<T>>,
}

#[derive(Deserialize)]
struct Entry<T> {
    key: String,
    value: T,
}

#[derive(Default, Deserialize)]
struct LocalResourceInfo {
    resource: String,
    r#type: String,
    timestamp: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Commands {
    command: String,
}

impl ContainerSpec {
    fn into_wire(self) -> Result<wire::LaunchContext> {
        if self.credentials.is_some() {
            return Err(RemoteException::from_unsupported_method("credentials in a REST submission"));
        }
        let convert_resource = |Entry { key, value }: Entry<LocalResourceInfo>| {
            let (scheme, url_suffix) =
                value.resource.split_once(':').ok_or_else(|| RemoteException::from_missing_field("resource URL"))?;
            let (host, path) = url_suffix.strip_prefix("//").map_or(("", url_suffix), |url_suffix| {
                url_suffix.split_at(url_suffix.find('/').unwrap_or(url_suffix.len()))
            });
            let (host, port) = host.rsplit_once(':').map_or((host, None), |(host, port)| (host, port.parse().ok()));
            let url = wire::Url { scheme: Some(scheme.into()), host: Some(host.into()), port, path: Some(path.into()) };
            let modified = value.timestamp.map(parse_long).transpose()?;
            let kind = super::parse_enum_values(&["ARCHIVE", "FILE", "PATTERN"], Some(&value.r#type))?.pop();
            Ok(wire::LinkedResource {
                name: Some(key),
                resource: Some(wire::LocalResource { url: Some(url), kind, modified }),
            })
        };
        Ok(wire::LaunchContext {
            resources: self.local_resources.entry.into_iter().map(convert_resource).collect::<Result<_>>()?,
            env: self
                .environment
                .entry
                .into_iter()
                .map(|Entry { key, value }| wire::Variable { name: Some(key), value: Some(value) })
                .collect(),
            commands: vec![self.commands.command],
            credentials: None,
        })
    }
}

pub async fn create_new_app(caller: Caller) -> JsonResult {
    let reserved_id = submit::reserve_id(&caller).await?;
    let maximum = super::format_resources(&get_maximum_size(reserved_id.largest_node));
    Ok(Json(json!({ "application-id": reserved_id.id, "maximum-resource-capability": maximum })))
}

pub async fn submit_app(caller: Caller, body: ExtractorResult<Body<Submission>>) -> Result<impl IntoResponse> {
    let Body(request) = body?;
    let id: AppId = parse_value(&request.application_id)?;
    let named_amounts = request.resource.resource_informations.resource_information.into_iter();
    let to_wire = |NamedAmount { name, value, units }| {
        Ok(wire::NamedResource { name: Some(name), count: Some(parse_long(value)?), unit: units })
    };
    let submission = wire::Submission {
        id: Some(id.into()),
        name: request.application_name,
        kind: request.application_type,
        tags: request.application_tags.tag,
        queue: request.queue,
        priority: Some(request.priority.0.into()),
        max_attempts: Some(request.max_app_attempts.0),
        attempt_window: request.attempt_failures_validity_interval.map(parse_long).transpose()?,
        unmanaged: Some(request.unmanaged),
        keep_containers: Some(request.keep_containers_across_application_attempts),
        label: request.am_container_node_label_expression,
        context: Some(request.am_container_spec.into_wire()?),
        resource: Some(wire::Resource {
            mebibytes: Some(request.resource.memory.0.into()),
            cores: Some(request.resource.v_cores.0),
            named: named_amounts.map(to_wire).collect::<Result<_>>()?,
        }),
        ..wire::Submission::default()
    };
    submit::submit_app(&caller, wire::SubmitAppRequest { submission: Some(submission) }).await?;
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/ws/v1/cluster/apps/{id}"))]))
}
