//! The bash script that runs a launch context's command.

use std::{
    collections::BTreeSet,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use heddle_protocol::Env;

/// What `<ADD_OPENS>` stands for from Java 17 on. Older JVMs do not need these options, and Java 8 refuses them.
const JAVA_17_OPTIONS: &str = "--add-opens=java.base/java.lang=ALL-UNNAMED \
    --add-exports=java.base/sun.net.dns=ALL-UNNAMED --add-exports=java.base/sun.net.util=ALL-UNNAMED";
/// The shell variable that [`build_java_probe`] sets.
const JAVA_OPTIONS_REFERENCE: &str = "${heddle_java_options}";
/// Keeps the arguments of one `chmod` within the kernel's limit.
const MAX_CHMOD_PATH_COUNT: usize = 256;

/// The values of the placeholders that YARN replaces in commands and variables.
pub(super) struct Placeholders {
    log_directory: String,
}

impl Placeholders {
    pub fn new(log_directory: &Path) -> Self {
        Self { log_directory: log_directory.to_string_lossy().into() }
    }

    pub fn expand_placeholders(&self, text: &str) -> String {
        [
            ("<LOG_DIR>", &*self.log_directory),
            ("<CPS>", ":"),
            ("{{", "$"),
            ("}}", ""),
            ("<ADD_OPENS>", JAVA_OPTIONS_REFERENCE),
        ]
        .into_iter()
        .fold(text.to_owned(), |text, (placeholder, value)| text.replace(placeholder, value))
    }
}

/// Returns `path` as one shell word.
fn quote_path(path: &Path) -> Vec<u8> {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b'\'').collect();
    [b"'", &parts.join(&b"'\\''"[..])[..], b"'"].concat()
}

/// The commands that set the value of `<ADD_OPENS>`, if `script` uses it. The user can choose `java_home`, so the
/// container reads it and the supervisor does not.
///
/// From the `release` file, which only some builds of Java 8 lack. Java 8 calls itself 1.8.
pub(super) fn build_java_probe(script: &str, java_home: Option<&Path>) -> Vec<u8> {
    let Some(java_home) = java_home.filter(|_| script.contains(JAVA_OPTIONS_REFERENCE)) else { return Vec::new() };
    let check_version = format!(
        r#" || true
if [[ $heddle_java_release =~ (^|$'\n')JAVA_VERSION=\"?([1-9][0-9]*) ]] && ((BASH_REMATCH[2] >= 17)); then
  heddle_java_options='{JAVA_17_OPTIONS}'
fi
"#
    );
    let release_file = quote_path(&java_home.join("release"));
    [b"read -r -d '' heddle_java_release 2>/dev/null <", &release_file[..], check_version.as_bytes()].concat()
}

/// The commands that make `programs` executable and link `jars`. Both change localized files, which may be overlays
/// that only the container sees.
pub(super) fn build_file_commands(work_directory: &Path, programs: &[PathBuf], jars: &[(String, String)]) -> Vec<u8> {
    let mut commands = Vec::new();
    for paths in programs.chunks(MAX_CHMOD_PATH_COUNT) {
        let words = paths.iter().map(|path| quote_path(path)).collect::<Vec<_>>().join(&b' ');
        commands.extend([b"chmod u+x -- ", &words[..], b" 2>/dev/null || true\n"].concat());
    }
    for (whole_jar, link) in jars {
        let words = [quote_path(&work_directory.join(whole_jar)), quote_path(Path::new(link))].join(&b' ');
        commands.extend([b"ln -sT -- ", &words[..], b"\n"].concat());
    }
    commands
}

/// For a node that keeps no log directory: copies to stdout the text logs that the command names, until it has exited.
pub(super) fn build_log_follower(command: &str) -> String {
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let names = command.split("<LOG_DIR>/").skip(1).filter_map(|rest| rest.split(|c| !is_name_character(c)).next());
    let log_names: BTreeSet<_> =
        names.filter(|name| !["", "stdout", "stderr"].contains(name) && !name.ends_with(".hprof")).collect();
    match Vec::from_iter(log_names).join(" ") {
        names if names.is_empty() => names,
        names => format!(
            "(trap '' TERM; cd \"$LOG_DIRS\"; exec tail -v -n +1 -F -s 0.1 --pid=$$ -- {names} 2>/dev/null) &\n"
        ),
    }
}

/// Clients escape their values for exactly these two passes through a shell.
pub(super) fn build_script(env: &Env, command: &str) -> String {
    let exports: String =
        sort_by_dependency(env).into_iter().map(|name| format!("export {name}=\"{}\"\n", env[name])).collect();
    format!("{exports}exec /bin/bash -c \"{command}\"")
}

/// Each variable comes after those that its value names.
fn sort_by_dependency(env: &Env) -> Vec<&str> {
    let (mut ordered, mut seen) = (Vec::new(), BTreeSet::new());
    let mut pending: Vec<_> = env.keys().rev().map(|name| (name.as_str(), false)).collect();
    while let Some((name, is_ready)) = pending.pop() {
        if is_ready {
            ordered.push(name);
        } else if seen.insert(name) {
            pending.push((name, true));
            let named = env[name].split('$').skip(1).filter_map(|rest| {
                rest.trim_start_matches('{').split(|c: char| !c.is_alphanumeric() && c != '_').next()
            });
            pending.extend(named.filter(|name| env.contains_key(*name)).map(|name| (name, false)));
        }
    }
    ordered
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, process::Command};

    use super::*;

    #[test]
    fn values_are_expanded_in_order_of_use() {
        let placeholders = Placeholders::new(Path::new("/l"));
        let env: Env = [("A", "{{C}}<CPS>a"), ("B", "b"), ("C", "${B}c"), ("PATH", "$PATH:/x")]
            .map(|(name, value)| (name.into(), placeholders.expand_placeholders(value)))
            .into();
        let script = build_script(&env, &placeholders.expand_placeholders("echo {{A}} <LOG_DIR> '\\$A'"));
        let output = Command::new("bash").args(["-ec", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "bc:a /l $A\n");
    }

    fn run_script(directory: &Path, script: &[u8]) -> String {
        let mut shell = Command::new("bash");
        let output = shell.arg("-ec").arg(std::ffi::OsStr::from_bytes(script)).current_dir(directory).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn add_opens_is_blank_without_a_release_file() {
        let java_home = tempfile::tempdir().unwrap();
        let script = format!("echo {JAVA_OPTIONS_REFERENCE}");
        let probe = build_java_probe(&script, Some(java_home.path()));
        assert_eq!(run_script(java_home.path(), &[probe, script.into_bytes()].concat()), "\n");
    }

    #[test]
    fn file_commands_take_names_literally() {
        let (directory, name) = (tempfile::tempdir().unwrap(), "-it's $HOME\n*");
        fs::write(directory.path().join(name), "content").unwrap();
        let commands =
            build_file_commands(directory.path(), &[name.into(), "absent".into()], &[(name.into(), "a link".into())]);
        run_script(directory.path(), &commands);
        assert_eq!(fs::metadata(directory.path().join("a link")).unwrap().permissions().mode() & 0o100, 0o100);
    }

    #[test]
    fn add_opens_is_blank_before_java_17() {
        let java_home = tempfile::tempdir().unwrap();
        for (version, option_count) in [("1.8.0_402", 0), ("11.0.22", 0), ("17.0.15", 3), ("21", 3), ("25-ea", 3)] {
            fs::write(java_home.path().join("release"), format!("IMPLEMENTOR=\"x\"\nJAVA_VERSION=\"{version}\"\n"))
                .unwrap();
            let script =
                build_script(&Env::new(), &Placeholders::new(Path::new("/l")).expand_placeholders("echo <ADD_OPENS>"));
            let probe = build_java_probe(&script, Some(java_home.path()));
            let options = run_script(java_home.path(), &[probe, script.into_bytes()].concat());
            assert_eq!(options.split_whitespace().count(), option_count, "{version}");
        }
    }
}
