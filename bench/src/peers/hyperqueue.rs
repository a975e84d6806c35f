//! HyperQueue's Python API, with its server and worker inside the client. It keeps no journal and no output.

use std::process::Command;

use anyhow::Result;

use super::{CLIENTS_DIRECTORY, ClientProcess};
use crate::trial::LaunchBenchmark;

pub async fn measure_hyperqueue(benchmark: &mut LaunchBenchmark) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let mut python = Command::new("python3");
    python
        .arg(format!("{CLIENTS_DIRECTORY}/hq.py"))
        .current_dir(&dir)
        .env("HOME", dir.path())
        .envs([("RUST_LOG", "error"), ("TQDM_DISABLE", "1")]);
    let (mut client, version) = ClientProcess::spawn_client(&mut python)?;
    let name = format!("HyperQueue {version}, Python API");
    benchmark.measure_latency(&name, 200, &mut client).await?;
    benchmark.measure_rate(&name, 2000, 3, &mut client).await?;
    benchmark.measure_rate(&name, 20_000, 1, &mut client).await
}
