//! Turns a launch context into files, an environment and `bash -e SCRIPT`. It reads the site's settings, and writes
//! nothing.

use std::{
    env, io,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use heddle_nodemanager::supervisor::{FileContent, GeneratedFile, GeneratedLaunch, LaunchGenerator, LaunchInputs};
use heddle_protocol::{Env, variables};

use super::{
    context::{CONTEXT_VARIABLE, Context, OWN_DIRECTORY, SUBCOMMAND},
    programs::is_program,
    script::{Placeholders, build_file_commands, build_java_probe, build_log_follower, build_script},
};
use crate::{
    config::{hadoop_xml::Configuration, site},
    wire::sasl::AMRM_TOKEN_KIND,
    wire::{self, Credentials, Token},
};

pub const GENERATOR: LaunchGenerator = LaunchGenerator { subcommand: SUBCOMMAND, is_program, generate_launch };

/// Hadoop's start scripts give each of these the value of `HADOOP_HOME`, unless it has its own.
const COMPONENT_HOMES: [&str; 4] = ["HADOOP_COMMON_HOME", "HADOOP_HDFS_HOME", "HADOOP_YARN_HOME", "HADOOP_MAPRED_HOME"];
const ADMIN_ENV: &str = "yarn.nodemanager.admin-env";

fn get_variable<'a>(env: &'a Env, name: &str) -> io::Result<&'a str> {
    env.get(name).map(String::as_str).ok_or_else(|| io::Error::other(format!("the variable {name} is not set")))
}

pub(super) fn parse_context(container_env: &Env) -> io::Result<Context> {
    // Serde's message can quote the context, and every user can read a loss reason.
    let context: Context = serde_json::from_str(get_variable(container_env, CONTEXT_VARIABLE)?)
        .map_err(|_| io::Error::other(format!("{CONTEXT_VARIABLE} is not a valid launch context")))?;
    context.check_size().map(|()| context).map_err(io::Error::other)
}

pub(super) fn get_log_directory(container_env: &Env, work_directory: &Path) -> PathBuf {
    // A supervisor of the first release keeps no log directory.
    container_env.get(variables::LOG_DIR).map_or_else(|| work_directory.join(OWN_DIRECTORY).join("logs"), PathBuf::from)
}

pub(super) fn generate_launch(inputs: LaunchInputs) -> io::Result<GeneratedLaunch> {
    let LaunchInputs { work_directory, node_env, container_env: mut env, non_executable_programs } = inputs;
    let context = parse_context(&env)?;
    env.remove(CONTEXT_VARIABLE);
    let [conf_directory, token_file, script_file] =
        ["conf", "tokens", "launch"].map(|name| Path::new(OWN_DIRECTORY).join(name));
    let log_directory = get_log_directory(&env, &work_directory);

    let mut credentials = Credentials::from_bytes(&STANDARD.decode(&context.credentials).map_err(io::Error::other)?)
        .map_err(|fault| io::Error::other(fault.message))?;
    let mut manager_urls = None;
    if let Some(token) = env.remove(variables::AMRM_TOKEN) {
        credentials.add_token(Token::from_heddle_token(&token, AMRM_TOKEN_KIND, ""));
        manager_urls = Some(get_variable(&env, variables::URL)?.parse().map_err(io::Error::other)?);
        env.insert("APPLICATION_WEB_PROXY_BASE".into(), format!("/proxy/{}", get_variable(&env, variables::APP_ID)?));
        env.insert("APP_SUBMIT_TIME_ENV".into(), heddle_transport::read_wall_time().as_millis().to_string());
    }
    let site_directory = site::find_site_directory(|name| node_env.get(name).map(PathBuf::from));
    let yarn_site = site::build_yarn_site(site_directory.as_deref(), Some(env.clone()), manager_urls.as_ref(), &[])?;

    let node_java_home = find_java_home(&node_env);
    let own_java_home = context.env.get("JAVA_HOME").map(PathBuf::from).filter(|home| home.is_absolute());
    let placeholders = Placeholders::new(&log_directory);
    let script_env = context.env.into_iter().chain(read_admin_env(&yarn_site));
    let script_env = script_env.map(|(name, value)| (name, placeholders.expand_placeholders(&value))).collect();
    let log_follower =
        if env.contains_key(variables::LOG_DIR) { String::new() } else { build_log_follower(&context.command) };
    // In a file, because anyone can read a command line and the values may be secrets.
    let script = log_follower + &build_script(&script_env, &placeholders.expand_placeholders(&context.command));
    let script = [
        build_file_commands(&work_directory, &non_executable_programs, &context.jars),
        build_java_probe(&script, own_java_home.as_deref().or(node_java_home.as_deref())),
        script.into_bytes(),
    ];

    let paths = [
        ("LOG_DIRS", log_directory),
        ("HADOOP_CONF_DIR", work_directory.join(&conf_directory)),
        ("HADOOP_TOKEN_FILE_LOCATION", work_directory.join(&token_file)),
    ];
    let paths = paths.into_iter().chain(node_java_home.map(|home| ("JAVA_HOME", home)));
    env.extend(paths.map(|(name, path)| (name.into(), path.to_string_lossy().into())));
    add_yarn_variables(&mut env)?;

    let command = vec!["bash".into(), "-e".into(), work_directory.join(&script_file).to_string_lossy().into()];
    let site_files = site_directory
        .iter()
        .flat_map(|directory| site::list_site_files(directory, &work_directory.join(&conf_directory)));
    let site_links = site_files.map(|(name, target)| (conf_directory.join(name), FileContent::Symlink(target)));
    let own_files = [
        (PathBuf::from("tmp"), FileContent::Directory),
        (conf_directory.join("yarn-site.xml"), FileContent::Bytes(yarn_site.to_xml().into_bytes())),
        (token_file, FileContent::Bytes(credentials.to_bytes())),
        (script_file, FileContent::Bytes(script.concat())),
    ];
    let work_files =
        own_files.into_iter().chain(site_links).map(|(path, content)| GeneratedFile { path, content }).collect();
    // Commands redirect their output to these, so it still reaches the container's streams.
    let log_files = [("stdout", "/proc/self/fd/1"), ("stderr", "/proc/self/fd/2")]
        .map(|(name, target)| GeneratedFile { path: name.into(), content: FileContent::Symlink(target.into()) });
    Ok(GeneratedLaunch { command, env, work_files, log_files: log_files.into() })
}

/// Adds the variables of a YARN node manager whose values derive from others in `env`.
fn add_yarn_variables(env: &mut Env) -> io::Result<()> {
    let node = wire::NodeId::from_url(get_variable(env, variables::NODE_URL)?);
    let derived = [
        ("LOCAL_DIRS", get_variable(env, variables::APP_DIR)?.to_owned()),
        ("CONTAINER_ID", get_variable(env, variables::CONTAINER_ID)?.to_owned()),
        ("NM_HOST", node.host().into()),
        ("NM_PORT", node.port().to_string()),
        ("NM_HTTP_PORT", node.port().to_string()),
    ];
    env.extend(derived.map(|(name, value)| (name.into(), value)));
    if let Some(hadoop_home) = env.get("HADOOP_HOME").cloned() {
        for name in COMPONENT_HOMES {
            env.entry(name.into()).or_insert_with(|| hadoop_home.clone());
        }
    }
    // Otherwise glibc reserves eight arenas for each core, which a JVM's threads soon fill.
    env.entry("MALLOC_ARENA_MAX".into()).or_insert_with(|| "4".into());
    Ok(())
}

fn find_java_home(node_env: &Env) -> Option<PathBuf> {
    node_env.get("JAVA_HOME").map(PathBuf::from).or_else(|| {
        let java = env::split_paths(node_env.get("PATH")?)
            .map(|directory| directory.join("java"))
            .find(|path| path.is_file())?;
        Some(java.canonicalize().ok()?.ancestors().nth(2)?.into())
    })
}

/// The variables that the site forces on every container, as `A=1,B=2` or as one property each.
fn read_admin_env(yarn_site: &Configuration) -> Env {
    let list = yarn_site.get_value(ADMIN_ENV).unwrap_or_default();
    let listed = list.split(',').filter_map(|entry| entry.trim().split_once('='));
    let separate = yarn_site.properties.keys().filter_map(|property| {
        Some((property.strip_prefix(ADMIN_ENV)?.strip_prefix('.')?.into(), yarn_site.get_value(property)?))
    });
    listed.map(|(name, value)| (name.into(), value.into())).chain(separate).collect()
}
