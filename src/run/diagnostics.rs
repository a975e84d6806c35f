//! The diagnostics that `heddle run` prints about its executors, and its exit code.

use std::collections::BTreeSet;

use heddle_am_client::Executor;
use heddle_protocol::{AppId, FileTotals, LossKind, LossReason, Name};

use crate::print;

/// Failures beyond this count are counted, not listed. The same limit applies to each other kind of diagnostic.
const MAX_LISTED_COUNT: usize = 10;

#[derive(Default)]
pub struct RunDiagnostics {
    /// The caller's directory, if the executors prefer it.
    pub directory: Option<String>,
    pub has_input: bool,
    pub first_exit_code: Option<u8>,
    pub outputs: FileTotals,
    pub log_files: FileTotals,
    failure_count: usize,
    file_error_count: usize,
    /// The nodes for which a warning has been printed.
    warned_nodes: BTreeSet<Name>,
}

impl RunDiagnostics {
    /// Returns what to print after the executor's output.
    pub fn record_end(&mut self, executor: &Executor, reason: &LossReason) -> Vec<String> {
        let mut lines = Vec::new();
        if !reason.kind.is_intended() {
            self.failure_count += 1;
            self.first_exit_code = self.first_exit_code.or(choose_exit_code(reason));
            let describe_failure = || format!("{} ended as {reason} ({})", executor.slot, executor.id);
            lines.extend((self.failure_count <= MAX_LISTED_COUNT).then(describe_failure));
        }
        let node = &reason.node;
        let node_warning = match (&reason.artifacts, &self.directory) {
            (Some(artifacts), Some(directory)) if artifacts.is_directory_replaced => Some(format!(
                "{node} cannot enter {directory}, so executors there ran in work directories of their own"
            )),
            (None, _) if reason.output_bytes.is_some() => Some(format!(
                "{node} or the AM's node runs Heddle 0.1, so executors there {}had no TMPDIR, umask or limits of yours, \
                 and the files in their work directories were not kept",
                if self.has_input { "were given no input, " } else { "" }
            )),
            _ => None,
        };
        lines.extend(
            node_warning
                .filter(|_| self.warned_nodes.len() < MAX_LISTED_COUNT && self.warned_nodes.insert(node.clone())),
        );
        if let Some(artifacts) = &reason.artifacts {
            self.outputs += artifacts.outputs;
            self.log_files += artifacts.log_files;
            self.file_error_count += usize::from(artifacts.file_error.is_some());
            let file_error = artifacts.file_error.as_ref().filter(|_| self.file_error_count <= MAX_LISTED_COUNT);
            lines.extend(file_error.map(|error| format!("{}: {error}", executor.slot)));
        }
        lines
    }

    pub fn print_failure_count(&self, app: AppId) {
        if self.failure_count > MAX_LISTED_COUNT {
            print::print_progress(format_args!(
                "{} executors failed; `heddle why {app}` sums them up",
                self.failure_count
            ));
        }
    }
}

/// Follows the exit codes of shells and `timeout`. Returns `None` for a loss after which the executor is usually
/// replaced.
fn choose_exit_code(reason: &LossReason) -> Option<u8> {
    match reason.kind {
        LossKind::Exited => reason.exit_code.map(|code| code as u8),
        LossKind::Signaled => reason.signal.map(|signal| 128 + signal as u8),
        LossKind::OutOfMemory => Some(137),
        LossKind::TimedOut => Some(124),
        LossKind::LaunchFailed if reason.caused_by_app => Some(127),
        LossKind::Killed | LossKind::NodeLost => Some(1),
        _ => reason.caused_by_app.then_some(1),
    }
}
