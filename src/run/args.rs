//! The options of `heddle run`, and their conversion to an `AppSpec`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;
use heddle_protocol::{
    AppSpec, Bytes, CallerContext, Constraint, Cpus, Env, ExecutorGroup, FileSpec, GangSpec, HumanDuration, Name,
    Placement, Resources, Restart, Signal, StdinMode, Strategy,
};

use super::caller::{read_current_directory, read_environment, read_process_context};
use crate::{
    commands::{parse_enum_value, parse_signal},
    daemons::{add_named_resources, parse_named_resource},
    units::{parse_duration, parse_size},
};

#[derive(Args)]
pub struct RunArgs {
    /// Run on a private cluster that ends with the command
    #[arg(long)]
    pub local: bool,
    /// How many executors to run
    #[arg(short = 'n', long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// CPUs for each executor; fractions are allowed
    #[arg(long, default_value = "1")]
    cpus: Cpus,
    /// Memory for each executor, as in 512m or 2GiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    memory: Bytes,
    /// GPUs for each executor
    #[arg(long, default_value_t = 0)]
    gpus: u64,
    /// Another countable resource for each executor; may be repeated
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = parse_named_resource)]
    resources: Vec<(Name, u64)>,
    /// Send a file, directory or URL to the executors, which then start in a directory that contains it; may be
    /// repeated
    #[arg(long = "file", value_name = "SOURCE[#NAME]")]
    files: Vec<String>,
    /// As --file, and unpack it: tar, tar.gz, tar.zst or zip
    #[arg(long = "archive", value_name = "SOURCE[#NAME]")]
    archives: Vec<String>,
    /// Stop an executor that runs for longer than this
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<HumanDuration>,
    /// The time between SIGTERM and SIGKILL [default: the node's --kill-grace]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    grace_period: Option<HumanDuration>,
    /// Send this to the main process when a preemption or drain is announced, and before the timeout
    #[arg(long, value_name = "SIGNAL", value_parser = parse_signal)]
    warn_signal: Option<Signal>,
    /// How long before the timeout to send it [default: 1m, or half of a shorter timeout]
    #[arg(long, value_name = "TIME", requires = "warn_signal", requires = "timeout", value_parser = parse_duration)]
    warn_before: Option<HumanDuration>,
    /// Run an executor again when it fails
    #[arg(long, conflicts_with = "restart")]
    retry: bool,
    /// When to run an executor again: never, on-failure, always or at-most-once [default: never]
    #[arg(long, value_name = "POLICY", value_parser = parse_enum_value::<Restart>)]
    restart: Option<Restart>,
    /// Keep only the files that match, in the cluster's store; may be repeated
    #[arg(long = "output", value_name = "GLOB")]
    outputs: Vec<String>,
    /// Which executors read the input: all, 0 or none [default: all]
    #[arg(long, value_name = "WHICH", value_parser = parse_enum_value::<StdinMode>)]
    pub stdin: Option<StdinMode>,
    /// Set an environment variable, or without a value forward yours; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Forward no environment variables except those of --env
    #[arg(long)]
    clean_env: bool,
    /// Run in this directory, and fail on a node that lacks it [default: yours, where the node has it]
    #[arg(long, value_name = "DIR")]
    working_dir: Option<PathBuf>,
    /// The queue to submit to
    #[arg(long, default_value = "default")]
    queue: Name,
    /// The app's priority; higher is scheduled first within the queue
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Start all executors together or none, and give each its peers' hosts in HEDDLE_PEERS
    #[arg(long)]
    gang: bool,
    /// Fail if the gang's resources are not reserved within this time
    #[arg(long, value_name = "TIME", default_value = "15m", requires = "gang", value_parser = parse_duration)]
    gang_timeout: HumanDuration,
    #[command(flatten)]
    placement: PlacementArgs,
    /// The app's name [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Run the application master in this process rather than in a container
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub unmanaged_am: Option<bool>,
    /// The program and its arguments, which are not interpreted by a shell
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Args)]
struct PlacementArgs {
    /// A condition on the node's labels: ssd, !spot, zone=a|b or zone!=c; may be repeated
    #[arg(long = "constraint")]
    constraints: Vec<Constraint>,
    /// Use only these nodes, or those of --racks
    #[arg(long, value_delimiter = ',')]
    hosts: Vec<Name>,
    /// Use only these racks, or the nodes of --hosts
    #[arg(long, value_delimiter = ',')]
    racks: Vec<Name>,
    /// Prefer these nodes if they have free resources
    #[arg(long, value_delimiter = ',', value_name = "HOSTS")]
    prefer_hosts: Vec<Name>,
    /// Prefer these racks if they have free resources
    #[arg(long, value_delimiter = ',', value_name = "RACKS")]
    prefer_racks: Vec<Name>,
    /// Never use these nodes
    #[arg(long, value_delimiter = ',', value_name = "HOSTS")]
    exclude: Vec<Name>,
    /// Place executors on as many nodes as possible
    #[arg(long, conflicts_with = "pack")]
    spread: bool,
    /// Place executors on as few nodes as possible
    #[arg(long)]
    pack: bool,
}

impl RunArgs {
    pub fn into_spec(self, has_input: bool) -> Result<AppSpec> {
        let mut secret_env = if self.clean_env { Env::new() } else { read_environment() };
        for assignment in &self.env {
            let (name, value) = match assignment.split_once('=') {
                Some((name, value)) => (name, value.into()),
                None => {
                    (assignment.as_str(), std::env::var(assignment).with_context(|| format!("--env {assignment}"))?)
                }
            };
            secret_env.insert(name.into(), value);
        }
        let working_dir = self.working_dir.map(std::path::absolute).transpose().context("--working-dir")?;
        let PlacementArgs { constraints, hosts, racks, prefer_hosts, prefer_racks, exclude, spread, pack } =
            self.placement;
        let [hosts, racks, prefer_hosts, prefer_racks, exclude_nodes] =
            [hosts, racks, prefer_hosts, prefer_racks, exclude].map(BTreeSet::from_iter);
        let strategy = spread.then_some(Strategy::Spread).or(pack.then_some(Strategy::Pack));
        let files = self
            .files
            .iter()
            .map(|source| parse_file_spec(source, false))
            .chain(self.archives.iter().map(|source| parse_file_spec(source, true)));
        let files: Vec<_> = files.collect();

        let caller = CallerContext {
            directory: (files.is_empty() && working_dir.is_none()).then(read_current_directory).flatten(),
            offers_stdin: has_input && self.stdin.is_none(),
            ..read_process_context()
        };
        let group = ExecutorGroup {
            secret_env,
            working_dir: working_dir.map(|path| path.to_string_lossy().into()),
            caller: Some(caller),
            stdin: self.stdin.filter(|_| has_input).unwrap_or_default(),
            outputs: Some(self.outputs).filter(|patterns| !patterns.is_empty()),
            grace_period: self.grace_period,
            warn_signal: self.warn_signal,
            warn_before: self.warn_before,
            files,
            resources: add_named_resources(Resources::new(self.cpus, self.memory), self.gpus, &self.resources)?,
            placement: Placement { constraints, hosts, racks, prefer_hosts, prefer_racks, strategy },
            timeout: self.timeout,
            restart: self.restart.unwrap_or(if self.retry { Restart::OnFailure } else { Restart::Never }),
            hold_output: true,
            ..ExecutorGroup::new(self.count, self.command)
        };
        let gang = self.gang.then_some(GangSpec { timeout: self.gang_timeout, ..GangSpec::default() });
        Ok(AppSpec {
            name: self.name,
            queue: self.queue,
            priority: self.priority,
            gang,
            exclude_nodes,
            ..AppSpec::new([group])
        })
    }
}

fn parse_file_spec(text: &str, unpack: bool) -> FileSpec {
    match text.rsplit_once('#').filter(|_| !Path::new(text).exists()) {
        Some((source, name)) => FileSpec { name: Some(name.into()), unpack, ..FileSpec::new(source) },
        None => FileSpec { unpack, ..FileSpec::new(text) },
    }
}
