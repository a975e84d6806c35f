//! Real YARN and HDFS daemons. They have no authentication and use fixed ports, so the scripts that set
//! `HADOOP_DAEMON_JARS` run them in a separate network namespace.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
};

pub const YARN_URL: &str = "http://127.0.0.1:8088";
pub const NAME_NODE: &str = "127.0.0.1:8020";
const RESOURCE_MANAGER_CLASS: &str = "yarn.server.resourcemanager.ResourceManager";
const NAME_NODE_CLASS: &str = "hdfs.server.namenode.NameNode";

/// Its daemons are killed when it is dropped.
pub struct Hadoop {
    dir: tempfile::TempDir,
    pub daemons: Vec<Child>,
}

pub fn write_settings(file: &Path, settings: &[(&str, &str)]) {
    let format_property =
        |(name, value): &(&str, &str)| format!("<property><name>{name}</name><value>{value}</value></property>");
    let properties: String = settings.iter().map(format_property).collect();
    fs::write(file, format!("<configuration>{properties}</configuration>")).expect("the directory is writable");
}

/// Without `log4j.properties`, Hadoop would format every debug message.
pub fn disable_logging(conf: &Path) {
    fs::write(conf.join("log4j.properties"), "log4j.rootLogger=OFF").expect("the directory is writable");
}

/// Builds a `java` command whose class path is `directories` followed by Hadoop's jars.
pub fn build_java_command(directories: &[&Path]) -> Command {
    let jars = std::env::var("HADOOP_DAEMON_JARS").expect("run this through its script, which installs Hadoop");
    let class_path_prefix: String = directories.iter().map(|directory| format!("{}:", directory.display())).collect();
    let mut java = Command::new("java");
    java.args(["--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp", &format!("{class_path_prefix}{jars}/*")]);
    java
}

impl Hadoop {
    fn new(site: &str, settings: &[(&str, &str)]) -> Self {
        let hadoop =
            Self { dir: tempfile::tempdir().expect("a temporary directory can be created"), daemons: Vec::new() };
        fs::create_dir(hadoop.get_conf_directory()).expect("the directory is writable");
        let scratch = hadoop.dir.path().join("tmp").display().to_string();
        write_settings(&hadoop.get_conf_directory().join("core-site.xml"), &[("hadoop.tmp.dir", &scratch)]);
        write_settings(&hadoop.get_conf_directory().join(site), settings);
        disable_logging(&hadoop.get_conf_directory());
        hadoop
    }

    pub fn get_conf_directory(&self) -> PathBuf {
        self.dir.path().join("conf")
    }

    fn build_daemon_command(&self, class: &str, options: &[&str]) -> Command {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir.path().join("log"))
            .expect("the directory is writable");
        let mut java = build_java_command(&[&self.get_conf_directory()]);
        java.args(options).arg(format!("-Dyarn.log.dir={}", self.dir.path().join("logs").display()));
        java.arg(format!("org.apache.hadoop.{class}")).current_dir(&self.dir);
        java.stdout(log.try_clone().expect("a file descriptor is available")).stderr(log);
        java
    }

    fn spawn_daemon(&mut self, class: &str, options: &[&str]) {
        self.daemons.push(self.build_daemon_command(class, options).spawn().expect("Java is installed"));
    }

    /// A resource manager with one queue. It is not ready yet.
    pub fn start_yarn(settings: &[(&str, &str)], queue_settings: &[(&str, &str)], jvm_options: &[&str]) -> Self {
        let base_settings = [
            ("yarn.resourcemanager.hostname", "127.0.0.1"),
            ("yarn.nodemanager.hostname", "127.0.0.1"),
            ("yarn.nodemanager.vmem-check-enabled", "false"),
            ("yarn.nodemanager.disk-health-checker.enable", "false"),
        ];
        let mut yarn = Self::new("yarn-site.xml", &[&base_settings, settings].concat());
        let queue = [
            ("yarn.scheduler.capacity.root.queues", "default"),
            ("yarn.scheduler.capacity.root.default.capacity", "100"),
            ("yarn.scheduler.capacity.maximum-am-resource-percent", "1"),
        ];
        write_settings(&yarn.get_conf_directory().join("capacity-scheduler.xml"), &[&queue, queue_settings].concat());
        yarn.spawn_daemon(RESOURCE_MANAGER_CLASS, jvm_options);
        yarn
    }

    #[must_use]
    pub fn with_node(mut self, jvm_options: &[&str]) -> Self {
        self.spawn_daemon("yarn.server.nodemanager.NodeManager", jvm_options);
        self
    }

    /// A name node and a data node. They are not ready yet.
    pub fn start_hdfs() -> Self {
        let address = format!("hdfs://{NAME_NODE}");
        let mut hdfs = Self::new("hdfs-site.xml", &[("fs.defaultFS", &address), ("dfs.replication", "1")]);
        assert!(
            hdfs.build_daemon_command(NAME_NODE_CLASS, &[])
                .arg("-format")
                .status()
                .is_ok_and(|status| status.success())
        );
        hdfs.spawn_daemon(NAME_NODE_CLASS, &[]);
        hdfs.spawn_daemon("hdfs.server.datanode.DataNode", &[]);
        hdfs
    }
}

impl Drop for Hadoop {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            _ = (daemon.kill(), daemon.wait());
        }
    }
}
