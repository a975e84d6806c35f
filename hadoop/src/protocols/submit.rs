//! Translates a YARN submission into an app spec.

use std::time::Duration;

use heddle_protocol::{
    AmSpec, AppSpec, Bytes, Cpus, ExecutorGroup, GangSpec, HumanDuration, Placement, ReservedAppId, Resources,
};
use heddle_rm::service::SubmitOptions;

use super::{
    apps::{KIND_TAG_PREFIX, LIFETIME_TIMEOUT_KIND},
    cluster::build_maximum_resource,
};
use crate::{
    convert::{asks::parse_constraints, parse_queue_name, to_app_id, to_resources},
    exception::{RemoteException, Result},
    launch,
    protocols::call::encode_empty_reply,
    protocols::{call::Reply, caller::Caller},
    wire,
};

const GANG_TAG_PREFIX: &str = "heddle.gang=";
/// YARN's liveness interval, which also bounds an AM's cleanup after it has finished.
const REGISTER_TIMEOUT: HumanDuration = HumanDuration::from_secs(600);
/// Without a validity interval every failure counts, so the window is the longest that a spec can hold.
const UNLIMITED_ATTEMPT_WINDOW: HumanDuration = HumanDuration::from_secs(100 * 365 * 86_400);

pub async fn reserve_id(caller: &Caller) -> Result<ReservedAppId> {
    Ok(caller.service.reserve_app_id(&caller.context).await?)
}

pub async fn create_new_app(caller: &Caller) -> Result<Reply> {
    let ReservedAppId { id, largest_node } = reserve_id(caller).await?;
    Ok(wire::NewAppResponse { id: Some(id.into()), maximum: Some(build_maximum_resource(largest_node)) }.into())
}

pub async fn submit_app(caller: &Caller, request: wire::SubmitAppRequest) -> Result<Reply> {
    let submission = request.submission.unwrap_or_default();
    let id = to_app_id(submission.id.clone())?;
    let options = SubmitOptions { reserved_id: Some(id), idempotency_key: Some(id.to_string()), spec_bytes: None };
    caller.service.submit_app(&caller.context, build_app_spec(submission)?, options).await?;
    Ok(encode_empty_reply())
}

pub fn build_app_spec(submission: wire::Submission) -> Result<AppSpec> {
    let defaults = AppSpec::default();
    let gang_group =
        submission.tags.iter().find_map(|tag| tag.strip_prefix(GANG_TAG_PREFIX)).map(parse_gang_tag).transpose()?;
    let build_am_spec = || {
        let row = submission.am_rows.last();
        let launch = launch::translate_launch_context(submission.context.clone())?;
        let label = row.and_then(|row| row.label.as_deref()).unwrap_or(submission.label());
        Result::Ok(AmSpec {
            secret_env: launch.secret_env,
            outputs: launch.outputs,
            grace_period: launch.grace_period,
            command: launch.command,
            env: launch.env,
            files: launch.files,
            app_dir: launch.app_dir,
            resources: to_resources(row.map_or(submission.resource.as_ref(), |row| row.resource.as_ref()))?,
            placement: Placement { constraints: parse_constraints(label)?, ..Placement::default() },
        })
    };
    Ok(AppSpec {
        name: Some(submission.name().chars().filter(|c| !c.is_control()).take(256).collect()),
        queue: parse_queue_name(submission.queue())?,
        priority: submission.priority.as_ref().map_or(0, wire::Priority::value),
        tags: submission
            .tags
            .iter()
            .cloned()
            .chain(submission.kind.iter().map(|kind| format!("{KIND_TAG_PREFIX}{kind}")))
            .collect(),
        gang: gang_group.as_ref().map(|_| GangSpec::default()),
        executors: gang_group.into_iter().collect(),
        am: (!submission.unmanaged()).then(build_am_spec).transpose()?,
        unmanaged_am: submission.unmanaged(),
        register_timeout: Some(REGISTER_TIMEOUT),
        max_attempts: if submission.max_attempts() > 0 {
            submission.max_attempts().min(1000) as u32
        } else {
            defaults.max_attempts
        },
        attempt_window: match submission.attempt_window() {
            millis @ 1.. => HumanDuration(Duration::from_millis(millis as u64)).min(UNLIMITED_ATTEMPT_WINDOW),
            _ => UNLIMITED_ATTEMPT_WINDOW,
        },
        lifetime: (submission
            .timeouts
            .iter()
            .find(|timeout| timeout.kind() == LIFETIME_TIMEOUT_KIND && timeout.seconds() > 0))
        .map(|timeout| HumanDuration::from_secs(timeout.seconds().min(i32::MAX.into()) as u64)),
        keep_containers: submission.keep_containers(),
        ..defaults
    })
}

fn parse_gang_tag(tag: &str) -> Result<ExecutorGroup> {
    let parse_group = || {
        let [count, memory, cpus] = tag.split('x').collect::<Vec<_>>()[..] else { return None };
        let memory =
            memory.parse::<u32>().map(|mebibytes| Bytes::mib(mebibytes.into())).or_else(|_| memory.parse()).ok()?;
        Some(ExecutorGroup {
            count: count.parse().ok()?,
            resources: Resources::new(cpus.parse::<Cpus>().ok()?, memory),
            ..ExecutorGroup::default()
        })
    };
    parse_group().ok_or_else(|| {
        RemoteException::new(format!(
            "the tag {GANG_TAG_PREFIX}{tag} is not COUNTxMEMORYxCPUS, as in {GANG_TAG_PREFIX}4x1408mx1"
        ))
    })
}
