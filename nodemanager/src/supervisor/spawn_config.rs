//! Builds the launcher's input, for a container or a download process.

use std::{io, os::fd::OwnedFd};

use rustix::process::{Gid, Resource, Uid};
use tokio::net::unix::pipe;

use super::{
    launch_error::LaunchError,
    process::launcher::{CgroupJoinMethod, Program, SpawnConfig, WorkingDirectory},
    settings::Settings,
};
use crate::os::{accounts::AccountIdentity, c_strings::to_c_string};

/// The supervisor's ends of a child's standard streams.
pub struct Pipes {
    pub stdin: Option<pipe::Sender>,
    pub stdout: pipe::Receiver,
    pub stderr: pipe::Receiver,
}

/// Returns the supervisor's end, which is non-blocking, and the child's end.
fn open_pipe(identity: &AccountIdentity, is_input: bool) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    let (parent_end, child_end): (OwnedFd, OwnedFd) =
        if is_input { (writer.into(), reader.into()) } else { (reader.into(), writer.into()) };
    if let Some(ids) = &identity.target_ids {
        // Otherwise the container could not open /dev/stdout.
        std::os::unix::fs::fchown(&child_end, Some(ids.uid), None)?;
    }
    rustix::fs::fcntl_setfl(&parent_end, rustix::fs::OFlags::NONBLOCK)?;
    Ok((parent_end, child_end))
}

/// Returns a config with no cgroup and no mounts, and the supervisor's ends of its pipes.
pub fn create_spawn_config<'a>(
    settings: &Settings,
    identity: &AccountIdentity,
    program: Program,
    arguments: impl IntoIterator<Item = &'a str>,
    environment: impl IntoIterator<Item = (&'a str, &'a str)>,
    working_directory: WorkingDirectory,
    has_stdin: bool,
) -> Result<(SpawnConfig, Pipes), LaunchError> {
    let open_pipes = || {
        let (stdin, child_stdin) = has_stdin.then(|| open_pipe(identity, true)).transpose()?.unzip();
        let ((stdout, child_stdout), (stderr, child_stderr)) =
            (open_pipe(identity, false)?, open_pipe(identity, false)?);
        let pipes = Pipes {
            stdin: stdin.map(pipe::Sender::from_owned_fd_unchecked).transpose()?,
            stdout: pipe::Receiver::from_owned_fd_unchecked(stdout)?,
            stderr: pipe::Receiver::from_owned_fd_unchecked(stderr)?,
        };
        io::Result::Ok((pipes, child_stdin, child_stdout, child_stderr))
    };
    let (pipes, stdin, stdout, stderr) =
        open_pipes().map_err(|error| LaunchError::from_node_error("open a pipe", error))?;
    let spawn_config = SpawnConfig {
        program,
        arguments: arguments.into_iter().map(to_c_string).collect(),
        environment: environment.into_iter().map(|(name, value)| to_c_string([name, "=", value].concat())).collect(),
        stdin,
        stdout,
        stderr,
        working_directory,
        mounts: Vec::new(),
        account: (identity.target_ids.as_ref()).map(|ids| {
            (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid), ids.groups.iter().map(|gid| Gid::from_raw(*gid)).collect())
        }),
        limits: vec![(Resource::Nofile, settings.config.open_file_limit)],
        umask: None,
        nice: 0,
        cgroup: CgroupJoinMethod::None,
    };
    Ok((spawn_config, pipes))
}
