//! Writes users' files to the cluster's file store within the size limits, and evicts old files to free space.
//!
//! Logs of ended apps and unreferenced uploads can be evicted. Outputs cannot, so at their limit new outputs are
//! rejected.

mod eviction;
pub mod maintenance;

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use heddle_protocol::{AppId, Code, Name, Problem};
use heddle_transport::KeyedConcurrencyLimiter;
use object_store::path::Path;

use parking_lot::{Mutex, MutexGuard};

use super::commands::StateHandle;
use crate::{
    blob_store::quota::{ExceededLimit, FileKind, MIN_FILE_BYTES, SizeLimits, StorageUsage},
    blob_store::{self, BlobStore, disk::DiskSpace, get_app_prefix},
    records::SizeLimit,
    state::UploadLimits,
    store::Store,
};

/// Each write buffers a few parts, so this bounds the memory that one user's stalled transfers hold.
const CONCURRENT_WRITES_PER_USER: usize = 8;
const MAX_OPEN_WRITES_PER_USER: usize = 1024;

pub struct FileStore {
    pub blobs: BlobStore,
    state: StateHandle,
    store: Arc<Store>,
    upload_limits: UploadLimits,
    pub limits: SizeLimits,
    usage: Mutex<StorageUsage>,
    /// Objects that are being written, which the cleanup must not delete as partial or orphaned.
    active_writes: Mutex<HashSet<Path>>,
    write_limiter: KeyedConcurrencyLimiter<(FileKind, Name)>,
    /// Why the last probe of the store failed, if it did.
    probe_error: Mutex<Option<String>>,
    /// Why the last deletion of an app's files failed, if it did.
    delete_error: Mutex<Option<String>>,
}

impl FileStore {
    pub fn new(
        blobs: BlobStore,
        state: StateHandle,
        store: Arc<Store>,
        upload_limits: UploadLimits,
        limits: SizeLimits,
    ) -> Self {
        Self {
            blobs,
            state,
            store,
            upload_limits,
            limits,
            usage: Mutex::default(),
            active_writes: Mutex::default(),
            write_limiter: KeyedConcurrencyLimiter::new(CONCURRENT_WRITES_PER_USER, MAX_OPEN_WRITES_PER_USER),
            probe_error: Mutex::default(),
            delete_error: Mutex::default(),
        }
    }

    pub fn lock_usage(&self) -> MutexGuard<'_, StorageUsage> {
        self.usage.lock()
    }

    pub fn get_limit(&self, kind: FileKind) -> SizeLimit {
        match kind {
            FileKind::Logs => self.limits.logs,
            FileKind::Outputs => self.limits.outputs,
            FileKind::Uploads => self.limits.uploads,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.probe_error.lock().is_none() && self.delete_error.lock().is_none()
    }
}

pub struct WriteTarget {
    pub path: Path,
    /// The size that the sender declared. If it exceeds the per-user limit, the write fails without evicting anything.
    pub min_size_bytes: u64,
}

/// The bytes of one write, which count against the limits until it is dropped.
pub struct WriteReservation<'a> {
    state: &'a FileStore,
    kind: FileKind,
    owner: Name,
    path: Path,
    reserved_bytes: u64,
    pub written_bytes: u64,
}

impl Drop for WriteReservation<'_> {
    fn drop(&mut self) {
        self.state.lock_usage().remove_usage(self.kind, self.owner.as_str(), self.reserved_bytes);
        self.state.active_writes.lock().remove(&self.path);
    }
}

/// An object under an app's prefix is an output if the first part of its name ends with `outputs`.
fn classify_app_file(app_number: u32, path: &Path) -> FileKind {
    let first_part = path.prefix_match(&get_app_prefix(app_number)).and_then(|mut parts| parts.next());
    if first_part.is_some_and(|part| part.as_ref().ends_with("outputs")) { FileKind::Outputs } else { FileKind::Logs }
}

impl FileStore {
    /// Stores a log or an output of `app`, under the app's prefix. Past a limit it fails with [`Code::LimitReached`].
    pub async fn store_app_file(
        &self,
        app: AppId,
        owner: &Name,
        target: WriteTarget,
        body: impl Stream<Item = Result<Bytes, Problem>> + Send + 'static,
    ) -> Result<(), Problem> {
        let kind = classify_app_file(app.number, &target.path);
        match self.write_within_limits(kind, owner, Some(app), target, body, || Ok(())).await {
            Ok(reservation) => {
                let mut usage = self.lock_usage();
                let bytes = usage.get_app_usage(kind, app.number) + reservation.reserved_bytes;
                usage.set_app_usage(kind, app.number, owner.as_str(), bytes);
                drop(usage);
                Ok(())
            }
            Err(problem) => {
                if problem.code == Code::LimitReached {
                    let reason = format!("the cluster's store refused {} of {app}: {problem}", kind.get_name());
                    self.write_tombstone(app.number, kind, reason).await;
                }
                Err(problem)
            }
        }
    }

    /// Stores all of `body` if it is within the limits and `validate` then succeeds, and otherwise nothing.
    pub async fn write_within_limits(
        &self,
        kind: FileKind,
        owner: &Name,
        app: Option<AppId>,
        WriteTarget { path, min_size_bytes }: WriteTarget,
        body: impl Stream<Item = Result<Bytes, Problem>> + Send + 'static,
        validate: impl FnOnce() -> Result<(), Problem>,
    ) -> Result<WriteReservation<'_>, Problem> {
        let _permit = self.write_limiter.acquire_permit((kind, owner.clone())).await.ok_or_else(|| {
            let name = kind.get_name();
            Problem::new(Code::TooManyCalls, format!("{owner} has {MAX_OPEN_WRITES_PER_USER} transfers of {name} open"))
        })?;
        self.active_writes.lock().insert(path.clone());
        let (state, owner) = (self, owner.clone());
        let mut reservation = WriteReservation { state, kind, owner, path, reserved_bytes: 0, written_bytes: 0 };
        let (path, mut body) = (reservation.path.clone(), Box::pin(body));
        let result = async {
            let user_limit = state.get_limit(kind).per_user;
            if min_size_bytes > user_limit {
                return Err(ExceededLimit::PerUser(user_limit).into_problem(kind, reservation.owner.as_str()));
            }
            self.extend_reservation(&mut reservation, app, 0).await?;
            let metered_body =
                futures_util::stream::try_unfold((&mut body, &mut reservation), |(body, reservation)| async {
                    let Some(chunk) = body.try_next().await? else { return Ok(None) };
                    self.extend_reservation(reservation, app, chunk.len() as u64).await?;
                    Ok(Some((chunk, (body, reservation))))
                });
            self.blobs.write_object(path, metered_body, validate).await
        };
        let Err(problem) = result.await else { return Ok(reservation) };
        tokio::spawn(discard_body(body));
        Err(problem)
    }

    async fn extend_reservation(
        &self,
        reservation: &mut WriteReservation<'_>,
        app: Option<AppId>,
        chunk_size: u64,
    ) -> Result<(), Problem> {
        reservation.written_bytes += chunk_size;
        let bytes = reservation.written_bytes.max(MIN_FILE_BYTES) - reservation.reserved_bytes;
        let (kind, owner) = (reservation.kind, reservation.owner.as_str());
        let limit = self.get_limit(kind);
        while let Err(exceeded_limit) =
            self.check_free_space(bytes).and_then(|()| self.lock_usage().reserve_bytes(kind, owner, bytes, limit))
        {
            if reservation.written_bytes > limit.per_user || !self.evict_files(kind, owner, app, exceeded_limit).await?
            {
                return Err(exceeded_limit.into_problem(kind, owner));
            }
        }
        reservation.reserved_bytes += bytes;
        Ok(())
    }

    fn check_free_space(&self, bytes: u64) -> Result<(), ExceededLimit> {
        match self.blobs.directory.as_deref().and_then(DiskSpace::from_path) {
            Some(space) if space.free_bytes < bytes + space.get_floor_for_files() => {
                Err(ExceededLimit::FreeSpace(space.get_floor_for_files()))
            }
            _ => Ok(()),
        }
    }

    /// Deletes the files of an app that is being pruned. After a failure, the periodic cleanup tries again.
    pub async fn delete_app_files(&self, app_number: u32) -> Result<(), Problem> {
        for kind in FileKind::ALL {
            self.lock_usage().clear_app_usage(kind, app_number);
        }
        let result = self.blobs.delete_app_files(app_number).await.map_err(blob_store::build_file_store_error);
        let error = result.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *self.delete_error.lock(), error.clone()).is_none() && error.is_some() {
            tracing::error!(error, "cannot delete the files of pruned apps");
        }
        result
    }
}

/// Closing a connection with unread data resets it, and the sender would never receive the error response.
async fn discard_body(mut body: impl Stream<Item = Result<Bytes, Problem>> + Unpin) {
    const DISCARD_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
    _ = tokio::time::timeout(DISCARD_TIMEOUT, async { while let Ok(Some(_)) = body.try_next().await {} }).await;
}
