//! The systems that are compared, each set up as favourably as its documents allow.

pub mod heddle;
pub mod hyperqueue;
pub mod nomad;
pub mod slurm;
pub mod yarn;

use std::{
    io::{BufRead, BufReader, Write},
    process::{ChildStdout, Command, Stdio},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};

use crate::{
    cluster::Daemon,
    trial::{Launcher, TimestampProbe},
};

pub const CLIENTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients");

/// A client in another language, which responds to each line of stdin with one line of stdout.
pub struct ClientProcess {
    pub process: Daemon,
    responses: BufReader<ChildStdout>,
    /// The command that launches a single task.
    pub probe_command: &'static str,
}

impl ClientProcess {
    /// Also returns its first line.
    pub fn spawn_client(command: &mut Command) -> Result<(Self, String)> {
        let mut process = Daemon(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let responses = BufReader::new(process.0.stdout.take().context("no pipe")?);
        let mut client = Self { process, responses, probe_command: "one" };
        client.read_response().map(|first_line| (client, first_line))
    }

    fn read_response(&mut self) -> Result<String> {
        (&mut self.responses).lines().next().context("the client has failed")?.map_err(Into::into)
    }

    pub fn send_request(&mut self, line: &str) -> Result<u64> {
        writeln!(self.process.0.stdin.as_mut().context("no pipe")?, "{line}")?;
        Ok(self.read_response()?.parse()?)
    }
}

impl Launcher for ClientProcess {
    async fn launch_probe(&mut self, TimestampProbe { program, file, .. }: &TimestampProbe) -> Result<SystemTime> {
        Ok(SystemTime::UNIX_EPOCH
            + Duration::from_nanos(self.send_request(&format!("{} 1 {program} {file}", self.probe_command))?))
    }

    async fn run_tasks(
        &mut self,
        count: u32,
        TimestampProbe { program, file, .. }: &TimestampProbe,
    ) -> Result<Duration> {
        self.send_request(&format!("many {count} {program} {file}")).map(Duration::from_nanos)
    }
}
