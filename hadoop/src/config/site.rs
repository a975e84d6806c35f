//! The settings that point a Hadoop client at a cluster.

use std::{
    env,
    ffi::OsString,
    fs, io,
    net::ToSocketAddrs,
    path::{Path, PathBuf},
    process::Command,
};

use heddle_protocol::{Env, Name};
use heddle_transport::{ConnectionConfig, Urls, files::write_private_file};

use crate::{
    config::hadoop_xml::Configuration,
    convert::list_yarn_resource_types,
    wire::sasl::USER_TOKEN_KIND,
    wire::{Credentials, NodeId, Token},
};

const YARN_SCRIPT: &str = include_str!("yarn.sh");

/// Spark's default intervals are long, to protect a slow resource manager.
const SPARK_SETTINGS: &str = "# For spark-submit --properties-file.
spark.yarn.clientLaunchMonitorInterval 50ms
spark.yarn.report.interval 200ms
spark.yarn.scheduler.heartbeat.interval-ms 500
spark.yarn.scheduler.initial-allocation.interval 20ms
";
/// These are merged into the generated `yarn-site.xml`. Hadoop would let the second override that file.
const MERGED_FILES: [&str; 2] = ["yarn-site.xml", "resource-types.xml"];
/// Site settings with these prefixes would point a client at the daemons of the site's previous YARN cluster.
const DAEMON_SETTING_PREFIXES: [&str; 8] = [
    "yarn.resourcemanager.",
    "yarn.client.failover-",
    "yarn.federation.",
    "yarn.timeline-service.",
    "yarn.web-proxy.",
    "yarn.log.server.",
    "yarn.sharedcache.",
    "yarn.nodemanager.amrmproxy.",
];
const RESOURCE_TYPES_SETTING: &str = "yarn.resource-types";

pub(crate) fn find_site_directory(get_variable: impl Fn(&str) -> Option<PathBuf>) -> Option<PathBuf> {
    let configured_directory = ["HADOOP_CONF_DIR", "YARN_CONF_DIR"].into_iter().find_map(&get_variable);
    configured_directory.or_else(|| Some(get_variable("HADOOP_HOME")?.join("etc/hadoop")))
}

/// Links all of the site's files, such as `hive-site.xml`, and generates a `yarn-site.xml` from the site's own.
fn write_conf_directory(directory: &Path, urls: &Urls, resource_names: &[Name]) -> io::Result<()> {
    let site_directory = find_site_directory(|name| env::var_os(name).map(PathBuf::from));
    site_directory.iter().try_for_each(|site_directory| link_site_files(site_directory, directory))?;
    let yarn_site = build_yarn_site(site_directory.as_deref(), None, Some(urls), resource_names)?;
    let path = directory.join("yarn-site.xml");
    // Never write through a link to the site's own file.
    _ = fs::remove_file(&path);
    fs::write(path, yarn_site.to_xml())
}

/// `env` is for [`Configuration::env`]. `urls` is None for a container that does not call the resource manager.
pub(crate) fn build_yarn_site(
    site_directory: Option<&Path>,
    env: Option<Env>,
    urls: Option<&Urls>,
    resource_names: &[Name],
) -> io::Result<Configuration> {
    let mut yarn_site = Configuration::default();
    yarn_site.env = env;
    if let Some(site_directory) = site_directory {
        for name in MERGED_FILES {
            yarn_site.load_file_if_present(&site_directory.join(name)).map_err(io::Error::other)?;
        }
    }
    yarn_site.properties.retain(|name, _| {
        name.starts_with("yarn.resourcemanager.am.")
            || !DAEMON_SETTING_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    });
    // A client drops a request for a resource whose type it does not know, with only a warning.
    let site_types = yarn_site.get_value(RESOURCE_TYPES_SETTING).unwrap_or_default();
    let mut resource_types = list_yarn_resource_types(resource_names);
    resource_types.extend(site_types.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from));
    yarn_site.properties.insert(RESOURCE_TYPES_SETTING.into(), Vec::from_iter(resource_types).join(","));
    yarn_site.properties.extend(urls.into_iter().flat_map(build_manager_settings));
    Ok(yarn_site)
}

/// The name and the resolved path of each of the site's files that `directory` links to.
pub(crate) fn list_site_files(site_directory: &Path, directory: &Path) -> Vec<(OsString, PathBuf)> {
    let entries = fs::read_dir(site_directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| !MERGED_FILES.iter().any(|name| entry.file_name() == *name))
        .filter_map(|entry| Some((entry.file_name(), entry.path().canonicalize().ok()?)))
        .filter(|(_, link_target)| !directory.starts_with(link_target))
        .collect()
}

fn link_site_files(site_directory: &Path, directory: &Path) -> io::Result<()> {
    for (name, link_target) in list_site_files(site_directory, directory) {
        let link = directory.join(name);
        // A regular file that the user has put there is not replaced.
        if link.is_symlink() || !link.exists() {
            _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(link_target, link)?;
        }
    }
    Ok(())
}

fn build_manager_settings(urls: &Urls) -> Vec<(String, String)> {
    let ids: Vec<_> = (1..=urls.as_slice().len()).map(|number| format!("rm{number}")).collect();
    let mut settings: Vec<(String, String)> = [
        ("yarn.http.policy", if urls.get_current_url().starts_with("https:") { "HTTPS_ONLY" } else { "HTTP_ONLY" }),
        ("yarn.resourcemanager.ha.enabled", &(ids.len() > 1).to_string()),
        ("yarn.resourcemanager.ha.rm-ids", &ids.join(",")),
        // A daemon restarts in a second or less, and Hadoop's defaults are 30 s and 10 s.
        ("yarn.resourcemanager.connect.retry-interval.ms", "250"),
        ("yarn.client.nodemanager-connect.retry-interval-ms", "250"),
        // Hadoop would wait 200 ms to poll for acceptance, but an app is accepted as soon as the call returns.
        ("yarn.client.application-client-protocol.poll-interval-ms", "10"),
    ]
    .map(|(name, value)| (name.into(), value.into()))
    .into();
    let suffixes = ids.iter().map(|id| format!(".{id}"));
    for (url, suffix) in urls.as_slice().iter().zip(suffixes).chain([(&urls.as_slice()[0], String::new())]) {
        for name in ["address", "scheduler.address", "webapp.address", "webapp.https.address"] {
            settings.push((format!("yarn.resourcemanager.{name}{suffix}"), NodeId::from_url(url).format_address()));
        }
    }
    settings
}

fn find_on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(program)).find(|path| path.is_file())
}

fn capture_stdout(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}

fn find_spark_jars() -> Option<String> {
    let pyspark_locator_script =
        "import importlib.util as u; print(u.find_spec('pyspark').submodule_search_locations[0])";
    let home = env::var("SPARK_HOME")
        .ok()
        .or_else(|| capture_stdout(Command::new("python3").args(["-c", pyspark_locator_script])))?;
    Some(format!("{home}/jars/*"))
}

fn build_spark_settings() -> String {
    let jars = find_spark_jars()
        .map(|jars| format!("# Every node must have Spark at this path.\nspark.yarn.jars local:{jars}\n"));
    format!("{SPARK_SETTINGS}{}", jars.unwrap_or_default())
}

/// `hadoop classpath` begins with `HADOOP_CONF_DIR`, and the site's own would hide the generated settings.
fn find_class_path(conf_directory: &Path) -> Option<String> {
    let get_hadoop_class_path = || {
        let mut hadoop = Command::new(Path::new(&env::var_os("HADOOP_HOME")?).join("bin/hadoop"));
        capture_stdout(hadoop.arg("classpath").env("HADOOP_CONF_DIR", conf_directory).env_remove("YARN_CONF_DIR"))
    };
    get_hadoop_class_path().or_else(find_spark_jars)
}

/// Writes the settings and the user's token to `directory`, and returns the variables that select them.
/// `resource_names` are the cluster's named resources.
pub fn write_client_settings(
    directory: &Path,
    connection_config: &ConnectionConfig,
    resource_names: &[Name],
) -> io::Result<Vec<(&'static str, String)>> {
    fs::create_dir_all(directory)?;
    let directory = directory.canonicalize()?;
    // Spark copies all of `conf` to every container, so the token file is outside it.
    let [conf_directory, bin_directory, token_file] = ["conf", "bin", "token"].map(|name| directory.join(name));
    fs::create_dir_all(&conf_directory)?;
    write_conf_directory(&conf_directory, &connection_config.url, resource_names)?;

    // Hadoop picks a token by the address that it has resolved.
    let mut addresses = Vec::new();
    for url in connection_config.url.as_slice() {
        addresses.extend(NodeId::from_url(url).format_address().to_socket_addrs()?.map(|address| address.to_string()));
    }
    let mut credentials = Credentials::default();
    credentials.add_token(Token::from_heddle_token(
        connection_config.token.expose(),
        USER_TOKEN_KIND,
        &addresses.join(","),
    ));
    write_private_file(&token_file, credentials.to_bytes()).map_err(io::Error::other)?;

    let mut variables = vec![
        ("HADOOP_CONF_DIR", conf_directory.display().to_string()),
        ("HADOOP_TOKEN_FILE_LOCATION", token_file.display().to_string()),
    ];
    variables.extend(env::var_os("YARN_CONF_DIR").map(|_| ("YARN_CONF_DIR", conf_directory.display().to_string())));
    fs::write(directory.join("spark.conf"), build_spark_settings())?;
    variables.extend(find_class_path(&conf_directory).map(|path| ("HADOOP_CLASSPATH", path)));
    if find_on_path("yarn").is_none_or(|yarn_path| yarn_path.starts_with(&bin_directory)) {
        fs::create_dir_all(&bin_directory)?;
        fs::write(bin_directory.join("yarn"), YARN_SCRIPT)?;
        fs::set_permissions(bin_directory.join("yarn"), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        variables.push(("PATH", format!("{}:{}", bin_directory.display(), env::var("PATH").unwrap_or_default())));
    }
    Ok(variables)
}
