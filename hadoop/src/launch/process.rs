//! `heddle hadoop-launch`: prepares the container from inside, and then becomes the shell that YARN would have run.
//!
//! It runs only where the supervisor has not generated the files itself.

use std::{env, fs, io, os::unix::process::CommandExt, path::Path, process::Command};

use heddle_nodemanager::supervisor::{LaunchInputs, write_generated_files};
use heddle_protocol::{Env, variables};

use super::{
    context::CONTEXT_VARIABLE,
    generator::{generate_launch, get_log_directory, parse_context},
    programs::make_programs_executable,
};

/// The whole of the process. It returns only if it fails.
pub fn run_launch_process() -> io::Result<()> {
    let container_env: Env = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect();
    let work_directory = env::current_dir()?;
    let log_directory = get_log_directory(&container_env, &work_directory);
    parse_context(&container_env)?.resource_names.iter().for_each(|name| make_programs_executable(Path::new(name)));
    let launch = generate_launch(LaunchInputs {
        work_directory: work_directory.clone(),
        node_env: container_env.clone(),
        container_env,
        non_executable_programs: Vec::new(),
    })?;
    fs::create_dir_all(&log_directory)?;
    write_generated_files(&work_directory, &launch.work_files, None)?;
    write_generated_files(&log_directory, &launch.log_files, None)?;
    let error = Command::new(&launch.command[0])
        .args(&launch.command[1..])
        .env_remove(CONTEXT_VARIABLE)
        .env_remove(variables::AMRM_TOKEN)
        .envs(launch.env)
        .exec();
    Err(io::Error::new(error.kind(), format!("cannot run bash in {}: {error}", work_directory.display())))
}
