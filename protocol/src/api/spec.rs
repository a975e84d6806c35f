//! The app spec that a user submits.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    CallerContext, Capabilities, Code, Env, FileSpec, HumanDuration, Launch, MAX_PLACEMENT_NAMES, Name, Placement,
    Problem, Resources, Signal, StdinMode,
    api::launch::{adapt_preferences, has_large_hadoop_context},
};

const MAX_GROUP_COUNT: usize = 1000;
/// Every member receives the list of all members' hosts in one environment variable.
const MAX_GANG_MEMBER_COUNT: u64 = 4096;
const MAX_NAME_LENGTH: usize = 256;
const MAX_TAG_COUNT: usize = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AppSpec {
    /// Shown to every user. By default, the name of the first program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Shown to every user, like the name.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub tags: BTreeSet<String>,
    pub queue: Name,
    /// Apps with a higher priority are scheduled first within the queue.
    pub priority: i32,
    /// Resources are reserved for all executors and the AM together, or none runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gang: Option<GangSpec>,
    pub executors: Vec<ExecutorGroup>,
    /// Nodes that none of the app's containers may use.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub exclude_nodes: BTreeSet<Name>,
    /// The user's own AM, run in a container in place of the built-in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub am: Option<AmSpec>,
    /// No AM is started: the caller is the AM.
    pub unmanaged_am: bool,
    /// Client mode: the built-in AM receives commands from a driver in the client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<DriverSpec>,
    /// How long its AM has to register, if not the cluster's AM timeout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub register_timeout: Option<HumanDuration>,
    /// How many AM failures within `attempt_window` end the app.
    pub max_attempts: u32,
    pub attempt_window: HumanDuration,
    /// The next attempt takes over the live executors. The built-in AM always does.
    pub keep_containers: bool,
    /// Keep the app's uploads and work directories after it has ended.
    pub preserve_files: bool,
    /// Kill it this long after its submission, whether it has run or waited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<HumanDuration>,
}

impl Default for AppSpec {
    fn default() -> Self {
        Self {
            name: None,
            tags: BTreeSet::new(),
            register_timeout: None,
            queue: Name::from_static("default"),
            priority: 0,
            gang: None,
            executors: Vec::new(),
            exclude_nodes: BTreeSet::new(),
            am: None,
            unmanaged_am: false,
            driver: None,
            max_attempts: 2,
            attempt_window: HumanDuration::from_secs(3600),
            keep_containers: false,
            preserve_files: false,
            lifetime: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AmSpec {
    pub command: Vec<String>,
    #[serde(default)]
    pub env: Env,
    /// As `env`, but no call returns the values, and they are erased when the app ends.
    #[serde(default, skip_serializing_if = "Env::is_empty")]
    pub secret_env: Env,
    /// Glob patterns of the files to keep in the cluster's store. By default, the node keeps all that were created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Vec<String>>,
    /// From SIGTERM to SIGKILL. By default, the node's `--kill-grace`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_period: Option<HumanDuration>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileSpec>,
    /// Create a directory on the node that the app's containers share until it ends, named in `HEDDLE_APP_DIR`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub app_dir: bool,
    #[serde(default = "get_default_resources")]
    pub resources: Resources,
    #[serde(default, skip_serializing_if = "Placement::is_unconstrained")]
    pub placement: Placement,
}

impl AmSpec {
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        Self {
            command,
            env: Env::new(),
            secret_env: Env::new(),
            outputs: None,
            grace_period: None,
            files: Vec::new(),
            app_dir: false,
            resources: get_default_resources(),
            placement: Placement::default(),
        }
    }

    pub fn to_launch(&self) -> Launch {
        let Self { command, env, secret_env, outputs, grace_period, files, app_dir, resources: _, placement: _ } =
            self.clone();
        Launch { command, env, secret_env, outputs, grace_period, files, app_dir, ..Launch::default() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GangSpec {
    /// How long the gang may wait for resources. An outage of the resource manager does not count.
    pub timeout: HumanDuration,
    pub style: GangStyle,
}

impl Default for GangSpec {
    fn default() -> Self {
        Self { timeout: HumanDuration::from_secs(900), style: GangStyle::Hard }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GangStyle {
    /// At the timeout the app fails.
    Hard,
    /// At the timeout the app continues without gang scheduling.
    Soft,
}

fn has_patterns(outputs: &Option<Vec<String>>) -> bool {
    outputs.as_ref().is_some_and(|patterns| !patterns.is_empty())
}

fn get_default_resources() -> Resources {
    Resources::EXECUTOR
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DriverSpec {
    /// The hash of the secret that authenticates the driver to the AM, in hex.
    pub secret_sha256: String,
}

/// Executors that run the same command, each under its own index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExecutorGroup {
    pub name: Name,
    pub count: u32,
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    pub env: Env,
    /// As `env`, but only the app's live AM and its nodes receive the values, and they are erased when the app ends.
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub secret_env: Env,
    /// The launch fails on a node where the account cannot enter it. By default, each executor has a work directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileSpec>,
    pub resources: Resources,
    #[serde(skip_serializing_if = "Placement::is_unconstrained")]
    pub placement: Placement,
    pub restart: Restart,
    /// After this many consecutive failures, an index is no longer restarted.
    pub max_failures: u32,
    /// An executor that has run this long resets its index's failure count.
    pub stable_after: HumanDuration,
    /// Bounds each executor's run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<HumanDuration>,
    /// Make executors wait for a follower rather than drop output at the log's cap.
    pub hold_output: bool,
    /// Create a directory on the node that the app's containers share until it ends, named in `HEDDLE_APP_DIR`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub app_dir: bool,
    /// Glob patterns of the files to keep in the cluster's store. By default, the node keeps all that were created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Vec<String>>,
    /// From SIGTERM to SIGKILL, up to the node's `--max-grace-period`. By default, the node's `--kill-grace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_period: Option<HumanDuration>,
    /// Sent to the main process when a preemption or a drain is announced, and `warn_before` the timeout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_signal: Option<Signal>,
    /// By default a minute, or half of a `timeout` that is under two minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_before: Option<HumanDuration>,
    #[serde(skip_serializing_if = "StdinMode::is_none")]
    pub stdin: StdinMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<CallerContext>,
}

impl Default for ExecutorGroup {
    fn default() -> Self {
        Self {
            name: Name::from_static("executor"),
            count: 1,
            command: Vec::new(),
            env: Env::new(),
            working_dir: None,
            files: Vec::new(),
            resources: Resources::EXECUTOR,
            placement: Placement::default(),
            restart: Restart::Never,
            max_failures: 10,
            stable_after: HumanDuration::from_secs(600),
            timeout: None,
            hold_output: false,
            app_dir: false,
            secret_env: Env::new(),
            outputs: None,
            grace_period: None,
            warn_signal: None,
            warn_before: None,
            stdin: StdinMode::None,
            caller: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    /// Replaces only executors that were preempted, drained, or kept from starting by a node.
    Never,
    OnFailure,
    Always,
    /// Replaces only executors that certainly never started.
    AtMostOnce,
}

impl Restart {
    pub fn retries_failures(self) -> bool {
        matches!(self, Self::OnFailure | Self::Always)
    }
}

impl ExecutorGroup {
    /// `count` executors of one command, with every other setting at its default.
    pub fn new(count: u32, command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { count, command: command.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// The launch that its executors share. It lacks their slot and `HEDDLE_COUNT`.
    pub fn to_launch(&self) -> Launch {
        let Self {
            command,
            env,
            secret_env,
            working_dir,
            timeout,
            hold_output,
            files,
            app_dir,
            outputs,
            grace_period,
            warn_signal,
            warn_before,
            stdin,
            caller,
            ..
        } = self.clone();
        Launch {
            command,
            env,
            secret_env,
            working_dir,
            timeout,
            slot: None,
            hold_output,
            files,
            app_dir,
            outputs,
            grace_period,
            warn_signal,
            warn_before,
            stdin,
            caller,
        }
    }

    fn get_required_capabilities(&self) -> Capabilities {
        Capabilities::from_conditions([
            (has_patterns(&self.outputs), Capabilities::OUTPUTS),
            (!self.stdin.is_none(), Capabilities::STDIN),
            (self.grace_period.is_some() || self.warn_signal.is_some(), Capabilities::GRACEFUL_STOP),
            (self.restart == Restart::AtMostOnce, Capabilities::AT_MOST_ONCE),
            (has_large_hadoop_context(&self.secret_env), Capabilities::LARGE_HADOOP_CONTEXT),
        ])
    }

    fn validate(&self, needs_command: bool) -> Result<(), String> {
        if needs_command || !self.command.is_empty() {
            self.to_launch().check_fields()?;
        }
        if self.max_failures == 0 {
            return Err("max_failures must be at least 1".into());
        }
        if self.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            return Err("timeout must be above zero; leave it out for no limit".into());
        }
        self.placement.validate()?;
        self.check_ranges()
    }

    /// Validates each of `groups`, their number, and the uniqueness of their names.
    pub fn validate_groups(groups: &[Self], needs_commands: bool) -> Result<(), String> {
        if groups.len() > MAX_GROUP_COUNT {
            return Err(format!("executors has {} groups, and at most {MAX_GROUP_COUNT} are allowed", groups.len()));
        }
        let mut names = BTreeSet::new();
        for (group_index, group) in groups.iter().enumerate() {
            if !names.insert(&group.name) {
                return Err(format!(
                    "executors[{group_index}]: two groups are named {:?}; give each its own `name`",
                    group.name
                ));
            }
            group.validate(needs_commands).map_err(|cause| format!("executors[{group_index}]: {cause}"))?;
        }
        Ok(())
    }
}

impl AppSpec {
    /// An app of these groups, with every other setting at its default.
    pub fn new(executors: impl IntoIterator<Item = ExecutorGroup>) -> Self {
        Self { executors: executors.into_iter().collect(), ..Self::default() }
    }

    pub fn iter_files(&self) -> impl Iterator<Item = &FileSpec> {
        self.executors.iter().flat_map(|group| &group.files).chain(self.am.iter().flat_map(|am| &am.files))
    }

    pub fn iter_files_mut(&mut self) -> impl Iterator<Item = &mut FileSpec> {
        self.executors
            .iter_mut()
            .flat_map(|group| &mut group.files)
            .chain(self.am.iter_mut().flat_map(|am| &mut am.files))
    }

    pub fn has_built_in_am(&self) -> bool {
        self.am.is_none() && !self.unmanaged_am
    }

    /// The size of the AM's container, if it has one.
    pub fn get_am_resources(&self) -> Option<Resources> {
        (!self.unmanaged_am).then(|| self.am.as_ref().map_or(Resources::BUILT_IN_AM, |am| am.resources.clone()))
    }

    /// An attempt that did not know the earlier executors would run an `at-most-once` index again.
    pub fn keeps_containers(&self) -> bool {
        self.keep_containers
            || self.has_built_in_am()
            || self.executors.iter().any(|group| group.restart == Restart::AtMostOnce)
    }

    /// Returns the capabilities that a node needs to run any of the app's containers.
    pub fn get_required_capabilities(&self) -> Capabilities {
        let am_capabilities = self.am.iter().map(|am| {
            Capabilities::from_conditions([
                (has_patterns(&am.outputs), Capabilities::OUTPUTS),
                (am.grace_period.is_some(), Capabilities::GRACEFUL_STOP),
                (has_large_hadoop_context(&am.secret_env), Capabilities::LARGE_HADOOP_CONTEXT),
            ])
        });
        let group_capabilities = self.executors.iter().map(ExecutorGroup::get_required_capabilities);
        group_capabilities
            .chain(am_capabilities)
            .fold(Capabilities::default(), |combined, capabilities| combined | capabilities)
    }

    /// The form for the built-in AM of a node with these capabilities. See [`Launch::adapt_to`].
    #[must_use]
    pub fn adapt_to(mut self, capabilities: Capabilities) -> Self {
        for group in &mut self.executors {
            adapt_preferences(capabilities, &mut group.env, &mut group.secret_env, &mut group.outputs);
            if let Some(caller) = group.caller.take_if(|_| !capabilities.contains(Capabilities::CALLER_CONTEXT)) {
                group.working_dir = group.working_dir.take().or(caller.directory);
            }
        }
        self
    }

    pub fn get_display_name(&self) -> String {
        let command = self.am.as_ref().map(|am| &am.command).or(self.executors.first().map(|group| &group.command));
        let program = command.and_then(|command| command.first()?.rsplit('/').next());
        let name = self.name.as_deref().or(program).unwrap_or("app");
        name.chars().filter(|c| !c.is_control()).take(MAX_NAME_LENGTH).collect()
    }

    pub fn validate(&self) -> Result<(), Problem> {
        self.check_fields().map_err(|cause| Problem::new(Code::InvalidSpec, cause))?;
        self.validate_ranges()
    }

    fn check_fields(&self) -> Result<(), String> {
        let is_invalid_name = |text: &String| text.chars().count() > MAX_NAME_LENGTH || text.contains(char::is_control);
        if self.name.as_ref().is_some_and(is_invalid_name) {
            return Err(format!("name must be one line of at most {MAX_NAME_LENGTH} characters"));
        }
        if self.tags.len() > MAX_TAG_COUNT || self.tags.iter().any(is_invalid_name) {
            return Err(format!("tags can have at most {MAX_TAG_COUNT} lines of {MAX_NAME_LENGTH} characters"));
        }
        if self.register_timeout.is_some_and(|timeout| !(1..=3_600_000).contains(&timeout.0.as_millis())) {
            return Err("register_timeout must be above zero and at most 1h".into());
        }
        if !(1..=1000).contains(&self.max_attempts) {
            return Err("max_attempts must be from 1 to 1000".into());
        }
        if self.lifetime.is_some_and(|lifetime| lifetime.0.is_zero()) {
            return Err("lifetime must be above zero; leave it out for no limit".into());
        }
        if self.attempt_window.0.is_zero() {
            return Err("attempt_window must be above zero".into());
        }
        if let Some(am) = &self.am {
            if self.unmanaged_am {
                return Err("`am` runs an AM in a container and `unmanaged_am` runs none; keep one of them".into());
            }
            am.to_launch()
                .check_fields()
                .and_then(|()| am.resources.validate())
                .and_then(|()| am.placement.validate())
                .map_err(|cause| format!("am: {cause}"))?;
        }
        if self.has_built_in_am() && self.executors.is_empty() {
            return Err("there is nothing to run; add a group with a `command` to `executors`".into());
        }
        if self.exclude_nodes.len() > MAX_PLACEMENT_NAMES {
            return Err(format!("exclude_nodes can name at most {MAX_PLACEMENT_NAMES} nodes"));
        }
        let member_count: u64 = self.executors.iter().map(|group| u64::from(group.count)).sum();
        if self.gang.is_some() && !(1..=MAX_GANG_MEMBER_COUNT).contains(&member_count) {
            return Err(format!(
                "a gang needs 1 to {MAX_GANG_MEMBER_COUNT} members in `executors`, and this one has {member_count}"
            ));
        }
        if self.gang.is_some_and(|gang| gang.timeout.0.is_zero()) {
            return Err("gang.timeout must be above zero".into());
        }
        if self.driver.is_some() && !self.has_built_in_am() {
            return Err("`driver` works with the built-in AM only".into());
        }
        ExecutorGroup::validate_groups(&self.executors, self.has_built_in_am())
    }
}
