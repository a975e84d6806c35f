//! The supervisor's append-only record of its containers, as lines of JSON.
//!
//! A container is recorded before it starts. Appends are not synced: the journal only has to survive process crashes,
//! and after a reboot every missing container is reported as lost. The main thread never accesses the file, so a
//! stalled disk delays only launches.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
};

use heddle_protocol::{ContainerId, Name, node_stream::ContainerStatus};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::os::processes::ProcessId;

/// The journal is compacted once it has this many obsolete lines.
const MAX_OBSOLETE_LINE_COUNT: usize = 10_000;
/// In a burst, waking the writer for each line would cost more than writing it.
const BATCH_INTERVAL: std::time::Duration = std::time::Duration::from_millis(5);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum JournalLine {
    Header(Header),
    Container(Box<Record>),
    #[serde(rename = "forget")]
    Remove(Vec<ContainerId>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Header {
    pub boot_id: String,
    pub cgroup_roots: Vec<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub node: Name,
    pub report: ContainerStatus,
    /// The ancestor of all of the container's processes, where there are no cgroups.
    #[serde(rename = "shepherd")]
    pub subreaper: Option<ProcessId>,
    /// What to do with the container's work directory if the supervisor dies.
    #[serde(default)]
    pub retention: Retention,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retention {
    #[default]
    Discard,
    Keep,
    Preserve,
}

type Records = BTreeMap<ContainerId, Record>;

/// The open file, and the records that it is meant to hold.
struct JournalFile {
    path: PathBuf,
    header: Header,
    records: Records,
    /// The file and its length. None while it cannot be written.
    file: Option<(File, u64)>,
    line_count: usize,
}

enum WriterTask {
    Append(JournalLine),
    Repair,
    /// If the flag is true and there are no records, removes the file. Then signals completion.
    Close(bool, oneshot::Sender<()>),
}

pub struct Journal {
    /// Includes the containers that have not been written to the file yet.
    reports: BTreeMap<ContainerId, (Name, ContainerStatus)>,
    removed_ids: Vec<ContainerId>,
    writer: JournalWriter,
    tasks: mpsc::Sender<WriterTask>,
}

/// For the threads that launch containers.
#[derive(Clone)]
pub struct JournalWriter(Arc<Mutex<JournalFile>>);

pub fn read_boot_id() -> String {
    procfs::sys::kernel::random::boot_id().unwrap_or_default()
}

fn apply_line(records: &mut Records, line: JournalLine) {
    match line {
        JournalLine::Header(_) => {}
        JournalLine::Container(record) => _ = records.insert(record.report.id, *record),
        JournalLine::Remove(ids) => ids.iter().for_each(|id| _ = records.remove(id)),
    }
}

/// Reads a supervisor's records. A line torn by a crash is skipped. Without a header, records may be missing.
pub fn read_journal(path: &Path) -> io::Result<(Option<Header>, Vec<Record>)> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    let (mut header, mut records) = (None, BTreeMap::new());
    for line in bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
        match line {
            JournalLine::Header(parsed_header) => header = Some(parsed_header),
            other => apply_line(&mut records, other),
        }
    }
    Ok((header, records.into_values().collect()))
}

fn encode_line(line: &JournalLine) -> Vec<u8> {
    // The newline comes first, so that a torn line cannot corrupt the next one.
    let mut bytes = vec![b'\n'];
    serde_json::to_writer(&mut bytes, line).expect("records are plain data");
    bytes
}

impl JournalFile {
    fn rewrite_file(&mut self) -> io::Result<()> {
        let lines = self.records.values().map(|record| JournalLine::Container(Box::new(record.clone())));
        let bytes: Vec<u8> = [JournalLine::Header(self.header.clone())]
            .into_iter()
            .chain(lines)
            .flat_map(|line| encode_line(&line))
            .collect();
        let temp_path = self.path.with_extension("new");
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temp_path)?;
        file.write_all(&bytes)?;
        // The header must survive a power failure, or the reboot would not be detected.
        file.sync_data()?;
        fs::rename(temp_path, &self.path)?;
        (self.file, self.line_count) = (Some((file, bytes.len() as u64)), 0);
        Ok(())
    }

    fn append_line(&mut self, line: JournalLine) -> io::Result<()> {
        let bytes = encode_line(&line);
        apply_line(&mut self.records, line);
        let Some((file, length)) = &mut self.file else { return self.rewrite_file() };
        let result = file.write_all_at(&bytes, *length);
        (*length, self.line_count) = (*length + bytes.len() as u64, self.line_count + 1);
        result.inspect_err(|_| self.file = None)
    }

    /// Rewrites the file if it was deleted, truncated or unwritable, or is mostly obsolete.
    fn repair_file(&mut self) {
        let is_intact = |(file, length): &(File, u64)| {
            file.metadata().is_ok_and(|metadata| metadata.nlink() > 0 && metadata.len() == *length)
        };
        if !self.file.as_ref().is_some_and(is_intact)
            || self.line_count > MAX_OBSOLETE_LINE_COUNT + 2 * self.records.len()
        {
            _ = self.rewrite_file();
        }
    }
}

impl JournalWriter {
    fn lock_file(&self) -> MutexGuard<'_, JournalFile> {
        self.0.lock()
    }

    /// The container must not start unless this succeeds. It blocks on the disk.
    pub fn record_launch(&self, record: Record) -> io::Result<()> {
        self.lock_file().append_line(JournalLine::Container(Box::new(record)))
    }

    fn run_tasks(&self, tasks: mpsc::Receiver<WriterTask>) {
        while let Ok(first_task) = tasks.recv() {
            for task in [first_task].into_iter().chain(tasks.try_iter()) {
                let mut file = self.lock_file();
                match task {
                    // A failure leaves the record in memory, for the next repair.
                    WriterTask::Append(line) => _ = file.append_line(line),
                    WriterTask::Repair => file.repair_file(),
                    WriterTask::Close(should_remove, done_sender) => {
                        if should_remove && file.records.is_empty() {
                            _ = fs::remove_file(&file.path);
                        }
                        return drop(done_sender);
                    }
                }
            }
            std::thread::sleep(BATCH_INTERVAL);
        }
    }
}

impl Journal {
    /// It succeeds on a full disk too. Launches then fail until the file can be written.
    pub fn create(path: PathBuf, cgroup_roots: Vec<PathBuf>, ended_records: Vec<Record>) -> io::Result<Self> {
        let reports = ended_records
            .iter()
            .map(|record| (record.report.id, (record.node.clone(), record.report.clone())))
            .collect();
        let records = ended_records.into_iter().map(|record| (record.report.id, record)).collect();
        let header = Header { boot_id: read_boot_id(), cgroup_roots };
        let mut file = JournalFile { path, header, records, file: None, line_count: 0 };
        if let Err(error) = file.rewrite_file() {
            tracing::error!(%error, "cannot write the journal; nothing starts until that is possible");
        }
        let (writer, (tasks, queue)) = (JournalWriter(Arc::new(Mutex::new(file))), mpsc::channel());
        let thread_writer = writer.clone();
        std::thread::Builder::new().spawn(move || thread_writer.run_tasks(queue))?;
        Ok(Self { reports, removed_ids: Vec::new(), writer, tasks })
    }

    pub fn writer(&self) -> JournalWriter {
        self.writer.clone()
    }

    pub fn has_container(&self, id: ContainerId) -> bool {
        self.reports.contains_key(&id)
    }

    pub fn list_reports(&self) -> Vec<ContainerStatus> {
        self.reports.values().map(|(_, report)| report.clone()).collect()
    }

    pub fn add_container(&mut self, report: ContainerStatus, node: &Name) {
        self.reports.insert(report.id, (node.clone(), report));
    }

    /// Only a status that has an exit is written to the file.
    pub fn update_status(&mut self, report: ContainerStatus) {
        let Some((node, current_report)) = self.reports.get_mut(&report.id) else { return };
        if report.ended.is_some() {
            let record =
                Record { node: node.clone(), report: report.clone(), subreaper: None, retention: Retention::Discard };
            _ = self.tasks.send(WriterTask::Append(JournalLine::Container(Box::new(record))));
        }
        *current_report = report;
    }

    pub fn remove_record(&mut self, id: ContainerId) {
        if self.reports.get(&id).is_some_and(|(_, report)| report.ended.is_some()) {
            self.reports.remove(&id);
            self.removed_ids.push(id);
        }
    }

    /// A failure here only means that an exit may be reported twice.
    pub fn flush_removals(&mut self) {
        if !self.removed_ids.is_empty() {
            _ = self.tasks.send(WriterTask::Append(JournalLine::Remove(std::mem::take(&mut self.removed_ids))));
        }
    }

    pub fn request_repair(&self) {
        _ = self.tasks.send(WriterTask::Repair);
    }

    /// Resolves once all lines are written. If `should_remove` is set, a journal without records is deleted.
    pub fn close(&self, should_remove: bool) -> oneshot::Receiver<()> {
        let (done_sender, done_receiver) = oneshot::channel();
        _ = self.tasks.send(WriterTask::Close(should_remove, done_sender));
        done_receiver
    }
}
