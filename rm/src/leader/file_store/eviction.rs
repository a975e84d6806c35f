//! Evicts stored files, and writes tombstones that tell readers why the files are missing.

use heddle_protocol::{AppId, Code, Problem};
use object_store::{ObjectStoreExt, path::Path};

use super::{FileStore, classify_app_file};
use crate::{
    blob_store::quota::{ExceededLimit, FileKind},
    blob_store::{build_file_store_error, get_app_prefix},
};

const TOMBSTONE_EXTENSION: &str = "missing";

fn get_tombstone_path(app_number: u32, kind: FileKind) -> Path {
    get_app_prefix(app_number).join(format!("{}.{TOMBSTONE_EXTENSION}", kind.get_name()))
}

pub(super) fn is_tombstone(path: &Path) -> bool {
    path.parts().count() == 3 && path.extension() == Some(TOMBSTONE_EXTENSION)
}

impl FileStore {
    /// Evicts files for a write by `owner`, but never those of `writing_app`. Returns whether it evicted any.
    pub(super) async fn evict_files(
        &self,
        kind: FileKind,
        owner: &str,
        writing_app: Option<AppId>,
        exceeded_limit: ExceededLimit,
    ) -> Result<bool, Problem> {
        let candidates = match exceeded_limit {
            ExceededLimit::PerUser(_) => vec![owner.to_owned()],
            ExceededLimit::Total(_) => self.lock_usage().list_eviction_candidates(kind, owner),
            // Another program has filled the disk, and could consume any space that was freed.
            ExceededLimit::FreeSpace(_) => Vec::new(),
        };
        for candidate in candidates {
            let is_evicted = match kind {
                FileKind::Logs => {
                    let cause = exceeded_limit.into_problem(kind, &candidate);
                    self.evict_oldest_logs(&candidate, writing_app, cause).await?
                }
                FileKind::Uploads => self.evict_oldest_upload(candidate).await?,
                FileKind::Outputs => false,
            };
            if is_evicted {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn evict_oldest_upload(&self, owner: String) -> Result<bool, Problem> {
        let limits = self.upload_limits;
        let blob = self.state.run_command(move |cluster| cluster.evict_oldest_upload(&owner, limits)).await?;
        if let Some(blob) = &blob {
            self.blobs.delete_upload(blob).await;
        }
        Ok(blob.is_some())
    }

    /// Evicts the logs of the owner's oldest app that has ended.
    async fn evict_oldest_logs(
        &self,
        owner: &str,
        writing_app: Option<AppId>,
        cause: Problem,
    ) -> Result<bool, Problem> {
        let mut app_number = 0;
        loop {
            let next_app_number = self.lock_usage().find_next_app(FileKind::Logs, owner, app_number);
            let Some(next_app_number) = next_app_number else { return Ok(false) };
            app_number = next_app_number;
            let is_live = self.store.get_app_owner(app_number).await?.is_some_and(|(_, is_live)| is_live);
            if !is_live && writing_app.is_none_or(|app| app.number != app_number) {
                break;
            }
        }
        let reason = format!("the logs of app {app_number} were evicted from the cluster's store, because {cause}");
        self.write_tombstone(app_number, FileKind::Logs, reason).await;
        let paths = self
            .blobs
            .list_app_files(app_number)
            .await
            .map_err(build_file_store_error)?
            .into_iter()
            .map(|object| object.location);
        let log_paths =
            paths.filter(|path| classify_app_file(app_number, path) == FileKind::Logs && !is_tombstone(path));
        self.blobs.delete_objects(log_paths.collect()).await.map_err(build_file_store_error)?;
        self.lock_usage().clear_app_usage(FileKind::Logs, app_number);
        tracing::info!(app = app_number, user = owner, "evicted an app's logs");
        Ok(true)
    }

    pub(super) async fn write_tombstone(&self, app_number: u32, kind: FileKind, reason: String) {
        // Nodes retry a rejected write, and each tombstone costs an fsync.
        if self.read_tombstone(app_number, kind).await.as_ref() != Some(&reason)
            && let Err(error) = self.blobs.objects.put(&get_tombstone_path(app_number, kind), reason.into()).await
        {
            tracing::warn!(%error, app = app_number, "cannot record why an app's files are missing");
        }
    }

    /// Returns why some of an app's logs or outputs are not in the store, if they were evicted or rejected.
    pub async fn read_tombstone(&self, app_number: u32, kind: FileKind) -> Option<String> {
        let reason = self.blobs.objects.get(&get_tombstone_path(app_number, kind)).await.ok()?.bytes().await.ok()?;
        Some(String::from_utf8_lossy(&reason).into())
    }

    /// Appends the tombstone's reason to a `Gone` error, which means that the node has no copy either.
    pub async fn append_tombstone_reason(&self, app: AppId, kind: FileKind, problem: Problem) -> Problem {
        if problem.code != Code::Gone {
            return problem;
        }
        match self.read_tombstone(app.number, kind).await {
            Some(reason) => Problem { detail: format!("{problem}; {reason}"), ..problem },
            None => problem,
        }
    }
}
