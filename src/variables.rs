//! Rejects a `HEDDLE_*` variable that is a misspelling of a known one, which would otherwise be ignored.

use anyhow::{Result, bail};
use clap::Command;
use heddle_protocol::variables;

pub const DAEMON_NAMES: [&str; 3] = ["local", "resourcemanager", "nodemanager"];
const PREFIX: &str = "HEDDLE_";
const CLIENT_VARIABLES: [&str; 5] =
    [variables::URL, variables::CA, "HEDDLE_TOKEN", "HEDDLE_CONFIG", "HEDDLE_UNMANAGED_AM"];
/// A command may well be run inside a container.
const CONTAINER_VARIABLES: [&str; 12] = {
    use variables::*;
    [APP_ID, CONTAINER_ID, NODE, HOST, NODE_URL, APP_DIR, LOG_DIR, GROUP, INDEX, COUNT, PEERS, AMRM_TOKEN]
};

/// The variable for a daemon's option.
pub fn format_variable_name(long_option: &str) -> String {
    format!("{PREFIX}{}", long_option.to_uppercase().replace('-', "_"))
}

fn is_near_match(name: &str, known_name: &str) -> bool {
    let max_distance = if known_name.len() - PREFIX.len() > 8 { 2 } else { 1 };
    strsim::damerau_levenshtein(&name.to_uppercase(), known_name) <= max_distance
}

/// `daemon` names the daemon that is starting, whose options are read too. `build_cli` is slow, and is seldom called.
pub fn check_variables(build_cli: impl Fn() -> Command, daemon: Option<&str>) -> Result<()> {
    let is_common = |name: &str| CLIENT_VARIABLES.contains(&name) || CONTAINER_VARIABLES.contains(&name);
    let is_candidate =
        |name: &String| name.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(&PREFIX[..3])) && !is_common(name);
    let set_names =
        std::env::vars_os().filter(|(_, value)| !value.is_empty()).filter_map(|(name, _)| name.into_string().ok());
    let candidates: Vec<_> = set_names.filter(is_candidate).collect();
    if candidates.is_empty() {
        return Ok(());
    }
    let mut cli = build_cli();
    cli.build();
    let list_options = |command: &str| -> Vec<_> {
        let options = cli.find_subcommand(command).into_iter().flat_map(Command::get_arguments);
        options.filter_map(|option| option.get_long()).map(format_variable_name).collect()
    };
    let daemon_variables = DAEMON_NAMES.map(list_options).concat();
    let command_variables = daemon.map_or_else(|| CLIENT_VARIABLES.map(String::from).into(), list_options);
    for name in candidates.iter().filter(|name| !daemon_variables.contains(name)) {
        if let Some(known_name) = command_variables.iter().find(|known_name| is_near_match(name, known_name)) {
            bail!("the variable {name} is not known; did you mean {known_name}? Rename it or unset it");
        }
    }
    Ok(())
}
