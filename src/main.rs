//! The `heddle` binary: parses the command line and dispatches to the workspace's crates.

mod cli;
mod commands;
mod connection_args;
mod daemons;
mod print;
mod run;
mod signals;
mod units;
mod variables;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::CommandFactory;
use heddle_nodemanager::supervisor;
use tokio::runtime::Builder;

use crate::cli::{Cli, Command};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let arguments = daemons::sources::merge_option_sources(Cli::command, std::env::args_os().collect());
    arguments.and_then(|arguments| dispatch_command(Cli::parse_arguments(&arguments))).unwrap_or_else(|error| {
        if print::is_closed_pipe(&error) {
            return ExitCode::from(signals::SIGPIPE_EXIT_CODE);
        }
        print::print_progress(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn dispatch_command(Cli { command, connection }: Cli) -> Result<ExitCode> {
    match command {
        Command::Local(_) => variables::check_variables(Cli::command, Some("local"))?,
        Command::Resourcemanager(_) => variables::check_variables(Cli::command, Some("resourcemanager"))?,
        Command::Nodemanager(_) => variables::check_variables(Cli::command, Some("nodemanager"))?,
        Command::Run(_) | Command::Client(_) | Command::HadoopEnv { .. } => {
            variables::check_variables(Cli::command, None)?
        }
        _ => {}
    }
    let to_success_code = |()| ExitCode::SUCCESS;
    match command {
        Command::Local(args) => run_multi_threaded(daemons::run_local_cluster(args)).map(to_success_code),
        Command::Resourcemanager(args) => run_multi_threaded(daemons::run_resource_manager(args)).map(to_success_code),
        Command::Nodemanager(args) => run_single_threaded(daemons::run_node_manager(args)).map(to_success_code),
        Command::Backup(args) => run_single_threaded(commands::backup::create_backup(args)).map(to_success_code),
        Command::Restore(args) => run_single_threaded(commands::backup::restore_backup(args)).map(to_success_code),
        Command::Run(args) => run_single_threaded(run::run_command(*args, connection)),
        Command::Client(command) => run_single_threaded(command.run_command(connection)),
        Command::Am { driver } => {
            daemons::LogOptions::default().init_logging();
            run_single_threaded(async { Ok(heddle_am_client::run_built_in_am(driver).await?) }).map(to_success_code)
        }
        Command::HadoopEnv { dir } => {
            run_single_threaded(commands::hadoop::print_env(&dir, connection)).map(to_success_code)
        }
        Command::ImportQueues { file } => commands::hadoop::import_queues(&file).map(to_success_code),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "heddle", &mut script);
            Ok(std::io::stdout().write_all(&script).map(to_success_code)?)
        }
        Command::HadoopLaunch => Ok(heddle_hadoop::launch::run_launch_process().map(to_success_code)?),
        Command::Fetch => Ok(heddle_nodemanager::localization::run_fetch().map(to_success_code)?),
        Command::Supervisor {
            dir: directory,
            no_cgroups,
            stay: is_persistent,
            secondary,
            scratch: scratch_directory,
        } => {
            daemons::LogOptions::default().init_logging();
            Ok(supervisor::run_supervisor(supervisor::Options {
                directory,
                use_cgroups: !no_cgroups,
                is_persistent,
                is_secondary: secondary,
                scratch_directory,
                launch_generator: heddle_hadoop::launch::GENERATOR,
            })
            .map(to_success_code)?)
        }
    }
}

/// Waking a second thread takes longer than most of what these commands do.
fn run_single_threaded<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(Builder::new_current_thread(), future)
}

fn run_multi_threaded<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(Builder::new_multi_thread(), future)
}

fn block_on<T>(mut builder: Builder, future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(future);
    // A write that is blocked on a full pipe must not keep the process alive.
    runtime.shutdown_background();
    result
}
