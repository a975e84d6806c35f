//! Reloads the queue file when it changes. If it is invalid, the last valid configuration stays in effect.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use heddle_protocol::{Code, Problem};
use heddle_scheduler::QueueConfig;
use heddle_transport::files::read_text;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use super::commands::StateHandle;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct QueueFile {
    path: Option<PathBuf>,
    config: Mutex<Arc<QueueConfig>>,
}

fn read_queue_config(path: &Path) -> Result<Arc<QueueConfig>, String> {
    let text = read_text(path).map_err(|error| error.to_string())?;
    text.parse().map(Arc::new).map_err(|error| format!("{}: {error}", path.display()))
}

impl QueueFile {
    pub fn open(path: Option<PathBuf>) -> Result<Self, String> {
        Ok(Self { config: Mutex::new(path.as_deref().map(read_queue_config).transpose()?.unwrap_or_default()), path })
    }

    pub fn get_config(&self) -> Arc<QueueConfig> {
        self.config.lock().clone()
    }
    pub async fn reload_queues(self: &Arc<Self>, state: &StateHandle) -> Result<(), Problem> {
        let build_no_file_error =
            || Problem::new(Code::Conflict, "this resource manager has no queue file; start it with --queues FILE");
        let new_config = read_queue_config(self.path.as_deref().ok_or_else(build_no_file_error)?);
        let new_config = new_config
            .map_err(|cause| Problem::new(Code::InvalidRequest, format!("{cause}; the queues stay as they were")))?;
        if std::mem::replace(&mut *self.config.lock(), new_config.clone()) != new_config {
            tracing::info!("queues reloaded");
            // The config is read in the event loop, so that the later of two concurrent reloads wins.
            let queue_file = self.clone();
            state.send_command(move |state| state.cluster.set_queues(queue_file.get_config())).await;
        }
        Ok(())
    }
}

/// Reloads on SIGHUP, and when the file has changed and then been stable for `POLL_INTERVAL`, to avoid partial writes.
pub async fn watch_queue_file(queue_file: Arc<QueueFile>, state: StateHandle) {
    let Some(path) = &queue_file.path else { return };
    let Ok(mut sighup_stream) = signal(SignalKind::hangup()) else { return };
    let read_file_version = || path.metadata().ok().map(|metadata| (metadata.modified().ok(), metadata.len()));
    let (mut last_seen_version, mut loaded_version) = (read_file_version(), None);
    loop {
        let has_received_sighup = tokio::time::timeout(POLL_INTERVAL, sighup_stream.recv()).await.is_ok();
        let is_version_stable = std::mem::replace(&mut last_seen_version, read_file_version()) == last_seen_version;
        if has_received_sighup || is_version_stable && loaded_version != Some(last_seen_version) {
            loaded_version = Some(last_seen_version);
            if let Err(problem) = queue_file.reload_queues(&state).await {
                tracing::error!("{problem}");
            }
        }
    }
}
