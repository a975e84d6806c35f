//! Why a container did not start, and whether the app or the node caused it. A failure that a user can cause is never
//! attributed to the node, because node failures affect all users.

use std::{fmt::Display, io};

use heddle_protocol::LossKind;
use rustix::io::Errno;

use super::process::launcher::{EXISTS_IN_DIRECTORY_MARKER, PROGRAM_EXISTS_MARKER, SpawnError, SpawnStep};
use crate::localization::messages::is_disk_failure;

const MAX_QUOTED_LENGTH: usize = 200;

pub struct LaunchError {
    pub kind: LossKind,
    pub message: String,
    pub caused_by_app: bool,
    pub step: Option<SpawnStep>,
}

fn truncate_text(text: &str) -> String {
    text.chars().take(MAX_QUOTED_LENGTH).collect()
}

/// `diagnostics` is what the child wrote to its stderr after exec failed with `ENOENT`.
fn explain_missing_program(program: &str, diagnostics: &[u8]) -> String {
    let (first_line, marker) = match diagnostics.split_first() {
        Some((marker, file_prefix)) => {
            (file_prefix.split(|byte| *byte == b'\n').next().unwrap_or_default(), Some(*marker))
        }
        None => (&[][..], None),
    };
    match (marker, first_line.strip_prefix(b"#!").map(String::from_utf8_lossy)) {
        (Some(PROGRAM_EXISTS_MARKER), Some(line)) if line.ends_with('\r') => {
            "its #! line ends with a carriage return; convert its CRLF line endings to LF, as dos2unix does".into()
        }
        (Some(PROGRAM_EXISTS_MARKER), Some(line)) => {
            let interpreter = line.split_whitespace().next().unwrap_or_default();
            format!("its #! line names the interpreter {interpreter:?}, which this node does not have")
        }
        (Some(PROGRAM_EXISTS_MARKER), None) => {
            "it exists, but its dynamic loader does not; it was built for another C library or machine".into()
        }
        (Some(EXISTS_IN_DIRECTORY_MARKER), _) => {
            format!("it is not on PATH, but the working directory has it; write \"./{program}\"")
        }
        _ => "no such program; check its name and PATH".into(),
    }
}

impl LaunchError {
    pub fn new(kind: LossKind, message: String, caused_by_app: bool) -> Self {
        Self { kind, message, caused_by_app, step: None }
    }

    pub fn from_node_error(action: impl Display, cause: impl Display) -> Self {
        Self::new(LossKind::LaunchFailed, format!("the node cannot {action}: {cause}"), false)
    }

    /// The user can change the cache entry and choose the names, so only a disk failure is attributed to the node.
    pub fn from_copy_error(error: &io::Error) -> Self {
        Self::new(LossKind::LocalizationFailed, format!("cannot copy its files: {error}"), !is_disk_failure(error))
    }

    pub fn from_launcher(
        SpawnError { step, errno }: SpawnError,
        program: &str,
        directory: &str,
        diagnostics: &[u8],
    ) -> Self {
        let (cause, program) = (io::Error::from(errno), truncate_text(program));
        let build_app_error = |message| Self { step: Some(step), ..Self::new(LossKind::LaunchFailed, message, true) };
        let build_program_error = |remedy: &str| build_app_error(format!("cannot run {program:?}: {remedy}"));
        let action = match (step, errno) {
            (SpawnStep::Exec, Errno::NOENT) => {
                return build_program_error(&explain_missing_program(&program, diagnostics));
            }
            (SpawnStep::Exec, Errno::ACCESS) => {
                return build_program_error("permission denied; check that it is a file that this account may execute");
            }
            (SpawnStep::Exec, Errno::NOEXEC) => {
                return build_program_error(
                    "it is not a program for this machine; a script needs a #! line at its first byte",
                );
            }
            (SpawnStep::Exec, Errno::NOMEM | Errno::AGAIN | Errno::MFILE) => {
                return build_program_error(&format!("{cause}; raise its memory or its `ulimit` settings"));
            }
            (SpawnStep::Exec, Errno::NFILE) => "load the program",
            (SpawnStep::Exec, _) => return build_program_error(&cause.to_string()),
            (SpawnStep::EnterUserDirectory, _) => {
                return build_app_error(format!("cannot enter working_dir {:?}: {cause}", truncate_text(directory)));
            }
            (SpawnStep::Fork | SpawnStep::Redirect, _) => "start a process",
            (SpawnStep::JoinCgroup, _) => "put a process in its cgroup",
            (SpawnStep::EnterManagedDirectory, _) => "enter the work directory",
            (SpawnStep::Mount, _) => "mount its files",
            (SpawnStep::SwitchAccount, _) => "switch to the user's account",
        };
        Self { step: Some(step), ..Self::from_node_error(action, cause) }
    }
}
