//! Heddle's benchmarks. Each prints its tables. Those with peers run through `bench/run`, which installs them.

mod baseline;
mod chart;
mod cluster;
mod commands;
#[allow(dead_code, reason = "the tests use the rest")]
mod hadoop;
mod launch;
mod limits;
mod load;
mod pages;
mod peers;
#[allow(dead_code, reason = "the tests use the rest")]
mod postgres;
mod processes;
mod recovery;
mod report;
mod samples;
mod scale;
mod ship;
mod soak;
mod spark;
mod trial;
mod waiting;
mod wide;

use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use heddle_protocol::HumanDuration;

#[derive(Parser)]
struct Cli {
    /// The heddle binary to measure [default: the one beside this program]
    #[arg(long)]
    heddle: Option<PathBuf>,
    /// Another option for the node manager, such as --no-cgroups
    #[arg(long, allow_hyphen_values = true)]
    node_option: Vec<String>,
    /// Also write the tables to docs/operations/performance.md or bench/README.md
    #[arg(long)]
    record: bool,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Launch latency, throughput, start-up time and idle memory of each system
    Launch(launch::Options),
    /// Size a resource manager, with simulated nodes and AMs
    Load(load::Options),
    /// That load on Heddle and on YARN, and ten times as much on Heddle
    Scale,
    /// A small Spark job on Heddle and on YARN
    Spark {
        #[arg(long, default_value_t = 3)]
        rounds: usize,
    },
    /// Each page and list on a large cluster, beside one of a hundredth the size
    Pages,
    /// Each feature at its usual size and at ten times that
    Wide {
        /// Only the rows whose name contains this text
        #[arg(default_value = "")]
        only: String,
    },
    /// The resource manager's CPU time for a task, alone and beside many waiting apps that all differ
    Waiting {
        #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
        apps: u32,
        #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
        tasks: u32,
    },
    /// Mixed work without a pause, watching memory, descriptors and the store
    Soak {
        #[arg(long = "for", default_value = "30m")]
        length: HumanDuration,
    },
    /// Distributing a .tar.gz to 16 containers, compared with sha256sum, two cp and one tar x
    Ship {
        #[arg(long, default_value_t = 500)]
        megabytes: u64,
        #[arg(long, default_value_t = 3)]
        rounds: usize,
    },
    /// What cgroup limits add to a launch
    Limits {
        #[arg(long, default_value_t = 300)]
        rounds: usize,
    },
    /// From the SIGKILL of a loaded resource manager until a new job has finished
    Recovery {
        /// Fail over to a standby on PostgreSQL; run it through tests/postgres/run
        #[arg(long)]
        standby: bool,
        #[arg(long, default_value_t = 1000)]
        live: usize,
        #[arg(long, default_value_t = 100_000)]
        ended: usize,
        #[arg(long, default_value_t = 5)]
        rounds: usize,
    },
}

/// The load generator shares its cores with what it measures.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let matches = Cli::command().get_matches();
    let Cli { heddle, node_option, record, benchmark } = Cli::from_arg_matches(&matches)?;
    let heddle = heddle.unwrap_or(std::env::current_exe()?.with_file_name("heddle")).canonicalize()?;
    let setup = cluster::Setup { heddle, node_options: node_option };
    heddle_transport::raise_file_limit();
    let section = match benchmark {
        Benchmark::Recovery { standby: true, .. } => "standby",
        Benchmark::Launch(launch::Options { baseline: Some(_), .. }) => "baseline",
        _ => matches.subcommand_name().unwrap_or_default(),
    };
    let tables = match benchmark {
        Benchmark::Launch(launch::Options { baseline: Some(binary), no_rates, .. }) => {
            baseline::compare_builds(&setup, binary, !no_rates).await
        }
        Benchmark::Launch(options) => launch::compare_launchers(&setup, options, record).await,
        Benchmark::Load(options) => load::report_load(&setup, options).await,
        Benchmark::Scale => scale::compare_managers(&setup).await,
        Benchmark::Spark { rounds } => spark::compare_spark_runs(&setup, rounds).await,
        Benchmark::Pages => pages::compare_cluster_sizes(&setup).await,
        Benchmark::Wide { only } => wide::compare_sizes(&setup, &only).await,
        Benchmark::Waiting { apps, tasks } => waiting::compare_task_costs(&setup, apps, tasks).await,
        Benchmark::Soak { length } => soak::run_soak(&setup, length.0).await,
        Benchmark::Recovery { standby, live, ended, rounds } => {
            recovery::measure_recovery(&setup, standby, (live, ended), rounds).await
        }
        Benchmark::Ship { megabytes, rounds } => ship::measure_archive_distribution(&setup, megabytes, rounds).await,
        Benchmark::Limits { rounds } => limits::measure_cgroup_cost(setup, rounds).await,
    }?;
    println!("{tables}");
    if record { report::write_section(section, &tables) } else { Ok(()) }
}
