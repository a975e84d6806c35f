//! A private PostgreSQL server on loopback.

use std::{
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};

pub struct Postgres {
    dir: tempfile::TempDir,
    port: u16,
}

impl Postgres {
    pub fn start_server() -> Self {
        let dir = tempfile::tempdir().expect("a temporary directory");
        std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o777)).expect("the directory is writable");
        let port = std::net::TcpListener::bind("127.0.0.1:0")
            .and_then(|socket| socket.local_addr())
            .expect("a free port")
            .port();
        let server = Self { dir, port };
        server.run_program("initdb", &["--pgdata=data", "--username=heddle", "--auth=trust", "--no-sync"]);
        server.resume_server();
        server
    }

    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn get_url(&self) -> String {
        format!("postgres://heddle@{}/postgres", self.get_address())
    }

    pub fn resume_server(&self) {
        let options = format!("--options=-p {} -h 127.0.0.1 -k ''", self.port);
        self.run_program("pg_ctl", &["--pgdata=data", "--log=log", "--wait", &options, "start"]);
    }

    pub fn stop_server(&self) {
        _ = self.build_command("pg_ctl").args(["--pgdata=data", "--mode=immediate", "--wait", "stop"]).output();
    }

    /// Runs one of PostgreSQL's programs in the server's directory.
    pub fn run_program(&self, program: &str, args: &[&str]) {
        let output = self.build_command(program).args(args).output().expect("the program starts");
        assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    }

    fn build_command(&self, program: &str) -> Command {
        let bin_directory = std::env::var_os("POSTGRES_BIN").expect("run this through tests/postgres/run");
        let mut command = Command::new(Path::new(&bin_directory).join(program));
        command.current_dir(&self.dir).stdin(Stdio::null());
        // The server refuses to run as root.
        if rustix::process::geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop_server();
    }
}
