//! Recovers from a supervisor that died while it had containers.
//!
//! The new supervisor is not their parent, so it cannot get their exit status or capture their output. It kills them,
//! collects their files, and only then reports them as lost. Their processes are also found without the journal,
//! because that may be corrupt.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use heddle_protocol::{LossKind, LossReason};
use heddle_transport::read_wall_time;
use rustix::process::Signal;

use super::{
    journal::{self, Record, Retention},
    process::{cgroup, launcher::SUBREAPER_NAME},
    work_directory::{
        collection::ArtifactCollector,
        container_directory::{ContainerDirectory, get_external_temp_prefix},
    },
};
use crate::{
    os::processes::{ProcessId, list_descendants, signal_processes},
    storage::{paths::NodePaths, removal::remove_tree},
};

pub struct RecoveryResult {
    /// The containers whose exits are still to be reported.
    pub records: Vec<Record>,
    /// False if a container may have started without being in `records`.
    pub is_complete: bool,
}

/// Returns the subreapers that were forked by a supervisor with the same directory and role as this one.
fn find_orphaned_subreapers() -> Vec<ProcessId> {
    let parse_identity = |arguments: Vec<OsString>| {
        let directory = arguments.iter().skip_while(|argument| *argument != "--dir").nth(1)?;
        Some((Path::new(directory).canonicalize().ok()?, arguments.iter().any(|argument| argument == "--secondary")))
    };
    let (own_identity, own_uid) = (parse_identity(std::env::args_os().collect()), rustix::process::geteuid().as_raw());
    let is_own_subreaper = |process: &procfs::process::Process| {
        process.uid().is_ok_and(|uid| uid == own_uid)
            && process.stat().is_ok_and(|stat| stat.comm.as_bytes() == SUBREAPER_NAME.to_bytes())
            && process.cmdline().is_ok_and(|command_line| {
                parse_identity(command_line.into_iter().map(Into::into).collect()) == own_identity
            })
    };
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes.filter(is_own_subreaper).filter_map(|process| ProcessId::from_pid(process.pid)).collect()
}

async fn kill_orphaned_processes(cgroup_roots: &[PathBuf], subreapers: &[ProcessId]) {
    loop {
        let subreaper_descendants = subreapers
            .iter()
            .filter(|subreaper| subreaper.is_alive())
            .flat_map(|subreaper| list_descendants(subreaper.pid));
        let orphaned_pids: Vec<_> = cgroup_roots
            .iter()
            .flat_map(|root| cgroup::list_members_recursively(root))
            .chain(subreaper_descendants)
            .collect();
        // A subreaper exits once its last child has exited.
        if orphaned_pids.is_empty() && !subreapers.iter().any(|subreaper| subreaper.is_alive()) {
            return cgroup_roots.iter().for_each(|root| cgroup::remove_cgroup_tree(root));
        }
        signal_processes(&orphaned_pids, Signal::KILL);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// `is_first_start` says that no supervisor has used this directory.
pub async fn recover_containers(paths: &NodePaths, is_first_start: bool) -> io::Result<RecoveryResult> {
    let (header, mut records) = journal::read_journal(&paths.get_journal_path())?;
    let is_complete = is_first_start || header.is_some();
    let has_rebooted = header.as_ref().is_some_and(|header| header.boot_id != journal::read_boot_id());
    let is_live = |record: &&mut Record| record.report.ended.is_none();
    if !has_rebooted && !is_first_start {
        let mut cgroup_roots = header.map(|header| header.cgroup_roots).unwrap_or_default();
        cgroup_roots.extend(cgroup::locate_roots(&cgroup::get_root_name(paths)));
        let recorded_subreapers = records.iter_mut().filter(is_live).filter_map(|record| record.subreaper);
        kill_orphaned_processes(
            &cgroup_roots,
            &recorded_subreapers.chain(find_orphaned_subreapers()).collect::<Vec<_>>(),
        )
        .await;
    }
    let message = match has_rebooted {
        true => "its node's machine restarted",
        false => "its node's supervisor died, so its remaining processes were killed",
    };
    for record in records.iter_mut().filter(is_live) {
        let collector = record.report.directory.take().map(|name| ArtifactCollector {
            paths: paths.clone(),
            id: record.report.id,
            directory: ContainerDirectory::from_name(paths, name),
            identity: None,
            localized_files: Default::default(),
            output_patterns: (record.retention == Retention::Discard).then(Vec::new),
            preserve_files: record.retention == Retention::Preserve,
            min_free_disk: Default::default(),
            user_directory: None,
        });
        let collector = collector.filter(|collector| collector.directory.root().exists());
        let artifacts = collector.map(|collector| Box::new(collector.collect_files()));
        let reason = LossReason::new(LossKind::NodeLost, message, record.node.clone(), read_wall_time());
        record.report.ended = Some(LossReason { artifacts, ..reason });
    }
    let list_paths =
        |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut stale_paths: Vec<_> =
        [paths.get_work_root(), paths.get_cache_directory()].into_iter().flat_map(list_paths).collect();
    if !is_first_start {
        let prefix = get_external_temp_prefix(paths);
        stale_paths.extend(list_paths("/tmp".into()).filter(|path| path.to_string_lossy().starts_with(&prefix)));
    }
    tokio::task::spawn_blocking(move || stale_paths.into_iter().for_each(|path| _ = remove_tree(&path)));
    Ok(RecoveryResult { records, is_complete })
}
