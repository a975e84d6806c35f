//! `heddle run`: runs a command on the cluster with the input, output and signals of a local process.

mod args;
mod caller;
mod diagnostics;
mod input;
mod local_outputs;
mod progress;
mod session;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use heddle_am_client::Settings;
use heddle_protocol::{AppId, AppSpec, Bytes, Resources, StdinMode};
use heddle_transport::raise_file_limit;

pub use self::args::RunArgs;
use self::{
    input::InputSource,
    local_outputs::save_files,
    session::{RunOutcome, WrittenFiles, run_app},
};
use crate::{
    connection_args::ConnectionArgs,
    daemons::{LocalArgs, LocalCluster},
    print,
    signals::TerminationSignals,
};

pub async fn run_command(args: RunArgs, connection: ConnectionArgs) -> Result<ExitCode> {
    let (is_local, unmanaged_am) = (args.local, args.unmanaged_am);
    let source = (args.stdin != Some(StdinMode::None)).then(InputSource::open_stdin).flatten();
    let spec = args.into_spec(source.is_some())?;
    let mut signals = TerminationSignals::install_handlers_with_hangup()?;
    if is_local {
        return run_locally(spec, source, unmanaged_am, &mut signals).await;
    }
    raise_file_limit();
    let RunOutcome { exit_code, written_files } =
        run_app(&connection.create_client(unmanaged_am)?, spec, source, &mut signals).await;
    if let Some(WrittenFiles { app: AppId { number, .. }, outputs, log_files }) = written_files {
        if !outputs.is_empty() {
            print::print_progress(format_args!(
                "the executors wrote {outputs}; get them with `heddle download {number}`"
            ));
        }
        if !log_files.is_empty() {
            print::print_progress(format_args!(
                "their log directories held {log_files}; see `heddle logs {number} --list`"
            ));
        }
    }
    exit_code
}

async fn run_locally(
    spec: AppSpec,
    source: Option<InputSource>,
    unmanaged_am: Option<bool>,
    signals: &mut TerminationSignals,
) -> Result<ExitCode> {
    let unmanaged_am = unmanaged_am.or(Settings::read_unmanaged_am_from_environment()?).unwrap_or(false);
    // As its executors do, the cluster falls back on /tmp if TMPDIR is unusable.
    let mut builder = tempfile::Builder::new();
    let scratch_directory = builder.prefix("heddle-").tempdir().or_else(|_| builder.tempdir_in("/tmp"));
    let scratch_directory = scratch_directory.context("cannot make a directory for the private cluster")?;
    let group = &spec.executors[0];
    let concurrent_resources = group.resources.saturating_mul(if spec.gang.is_some() { group.count.into() } else { 1 });
    let adjust_manager = |options: &mut heddle_rm::Options| {
        (options.port, options.database) = (0, None);
        // The command may be suspended indefinitely, and no other user shares this cluster.
        options.timeouts.am = Duration::from_secs(86_400);
    };
    let adjust_node = |options: &mut heddle_nodemanager::Options| {
        // Offer enough for one executor or the whole gang, plus the AM, regardless of the hardware.
        options.resources =
            options.resources.zip_with(&concurrent_resources, u64::max).saturating_add(&Resources::BUILT_IN_AM);
        let gpu_count = options.resources.get_named_count(Resources::GPU) as usize;
        options.gpus.names.extend((options.gpus.names.len()..gpu_count).map(|index| index.to_string()));
        options.max_grace_period = options.max_grace_period.max(group.grace_period.unwrap_or_default());
        options.retention.max_output_bytes = Bytes(u64::MAX);
        options.scratch_directory = Some(scratch_directory.path().into());
    };
    let mut cluster =
        LocalCluster::start_daemons(LocalArgs::default(), scratch_directory.path(), adjust_manager, adjust_node)
            .await?;
    let client = cluster.create_client(unmanaged_am);
    let run_and_save = async {
        let RunOutcome { exit_code, written_files } = run_app(&client, spec, source, signals).await;
        match written_files {
            Some(written_files) => save_files(&client, written_files).await.and(exit_code),
            None => exit_code,
        }
    };
    let exit_code = tokio::select! {
        exit_code = run_and_save => exit_code,
        error = cluster.wait_for_failure() => Err(error),
    };
    cluster.stop_daemons().await;
    exit_code
}
