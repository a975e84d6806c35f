//! The parameters of a container launch.

use serde::{Deserialize, Serialize};

use crate::{
    CallerContext, Capabilities, Code, Env, FileSpec, HumanDuration, Problem, Signal, Slot, StdinMode,
    compile_output_patterns, variables::HADOOP_CONTEXT,
};

/// Linux rejects a longer argument or environment variable.
const MAX_STRING_LENGTH: usize = 128 * 1024 - 1;
/// It is never passed to exec, so it may be as long as a request body.
const MAX_HADOOP_CONTEXT_LENGTH: usize = 4 << 20;

/// What to run in a container.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Launch {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    pub env: Env,
    /// As `env`, for values that must not be stored or shown.
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub secret_env: Env,
    /// The launch fails if the account cannot enter it. By default, the container has a work directory of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<HumanDuration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Slot>,
    /// Make the process wait for a follower rather than drop output at the log's cap.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hold_output: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileSpec>,
    /// Make a directory on the node that the app's containers share until it ends, named in `HEDDLE_APP_DIR`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub app_dir: bool,
    /// Glob patterns of the files to keep in the cluster's store. By default, the node keeps all that were created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Vec<String>>,
    /// From SIGTERM to SIGKILL. By default, the node's `--kill-grace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_period: Option<HumanDuration>,
    /// Sent to the main process when a preemption or a drain is announced, and `warn_before` the timeout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_signal: Option<Signal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_before: Option<HumanDuration>,
    #[serde(skip_serializing_if = "StdinMode::is_none")]
    pub stdin: StdinMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<CallerContext>,
}

impl Launch {
    /// As `command[0]`, selects the node manager's own executable.
    pub const SELF_EXECUTABLE: &str = "@heddle";

    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    pub fn validate(&self) -> Result<(), Problem> {
        self.check_fields().map_err(|cause| Problem::new(Code::InvalidRequest, cause))
    }

    pub(crate) fn check_fields(&self) -> Result<(), String> {
        if self.command.first().is_none_or(String::is_empty) {
            return Err("command must name a program, as in [\"python\", \"train.py\"]".into());
        }
        if let Some(index) =
            self.command.iter().position(|argument| argument.contains('\0') || argument.len() > MAX_STRING_LENGTH)
        {
            return Err(format!("command[{index}] must be under 128 KiB and hold no NUL character"));
        }
        check_variables("env", &self.env)?;
        check_variables("secret_env", &self.secret_env)?;
        let preferred_directory = self.caller.as_ref().and_then(|caller| caller.directory.as_ref());
        for (key, path) in [("working_dir", self.working_dir.as_ref()), ("caller.directory", preferred_directory)] {
            if let Some(path) = path.filter(|path| !path.starts_with('/') || path.contains('\0')) {
                return Err(format!("{key} {path:?} must be an absolute path"));
            }
        }
        self.outputs.iter().try_for_each(|patterns| compile_output_patterns(patterns).map(drop))?;
        HumanDuration::check_ranges([
            ("timeout", self.timeout),
            ("grace_period", self.grace_period),
            ("warn_before", self.warn_before),
        ])?;
        match (self.warn_signal, self.warn_before, self.timeout) {
            (Some(Signal::Kill), ..) => Err("warn_signal is KILL, which a process cannot handle; use USR1".into()),
            (None, Some(_), _) => Err("warn_before needs a warn_signal, such as USR1".into()),
            (_, Some(_), None) => Err("warn_before needs a timeout to count back from".into()),
            (_, Some(warn_before), Some(timeout)) if warn_before >= timeout => {
                Err(format!("warn_before is {warn_before}, and must be less than the timeout of {timeout}"))
            }
            _ => FileSpec::validate_files(
                &self.files,
                self.working_dir.as_ref().or(preferred_directory).map(String::as_str),
            ),
        }
    }

    /// Removes the preferences that a node with only `capabilities` would reject.
    /// Requirements are kept, so that such a node rejects the launch rather than run it differently.
    #[must_use]
    pub fn adapt_to(mut self, capabilities: Capabilities) -> Self {
        adapt_preferences(capabilities, &mut self.env, &mut self.secret_env, &mut self.outputs);
        if let Some(caller) = self.caller.take_if(|_| !capabilities.contains(Capabilities::CALLER_CONTEXT)) {
            self.working_dir = self.working_dir.or(caller.directory);
        }
        self
    }
}

/// A node without these capabilities stores no environment and keeps no outputs, so the meaning stays the same.
pub(crate) fn adapt_preferences(
    capabilities: Capabilities,
    env: &mut Env,
    secret_env: &mut Env,
    outputs: &mut Option<Vec<String>>,
) {
    if !capabilities.contains(Capabilities::SECRET_ENV) {
        env.append(secret_env);
    }
    outputs.take_if(|patterns| patterns.is_empty() && !capabilities.contains(Capabilities::OUTPUTS));
}

/// Whether `secret_env` needs [`Capabilities::LARGE_HADOOP_CONTEXT`].
pub(crate) fn has_large_hadoop_context(secret_env: &Env) -> bool {
    secret_env.get(HADOOP_CONTEXT).is_some_and(|context| HADOOP_CONTEXT.len() + 1 + context.len() > MAX_STRING_LENGTH)
}

fn check_variables(key: &str, variables: &Env) -> Result<(), String> {
    for (name, value) in variables {
        if name.is_empty() || name.contains(['=', '\0']) {
            // What follows an equals sign may be a secret.
            let name = name.split_inclusive('=').next().unwrap_or_default();
            return Err(format!("{key}: {name:?} is not a variable's name"));
        }
        if key == "secret_env" && name == HADOOP_CONTEXT && !value.contains('\0') {
            if value.len() > MAX_HADOOP_CONTEXT_LENGTH {
                return Err(format!("the Hadoop launch context has {} bytes; at most 4 MiB are allowed", value.len()));
            }
        } else if value.contains('\0') || name.len() + 1 + value.len() > MAX_STRING_LENGTH {
            return Err(format!("{key}.{name} must be under 128 KiB and hold no NUL character"));
        }
    }
    Ok(())
}

/// The body of `POST /containers` on a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaunchRequest {
    #[serde(default)]
    pub token: String,
    #[serde(flatten)]
    pub launch: Launch,
    /// Serde cannot reject unknown keys beside a flattened struct, so they are collected here.
    #[serde(flatten, skip_serializing)]
    pub unknown_fields: std::collections::BTreeMap<String, serde::de::IgnoredAny>,
}

/// The body of `POST /containers/batch` on a node. The response has null or a problem for each of `members`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LaunchBatch {
    pub launch: std::sync::Arc<Launch>,
    pub members: Vec<LaunchBatchItem>,
}

impl LaunchBatch {
    pub const MAX_ITEM_COUNT: usize = 32;
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LaunchBatchItem {
    pub token: String,
    pub slot: Option<Slot>,
}
