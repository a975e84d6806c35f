//! Starts test clusters, sends them requests, and stops all their processes afterwards.
#![allow(dead_code, unused_imports, reason = "each test binary uses a part of it")]

mod proxy;
mod released;
mod rest;
mod storage;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::{Duration, Instant},
};

pub use heddle_am_client::{
    AppId, AppSpec, Bytes, Client, Cpus, Driver, Event, ExecutorGroup, LossKind, Resources, Restart,
};
use heddle_am_client::{Overrides, Settings};
pub use heddle_protocol::{App, AppState, Container, ContainerState, HumanDuration, NodeState, Role};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
use tokio::process::{Child, Command};

#[allow(unused_imports, reason = "each test binary uses a part of it")]
pub use self::{
    proxy::LossyProxy,
    released::assert_extends,
    rest::{RawAm, RestClient},
    storage::list_files,
};

pub const HEDDLE_BINARY: &str = match option_env!("HEDDLE_UNDER_TEST") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_heddle"),
};
/// Far longer than any operation takes, so that only a hang reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value.
pub async fn wait_for_value<T>(description: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start_time = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(start_time.elapsed() < TEST_TIMEOUT, "timed out waiting for {description}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || condition().await.then_some(())).await;
}

pub async fn run_with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, future).await.expect("the future timed out")
}

pub fn send_signal(pid: u32, signal: Signal) {
    _ = rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal);
}

pub fn get_process_state(pid: u32) -> Option<char> {
    Some(procfs::process::Process::new(pid as i32).ok()?.stat().ok()?.state)
}

pub fn is_alive(pid: u32) -> bool {
    get_process_state(pid).is_some_and(|state| state != 'Z')
}

/// Returns a non-root account that a node can switch to.
pub fn get_unprivileged_account() -> String {
    if is_root() { "nobody".into() } else { heddle_transport::get_process_account().to_string() }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn read_lines(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap_or_default().lines().map(String::from).collect()
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, substrings: &[&str]) {
    for substring in substrings {
        assert!(text.as_ref().contains(substring), "{substring:?} is not in {:?}", text.as_ref());
    }
}

/// Builds a group of `count` small executors that run `script`. `$T` is `dir`, the directory for the test's files.
pub fn build_script_group(dir: &Path, count: u32, script: &str) -> ExecutorGroup {
    let env = [("T".into(), dir.to_str().unwrap().into())].into();
    ExecutorGroup {
        env,
        resources: Resources::new(Cpus(100), Bytes::mib(64)),
        ..ExecutorGroup::new(count, ["sh", "-c", script])
    }
}

/// Appends its index to `$T/ran`, and exits once `$T/go` exists.
pub const GATED_SCRIPT: &str = "echo $HEDDLE_INDEX >> $T/ran; until [ -e $T/go ]; do sleep 0.05; done";

pub struct Cluster {
    dir: tempfile::TempDir,
    /// By name: the command line, and the process if it runs.
    daemons: BTreeMap<String, (Vec<String>, Option<Child>)>,
    /// Runs every command as this user and group id.
    pub account: Option<u32>,
    /// Variables for every command.
    pub env: Vec<(String, String)>,
    /// For daemons by name: the command that starts the binary, such as `ip netns exec`.
    pub wrappers: BTreeMap<String, Vec<String>>,
}

impl Cluster {
    /// With no daemon yet.
    pub fn empty() -> Self {
        let dir = tempfile::Builder::new().prefix("cluster-").tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        Self { dir, daemons: BTreeMap::new(), account: None, env: Vec::new(), wrappers: BTreeMap::new() }
    }

    /// A resource manager, `rm`, with no node.
    pub async fn start_without_nodes(options: &str) -> Self {
        let mut cluster = Self::empty();
        cluster.add_manager("rm", options).await;
        cluster
    }

    /// A resource manager, `rm`, and one node, `a`.
    pub async fn start_with_node(options: &str) -> Self {
        let mut cluster = Self::start_without_nodes(options).await;
        cluster.add_node("a", "").await;
        cluster
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub fn touch_file(&self, name: &str) {
        fs::write(self.get_path(name), "").unwrap();
    }

    pub fn build_script_group(&self, count: u32, body: &str) -> ExecutorGroup {
        build_script_group(self.dir(), count, body)
    }

    /// Builds a command that runs `program` in the test's directory, without the developer's environment.
    pub fn build_command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.dir()).env("T", self.dir());
        command
            .current_dir(self.dir())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command.envs(self.env.clone());
        if let Some(id) = self.account {
            command.uid(id).gid(id);
        }
        command
    }

    /// Runs a shell script in the test's directory, and returns its stdout.
    pub async fn run_shell(&self, script: &str) -> String {
        let output =
            run_with_timeout(self.build_command("sh").args(["-ec", script, HEDDLE_BINARY]).output()).await.unwrap();
        assert!(output.status.success(), "{script}: {}", decode_text(&output.stderr));
        decode_text(&output.stdout)
    }

    /// Copies the binary into the test's directory, replacing any earlier copy, and uses the copy from now on.
    pub async fn install_binary(&self) {
        // Through `cp`, since a file that this process holds open for writing could not be run.
        self.run_shell("cp \"$0\" new && mv new heddle").await;
    }

    pub fn get_binary_path(&self) -> PathBuf {
        let installed_path = self.get_path("heddle");
        if installed_path.exists() { installed_path } else { HEDDLE_BINARY.into() }
    }

    /// Builds a `heddle` command with the admin's settings.
    pub fn build_heddle_command(&self, args: &[&str]) -> Command {
        let mut command = self.build_command(self.get_binary_path());
        command.args(args).env("HEDDLE_CONFIG", self.get_path("rm/client.toml"));
        command
    }

    pub async fn run_heddle(&self, args: &[&str]) -> Output {
        run_with_timeout(self.build_heddle_command(args).output()).await.unwrap()
    }

    pub async fn run_expecting_success(&self, args: &[&str]) -> String {
        let output = self.run_heddle(args).await;
        assert!(output.status.success(), "{args:?}: {}", decode_text(&output.stderr));
        decode_text(&output.stdout)
    }

    /// Asserts that `heddle` fails with `args`, and returns its stderr.
    pub async fn run_expecting_failure(&self, args: &[&str]) -> String {
        let output = self.run_heddle(args).await;
        assert!(!output.status.success(), "{args:?} succeeded");
        decode_text(&output.stderr)
    }

    pub fn add_daemon(&mut self, name: &str, command_line: &str) {
        self.daemons.insert(name.into(), (command_line.split_whitespace().map(String::from).collect(), None));
        self.spawn_daemon(name);
    }

    pub fn spawn_daemon(&mut self, name: &str) {
        let log = fs::File::options().create(true).append(true).open(self.get_path(&format!("{name}.log"))).unwrap();
        let wrapper = self.wrappers.get(name).into_iter().flatten().map(PathBuf::from);
        let argv: Vec<_> = wrapper.chain([self.get_binary_path()]).collect();
        let mut command = self.build_command(&argv[0]);
        command.args(&argv[1..]);
        let daemon = self.daemons.get_mut(name).unwrap();
        daemon.1 = Some(command.args(&daemon.0).env("DAEMON_SECRET", "hidden").stderr(log).spawn().unwrap());
    }

    pub async fn add_manager(&mut self, name: &str, options: &str) {
        self.add_daemon(name, &format!("resourcemanager --dir {name} --port 0 {options}"));
        wait_until("client.toml", async || self.get_path(name).join("client.toml").exists()).await;
    }

    /// The node has 4 CPUs and 4 GiB unless `options` overrides them.
    pub async fn add_node(&mut self, name: &str, options: &str) {
        let defaults = [("--join", "rm/join-token"), ("--cpus", "4"), ("--memory", "4g"), ("--kill-grace", "500ms")];
        let defaults: String = defaults
            .iter()
            .filter(|(flag, _)| !options.contains(flag))
            .map(|(flag, value)| format!(" {flag} {value}"))
            .collect();
        self.add_daemon(name, &format!("nodemanager --dir {name} --name {name} {options} {defaults}"));
        self.wait_for_node_state(name, NodeState::Ready).await;
    }

    pub async fn wait_for_node_state(&self, name: &str, state: NodeState) {
        let client = self.create_client();
        let has_state = async || {
            client
                .list_nodes()
                .await
                .is_ok_and(|nodes| nodes.iter().any(|node| node.id.as_str() == name && node.state == state))
        };
        wait_until(&format!("{name} to be {state}"), has_state).await;
    }

    pub fn get_pid(&self, name: &str) -> u32 {
        self.daemons[name].1.as_ref().unwrap().id().unwrap()
    }

    pub fn read_log(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(&format!("{name}.log"))).unwrap()
    }

    pub async fn stop_daemon(&mut self, name: &str, stop_signal: Signal) -> std::process::ExitStatus {
        send_signal(self.get_pid(name), stop_signal);
        self.wait_for_exit(name).await
    }

    pub async fn wait_for_exit(&mut self, name: &str) -> std::process::ExitStatus {
        run_with_timeout(self.daemons.get_mut(name).unwrap().1.take().unwrap().wait()).await.unwrap()
    }

    pub async fn kill_daemon(&mut self, name: &str) {
        self.stop_daemon(name, Signal::KILL).await;
    }

    /// Spawns the daemon `name` again, and waits until the resource manager responds.
    pub async fn restart_daemon(&mut self, name: &str) {
        self.spawn_daemon(name);
        let client = self.create_client();
        wait_until("the resource manager", async || client.list_nodes().await.is_ok()).await;
    }

    pub fn load_settings(&self) -> Settings {
        Settings::load(Overrides { config: Some(self.get_path("rm/client.toml")), ..Overrides::default() }).unwrap()
    }

    pub fn create_client(&self) -> Client {
        Client::new(self.load_settings())
    }

    pub fn create_unmanaged_client(&self) -> Client {
        Client::new(Settings { unmanaged_am: true, ..self.load_settings() })
    }

    pub fn create_rest_client(&self) -> RestClient {
        let settings = self.load_settings();
        RestClient::with_ca_bundle(settings.url.get_current_url(), settings.token.expose(), settings.ca.as_ref())
    }

    pub async fn submit_group(&self, group: ExecutorGroup) -> AppId {
        self.submit_spec(AppSpec::new([group])).await
    }

    pub async fn submit_spec(&self, spec: AppSpec) -> AppId {
        self.create_client().submit_app(&spec).await.unwrap().app.id
    }

    pub async fn wait_for_app_end(&self, app: AppId) -> App {
        run_with_timeout(self.create_client().wait_for_end(app)).await.unwrap()
    }

    pub async fn assert_app_succeeds(&self, app: AppId) -> App {
        let app = self.wait_for_app_end(app).await;
        assert_eq!(app.state, AppState::Succeeded, "{}", app.diagnostics);
        app
    }

    /// Clears `usage`, which changes constantly, so that two snapshots can be compared.
    pub async fn list_containers(&self, app: AppId, role: Role) -> Vec<Container> {
        let containers = self.create_client().list_containers(app, None).await.unwrap().into_iter();
        containers
            .filter(|container| container.role == role)
            .map(|container| Container { usage: None, ..container })
            .collect()
    }

    /// Returns the latest usage samples of the executors of `app`.
    pub async fn list_usage(&self, app: AppId) -> Vec<heddle_protocol::Usage> {
        let containers = self.create_client().list_containers(app, None).await.unwrap().into_iter();
        containers
            .filter(|container| container.role == Role::Executor)
            .filter_map(|container| container.usage)
            .collect()
    }

    /// Waits until exactly `count` executors run.
    pub async fn wait_for_executors(&self, app: AppId, count: usize) -> Vec<Container> {
        wait_for_value(&format!("{count} executors"), async || {
            let mut executors = self.list_containers(app, Role::Executor).await;
            executors.retain(|executor| executor.state == ContainerState::Running);
            (executors.len() == count).then_some(executors)
        })
        .await
    }

    /// Returns the loss kinds of the executors of `app`, in grant order.
    pub async fn list_loss_kinds(&self, app: AppId) -> Vec<LossKind> {
        self.list_containers(app, Role::Executor)
            .await
            .into_iter()
            .filter_map(|executor| Some(executor.loss_reason?.kind))
            .collect()
    }

    /// Waits until `app` has a waiting reason of this `kind`, and returns its message.
    pub async fn wait_for_waiting_reason(&self, app: AppId, kind: &str) -> String {
        wait_for_value(kind, async || {
            let app = self.create_rest_client().get(&format!("/apps/{app}")).await.1;
            app["waiting"]
                .as_array()?
                .iter()
                .find(|reason| reason["kind"] == kind)
                .map(|reason| reason["message"].as_str().unwrap().to_owned())
        })
        .await
    }

    pub async fn wait_until_idle(&self) {
        let client = self.create_client();
        wait_until("zero usage", async || {
            client.list_nodes().await.unwrap().iter().all(|node| node.usage.is_zero() && node.live_containers == 0)
        })
        .await;
        assert!(client.list_queues().await.unwrap().iter().all(|queue| queue.usage.is_zero()));
    }

    /// Returns the supervisors whose `--dir` is within `subdirectory` of the test's directory.
    pub fn list_supervisor_pids(&self, subdirectory: &str) -> Vec<u32> {
        let is_cluster_supervisor = |argv: Vec<String>| {
            argv.len() > 3 && argv[1] == "supervisor" && Path::new(&argv[3]).starts_with(self.get_path(subdirectory))
        };
        let processes = procfs::process::all_processes()
            .unwrap()
            .flatten()
            .filter(|process| process.cmdline().is_ok_and(is_cluster_supervisor));
        // A subreaper has its supervisor's command line, but is not a session leader.
        processes
            .filter(|process| process.stat().is_ok_and(|stat| stat.session == stat.pid))
            .map(|process| process.pid as u32)
            .collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let pids: Vec<_> = self.daemons.values().filter_map(|daemon| daemon.1.as_ref()?.id()).collect();
        pids.iter().for_each(|pid| send_signal(*pid, Signal::KILL));
        let start_time = Instant::now();
        while start_time.elapsed() < TEST_TIMEOUT
            && (pids.iter().any(|pid| is_alive(*pid)) || !self.list_supervisor_pids("").is_empty())
        {
            // On SIGTERM, a supervisor stops its containers before it exits.
            self.list_supervisor_pids("")
                .into_iter()
                .for_each(|pid| _ = [Signal::TERM, Signal::CONT].map(|stop_signal| send_signal(pid, stop_signal)));
            std::thread::sleep(Duration::from_millis(10));
        }
        if std::thread::panicking() {
            self.daemons.keys().for_each(|name| eprintln!("--- {name}\n{}", self.read_log(name)));
        }
    }
}
