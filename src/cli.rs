//! The top-level command-line parser.

use std::{ffi::OsString, path::PathBuf};

use clap::{Parser, Subcommand};

use crate::{commands, connection_args::ConnectionArgs, daemons, run};

/// A cluster resource manager that explains every wait and every loss.
#[derive(Parser)]
#[command(
    name = "heddle",
    version,
    after_help = "Example:\n  heddle run --local -n 4 -- sh -c 'echo hello from $HEDDLE_INDEX'"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: ConnectionArgs,
}

/// [`Cli`] with `run` alone, since building the other commands' parsers would delay every launch.
#[derive(Parser)]
struct RunCli {
    #[command(subcommand)]
    command: RunOnlyCommand,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum RunOnlyCommand {
    Run(Box<run::RunArgs>),
}

impl Cli {
    /// Exits the process on a usage error, and after printing help.
    pub fn parse_arguments(arguments: &[OsString]) -> Self {
        match arguments.iter().any(|argument| argument == "run").then(|| RunCli::try_parse_from(arguments)) {
            Some(Ok(RunCli { command: RunOnlyCommand::Run(args), connection })) => {
                Self { command: Command::Run(args), connection }
            }
            _ => Self::try_parse_from(arguments).unwrap_or_else(|error| {
                // For an invalid value, the first line of clap's error is sufficient.
                if error.kind() == clap::error::ErrorKind::ValueValidation {
                    crate::print::print_progress(
                        error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "),
                    );
                    std::process::exit(error.exit_code());
                }
                error.exit()
            }),
        }
    }
}

#[derive(Subcommand)]
#[command(defer = true)]
#[expect(clippy::large_enum_variant, reason = "a process has only one")]
pub enum Command {
    /// Run a command on the cluster and stream its output
    #[command(after_help = "Example:\n  heddle run -n 4 --memory 2g -- python train.py")]
    Run(Box<run::RunArgs>),
    #[command(flatten)]
    Client(commands::ClientCommand),
    /// Run a resource manager and its nodes on this machine
    #[command(after_help = "Example:\n  heddle local --nodes 2 --cpus 4")]
    Local(daemons::LocalArgs),
    /// Run a resource manager
    #[command(after_help = "Example:\n  heddle resourcemanager --dir /var/lib/heddle")]
    Resourcemanager(daemons::ResourceManagerArgs),
    /// Run a node manager
    #[command(after_help = "Example:\n  heddle nodemanager --join /var/lib/heddle/join-token")]
    Nodemanager(daemons::NodeManagerArgs),
    /// Write a Hadoop client's configuration, and print the shell exports that select it
    #[command(after_help = "Example:\n  eval \"$(heddle hadoop-env ~/heddle-hadoop)\"")]
    HadoopEnv {
        /// The output directory
        dir: PathBuf,
    },
    /// Print the queue file for a capacity-scheduler.xml, and list the unsupported settings
    #[command(after_help = "Example:\n  heddle import-queues capacity-scheduler.xml > queues.toml")]
    ImportQueues {
        /// The path of capacity-scheduler.xml
        file: PathBuf,
    },
    /// Copy a resource manager's SQLite database, logs, outputs and uploads, also while it runs
    #[command(after_help = "Example:\n  heddle backup --dir /var/lib/heddle heddle.backup")]
    Backup(commands::backup::BackupArgs),
    /// Restore a stopped resource manager's SQLite database and stored files from a backup
    #[command(after_help = "Example:\n  heddle restore --dir /var/lib/heddle heddle.backup")]
    Restore(commands::backup::RestoreArgs),
    /// Print the script that completes these commands in a shell
    #[command(after_help = "Example:\n  source <(heddle completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Am {
        #[arg(long)]
        driver: bool,
    },
    #[command(hide = true)]
    Fetch,
    #[command(hide = true)]
    HadoopLaunch,
    #[command(hide = true)]
    Supervisor {
        #[arg(long)]
        dir: PathBuf,
        #[arg(long)]
        no_cgroups: bool,
        #[arg(long)]
        stay: bool,
        #[arg(long)]
        secondary: bool,
        #[arg(long)]
        scratch: Option<PathBuf>,
    },
}
