//! Launch latency and throughput of each system.
//! Every measurement is interleaved with a bare `posix_spawn`, because absolute times drift.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::{
    chart::{self, Panel},
    cluster::Setup,
    peers,
    report::{self, Table},
    trial::{LaunchBenchmark, TimestampProbe},
};

#[derive(Clone, Copy, ValueEnum)]
enum System {
    Heddle,
    HeddleForJava,
    Hyperqueue,
    Slurm,
    Nomad,
    Yarn,
}

#[derive(Args)]
pub struct Options {
    /// [default: all, which requires bench/run]
    systems: Vec<System>,
    /// Skip the throughput measurements
    #[arg(long)]
    pub no_rates: bool,
    /// Compare with this other heddle binary instead, launch by launch
    #[arg(long, value_name = "BINARY", conflicts_with = "systems")]
    pub baseline: Option<PathBuf>,
}

pub async fn compare_launchers(
    setup: &Setup,
    Options { systems, no_rates, .. }: Options,
    record: bool,
) -> Result<String> {
    let titles =
        ["Milliseconds from submit to the first instruction (logarithmic)", "Tasks a second on 16 slots (logarithmic)"];
    let mut benchmark = LaunchBenchmark {
        probe: TimestampProbe::new()?,
        has_rates: !no_rates,
        daemons: Table::new("Server and one node | Ready after, ms | Idle memory (PSS), MiB | Sum of RSS, MiB"),
        latencies: Table::new(
            "Submit to first instruction | Rounds | Median, ms | p99, ms | Bare spawn, ms | Bare spawns",
        ),
        rates: Table::new("`/bin/true` on 16 slots | Tasks | Median a second | Slowest | Bare | Of bare"),
        panels: titles.map(|title| Panel { title, bars: Vec::new() }),
    };
    for system in if systems.is_empty() { System::value_variants() } else { &systems } {
        match system {
            System::Heddle => peers::heddle::measure_heddle(setup, &mut benchmark).await,
            System::HeddleForJava => peers::yarn::measure_heddle(setup, &mut benchmark).await,
            System::Hyperqueue => peers::hyperqueue::measure_hyperqueue(&mut benchmark).await,
            System::Slurm => peers::slurm::measure_slurm(&mut benchmark).await,
            System::Nomad => peers::nomad::measure_nomad(&mut benchmark).await,
            System::Yarn => peers::yarn::measure_yarn(&mut benchmark).await,
        }?;
    }
    if record {
        std::fs::write(report::get_docs_directory().join("performance.svg"), chart::render_svg(&benchmark.panels))?;
    }
    Ok(format!("{}\n{}\n{}", benchmark.latencies, benchmark.rates, benchmark.daemons))
}
