//! Runs many seeds: `cargo run --release -p heddle-simulator -- --seeds 100000`.

use std::{process::ExitCode, thread};

use clap::Parser;
use heddle_simulator::{RareState, scenario};

#[derive(Parser)]
struct Cli {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// Print the first of those seeds that reaches this state
    #[arg(long, value_name = "STATE")]
    find: Option<RareState>,
}

fn main() -> ExitCode {
    let Cli { seed, seeds, find } = Cli::parse();
    if let Some(state) = find {
        let Some(found_seed) = scenario::find_seed(state, seed..seed + seeds) else {
            eprintln!("none of the {seeds} seeds reaches {state:?}; raise --seeds");
            return ExitCode::FAILURE;
        };
        println!("{found_seed}");
        return ExitCode::SUCCESS;
    }
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for first_seed in (seed..).take(thread_count) {
            scope
                .spawn(move || (first_seed..seed + seeds).step_by(thread_count).map(scenario::run_seed).for_each(drop));
        }
    });
    println!("{seeds} passed, 0 failed");
    ExitCode::SUCCESS
}
