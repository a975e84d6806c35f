//! The daemons' options.

use std::{
    net::{IpAddr, ToSocketAddrs},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use heddle_nodemanager::{GpuDevices, JoinSource, RetentionConfig, detect_resources};
use heddle_protocol::{Bytes, Cpus, HumanDuration, Name, ParseError, Resources, tokens::Secret};
use heddle_rm::{
    ListenConfig, SizeOption, SizeOptions,
    state::{Timeouts, UploadLimits},
    store::RetentionPolicy,
};
use heddle_transport::{
    LOOPBACK,
    files::read_text,
    tls::{CaBundle, OperatorCertificate},
};

use super::LogOptions;
use crate::units::{parse_duration, parse_size};

fn parse_timeout(text: &str) -> Result<HumanDuration, String> {
    let duration = parse_duration(text)?;
    if duration.0.as_millis() < 100 { Err("the duration must be at least 100ms".into()) } else { Ok(duration) }
}

fn parse_label(text: &str) -> Result<(Name, Name), ParseError> {
    let (name, value) = text.split_once('=').unwrap_or((text, "true"));
    Ok((name.parse()?, value.parse()?))
}

/// Reads `NAME=COUNT`.
pub fn parse_named_resource(text: &str) -> Result<(Name, u64), String> {
    let (name, count) = text
        .split_once('=')
        .and_then(|(name, count)| name.parse().ok().zip(count.parse().ok()))
        .ok_or("write NAME=COUNT, as in fpga=2")?;
    Resources::check_name(&name).map(|()| (name, count))
}

/// Adds GPUs and `named_resources` to `base_resources`, and validates the sum.
pub fn add_named_resources(base_resources: Resources, gpus: u64, named_resources: &[(Name, u64)]) -> Result<Resources> {
    let resources = named_resources
        .iter()
        .cloned()
        .fold(base_resources.with_named(Name::from_static(Resources::GPU), gpus), |sum, (name, count)| {
            sum.with_named(name, count)
        });
    resources.validate().map(|()| resources).map_err(|cause| anyhow!(cause))
}

/// Reads `ADDRESS` or `ADDRESS:PORT`.
fn parse_address(text: &str) -> Result<(IpAddr, Option<u16>), &'static str> {
    let resolve_with_port = || text.to_socket_addrs().ok()?.next().map(|address| (address.ip(), Some(address.port())));
    let resolve_without_port = || (text, 0).to_socket_addrs().ok()?.next().map(|address| (address.ip(), None));
    (text.parse().ok().map(|address| (address, None)).or_else(resolve_with_port).or_else(resolve_without_port))
        .ok_or("write an address of this machine, such as 0.0.0.0 or 10.0.0.5:8088")
}

#[derive(Args)]
pub struct AddressOptions {
    /// The address to listen on, and optionally the port; off loopback all HTTP is TLS
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    pub listen: Option<(IpAddr, Option<u16>)>,
    /// The name or address that other machines use to reach this one [default: the address]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    /// Serve this PEM certificate chain rather than one from the cluster's own authority
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve Hadoop's protocols, which have no encryption, to other machines too
    #[arg(long)]
    pub hadoop_off_loopback: bool,
}

impl AddressOptions {
    pub fn load_certificate(&self) -> Result<Option<OperatorCertificate>> {
        let Some((chain, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else { return Ok(None) };
        Ok(Some(OperatorCertificate { chain: read_text(chain)?, key: Secret::new(read_text(key)?) }))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Resource manager")]
pub struct ManagerOptions {
    #[command(flatten)]
    address: AddressOptions,
    /// The PEM authority that signed your own certificates, for clients and nodes to trust [default: --tls-cert itself]
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The port of the REST API; 0 picks a free one, and the same one after a restart
    #[arg(long, default_value_t = 8088)]
    pub port: u16,
    /// postgres://USER@HOST/NAME or sqlite:PATH [default: SQLite in --dir]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// The queue file, which is reloaded when it changes [default: one queue, `default`]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// An AM that sends no heartbeat for this long has failed
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_timeout)]
    am_timeout: HumanDuration,
    /// A node that sends no heartbeat for this long is lost
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_timeout)]
    node_timeout: HumanDuration,
    /// A grant that is not launched within this time expires
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_timeout)]
    grant_timeout: HumanDuration,
    /// The lifetime of an AMRM token; it is renewed at half its lifetime
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_timeout)]
    token_lifetime: HumanDuration,
    /// Prune ended apps after this long
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_duration)]
    retain_for: HumanDuration,
    /// Keep at most this many ended apps
    #[arg(long, value_name = "COUNT", default_value_t = 100_000)]
    retain_apps: u32,
    /// The maximum number of pending or running apps per user
    #[arg(long, value_name = "COUNT", default_value_t = 50_000)]
    max_apps_per_user: u32,
    /// The maximum number of open long polls and streams per user; at most a quarter of the limit on open files
    #[arg(long, value_name = "COUNT", default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..))]
    max_waits_per_user: u32,
    /// For uploads and ended containers' logs: a directory, or s3://BUCKET/PREFIX with AWS_* variables [default: in
    /// --dir]
    #[arg(long, value_name = "LOCATION")]
    store: Option<String>,
    /// Evict an upload that no app has referenced for this long
    #[arg(long, value_name = "TIME", default_value = "1d", value_parser = parse_duration)]
    retain_uploads_for: HumanDuration,
    /// The maximum total size of uploads; unused ones are evicted first [default: 20GiB, or 25% of the store's disk if
    /// that is less]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    uploads_size: Option<Bytes>,
    /// The maximum size of one user's uploads [default: half of --uploads-size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    uploads_size_per_user: Option<Bytes>,
    /// The maximum total size of stored logs; the oldest are evicted first [default: 20% of the store's disk, or 1TiB
    /// in S3]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    logs_size: Option<Bytes>,
    /// The maximum size of one user's stored logs [default: half of --logs-size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    logs_size_per_user: Option<Bytes>,
    /// The maximum total size of stored outputs [default: 20% of the store's disk, or 1TiB in S3]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    outputs_size: Option<Bytes>,
    /// The maximum size of one user's stored outputs [default: half of --outputs-size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    outputs_size_per_user: Option<Bytes>,
    /// The maximum size of ended apps in the database; the oldest are pruned [default: 10% of its disk, or 20GiB in
    /// PostgreSQL]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    history_size: Option<Bytes>,
    /// The maximum size of one user's ended apps [default: half of --history-size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    history_size_per_user: Option<Bytes>,
}

impl ManagerOptions {
    pub fn into_manager_options(self, directory: PathBuf) -> Result<heddle_rm::Options> {
        Ok(heddle_rm::Options {
            directory,
            listen_config: ListenConfig {
                listen_address: self.address.listen.map_or(LOOPBACK, |(address, _)| address),
                certificate: self.address.load_certificate()?,
                advertised_host: self.address.advertise,
                ca_bundle: self
                    .tls_ca
                    .map(|path| CaBundle::try_from(read_text(&path)?).with_context(|| path.display().to_string()))
                    .transpose()?,
            },
            port: self.address.listen.and_then(|(_, port)| port).unwrap_or(self.port),
            extension: heddle_hadoop::build_manager_extension(self.address.hadoop_off_loopback),
            max_apps_per_user: self.max_apps_per_user,
            max_long_polls_per_user: self.max_waits_per_user,
            file_store: self.store,
            upload_limits: UploadLimits {
                max_idle_duration: self.retain_uploads_for.0,
                preserve_duration: self.retain_for.0,
            },
            size_options: SizeOptions {
                logs: SizeOption { total: self.logs_size, per_user: self.logs_size_per_user },
                outputs: SizeOption { total: self.outputs_size, per_user: self.outputs_size_per_user },
                uploads: SizeOption { total: self.uploads_size, per_user: self.uploads_size_per_user },
                history: SizeOption { total: self.history_size, per_user: self.history_size_per_user },
            },
            queue_file: self.queues,
            // Parsed here, because clap's error would print an invalid URL including its password.
            database: self.database.map(|url| url.parse()).transpose().map_err(|cause: &str| anyhow!(cause))?,
            timeouts: Timeouts {
                am: self.am_timeout.0,
                node: self.node_timeout.0,
                grant: self.grant_timeout.0,
                token: self.token_lifetime.0,
            },
            retention: RetentionPolicy { max_age: self.retain_for.0, max_app_count: self.retain_apps },
        })
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Node")]
pub struct NodeOptions {
    /// The CPUs to offer, which may exceed the machine's [default: all]
    #[arg(long)]
    cpus: Option<Cpus>,
    /// The memory to offer, as in 64g [default: the total minus 5% or 256 MiB, whichever is larger]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<Bytes>,
    /// The GPUs to offer [default: those in CUDA_VISIBLE_DEVICES, or all that nvidia-smi lists]
    #[arg(long, value_parser = clap::value_parser!(u64).range(..=1024))]
    gpus: Option<u64>,
    /// Another countable resource to offer; may be repeated
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = parse_named_resource)]
    resources: Vec<(Name, u64)>,
    /// A label for constraints to test, as in zone=a or ssd; may be repeated
    #[arg(long = "label", value_name = "NAME[=VALUE]", value_parser = parse_label)]
    labels: Vec<(Name, Name)>,
    /// The rack that the node is in
    #[arg(long)]
    rack: Option<Name>,
    /// The Unix account for the containers of users whose own account the node cannot switch to
    #[arg(long, value_name = "ACCOUNT")]
    shared_account: Option<Name>,
    /// The time between SIGTERM and SIGKILL for a container that sets no grace_period
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    kill_grace: HumanDuration,
    /// The maximum grace_period of a container
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    max_grace_period: HumanDuration,
    /// Fail a container whose files are not fetched within this time
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_timeout)]
    fetch_timeout: HumanDuration,
    /// How long to keep the files that containers created in their work directories
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = parse_duration)]
    keep_outputs: HumanDuration,
    /// The maximum total size of those files; the oldest of the account that uses most are evicted first
    #[arg(long, value_name = "SIZE", default_value = "20GiB", value_parser = parse_size)]
    node_outputs_size: Bytes,
    /// The maximum retained size of a container's stdout, and of its stderr
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    log_cap: Bytes,
    /// The maximum size of the cache of fetched files
    #[arg(long, value_name = "SIZE", default_value = "20GiB", value_parser = parse_size)]
    cache_size: Bytes,
    /// Accept no new containers while free disk space is below this size
    #[arg(long, value_name = "SIZE", default_value = "200MiB", value_parser = parse_size)]
    min_free_disk: Bytes,
    /// How long to keep the node's copy of a log that the cluster's store has
    #[arg(long, value_name = "TIME", default_value = "1d", value_parser = parse_duration)]
    keep_logs: HumanDuration,
    /// How long to keep the work directories of apps with preserve_files
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_duration)]
    keep_preserved: HumanDuration,
    /// The maximum number of processes and threads in one container
    #[arg(long, value_name = "COUNT", default_value_t = 4096, value_parser = clap::value_parser!(u64).range(1..=4_194_304))]
    max_processes: u64,
    /// Track containers with subreapers even where cgroups could be used
    #[arg(long)]
    no_cgroups: bool,
}

impl NodeOptions {
    pub fn into_node_options(
        self,
        directory: PathBuf,
        name: Name,
        join_source: JoinSource,
        open_file_limit: Option<u64>,
    ) -> Result<heddle_nodemanager::Options> {
        let detected_resources = detect_resources();
        let base_resources = Resources::new(
            self.cpus.unwrap_or(detected_resources.cpus),
            self.memory.unwrap_or(detected_resources.memory),
        );
        anyhow::ensure!(self.log_cap >= Bytes::mib(1), "--log-cap must be at least 1 MiB");
        let named_gpu_count =
            self.resources.iter().rfind(|(name, _)| name.as_str() == Resources::GPU).map(|(_, count)| *count);
        let gpus = GpuDevices::detect_devices(named_gpu_count.or(self.gpus)).map_err(|cause| anyhow!(cause))?;
        Ok(heddle_nodemanager::Options {
            extension: heddle_hadoop::build_node_extension(false),
            directory,
            join_source,
            name,
            listen_address: None,
            advertised_host: None,
            certificate: None,
            port: 0,
            cache_size: self.cache_size,
            max_grace_period: self.max_grace_period,
            fetch_timeout: self.fetch_timeout,
            retention: RetentionConfig {
                min_free_disk: self.min_free_disk,
                output_retention: self.keep_outputs.0,
                max_output_bytes: self.node_outputs_size,
                log_retention: self.keep_logs.0,
                preserved_retention: self.keep_preserved.0,
            },
            has_external_supervisor: false,
            resources: add_named_resources(base_resources, gpus.names.len() as u64, &self.resources)?,
            gpus,
            labels: self.labels.into_iter().collect(),
            rack: self.rack,
            shared_account: self.shared_account,
            kill_grace: self.kill_grace,
            max_log_bytes: self.log_cap,
            max_process_count: self.max_processes,
            use_cgroups: !self.no_cgroups,
            open_file_limit,
            scratch_directory: None,
        })
    }
}

#[derive(Args)]
pub struct ResourceManagerArgs {
    /// The directory for the database, client.toml and join-token [default: heddle/resourcemanager in your state
    /// directory]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    #[command(flatten)]
    pub manager: ManagerOptions,
    #[command(flatten)]
    pub logging: LogOptions,
}

#[derive(Args)]
pub struct NodeManagerArgs {
    /// The file join-token from the resource manager's directory
    #[arg(long, value_name = "FILE")]
    pub join: PathBuf,
    /// The directory for work directories and logs [default: heddle/nodemanager in your state directory]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// The node's name [default: the host's]
    #[arg(long)]
    pub name: Option<Name>,
    /// The port for launches and logs; 0 picks a free one, and the same one after a restart
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    #[command(flatten)]
    pub address: AddressOptions,
    /// Attach to a `heddle supervisor --stay` that a service manager runs, and never start one
    #[arg(long)]
    pub external_supervisor: bool,
    #[command(flatten)]
    pub node: NodeOptions,
    #[command(flatten)]
    pub logging: LogOptions,
}

#[derive(Args)]
pub struct LocalArgs {
    /// The directory for all state [default: heddle/local in your state directory, where clients look]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// How many nodes to run
    #[arg(long, default_value_t = 1)]
    pub nodes: u16,
    #[command(flatten)]
    pub manager: ManagerOptions,
    #[command(flatten)]
    pub node: NodeOptions,
    #[command(flatten)]
    pub logging: LogOptions,
}

impl Default for LocalArgs {
    fn default() -> Self {
        let matches = Self::augment_args(clap::Command::new("local")).get_matches_from(["local"]);
        clap::FromArgMatches::from_arg_matches(&matches).expect("every option has a default")
    }
}
