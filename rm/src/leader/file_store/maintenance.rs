//! Background tasks for the file store: health probes, usage measurement, and removal of partial and orphaned files.

use std::{collections::HashSet, fs, path::Path as FilePath, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use heddle_protocol::Problem;
use heddle_transport::files::generate_random_hex;
use object_store::{ObjectStoreExt, path::Path};
use tokio::{task::spawn_blocking, time::timeout};

use super::{FileStore, classify_app_file, eviction::is_tombstone};
use crate::{
    blob_store::quota::{FileKind, MIN_FILE_BYTES},
    blob_store::{APPS_PREFIX, PREFIXES, UPLOADS_PREFIX, build_file_store_error, disk::SpaceReserve},
    leader::commands::Role,
};

const LOCAL_PROBE_INTERVAL: Duration = Duration::from_secs(2);
const REMOTE_PROBE_INTERVAL: Duration = Duration::from_secs(60);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(3600);
const CLEANUP_RETRY_DELAY: Duration = Duration::from_secs(10);

/// Keeps the store's health up to date, and the database's space reserve allocated.
pub async fn monitor_storage(files: Arc<FileStore>, space_reserve: Option<SpaceReserve>) {
    let interval = if files.blobs.directory.is_some() { LOCAL_PROBE_INTERVAL } else { REMOTE_PROBE_INTERVAL };
    loop {
        if let Some(reserve) = space_reserve.clone() {
            _ = spawn_blocking(move || reserve.allocate_if_missing()).await;
        }
        let result = timeout(PROBE_TIMEOUT, probe_store(&files))
            .await
            .unwrap_or_else(|elapsed| Err(build_file_store_error(elapsed)));
        let error = result.err().map(|problem| problem.detail);
        match (std::mem::replace(&mut *files.probe_error.lock(), error.clone()), error) {
            (None, Some(error)) => tracing::error!(error, "cannot store logs, outputs or uploads; check --store"),
            (Some(_), None) => tracing::info!("the file store works again"),
            _ => {}
        }
        tokio::time::sleep(interval).await;
    }
}

async fn probe_store(files: &FileStore) -> Result<(), Problem> {
    let Some(root) = files.blobs.directory.clone() else {
        let path = Path::from(format!("probe-{}", generate_random_hex(8)));
        files.blobs.objects.put(&path, "probe".into()).await.map_err(build_file_store_error)?;
        return files.blobs.objects.delete(&path).await.map_err(build_file_store_error);
    };
    if let Err(exceeded_limit) = files.check_free_space(0) {
        return Err(exceeded_limit.into_problem(FileKind::Logs, ""));
    }
    // An unnamed file needs no fsync, and does not remain after a crash.
    let create_files = move || {
        PREFIXES.iter().map(|prefix| root.join(prefix)).try_for_each(|directory| {
            let file = tempfile::tempfile_in(&directory);
            file.map(drop).map_err(|error| build_file_store_error(format_args!("{}: {error}", directory.display())))
        })
    };
    spawn_blocking(create_files).await.map_err(build_file_store_error)?
}

/// Cleans and measures the store whenever this resource manager becomes the leader, and then periodically.
pub async fn clean_storage(files: Arc<FileStore>) {
    let mut role = files.state.subscribe_to_role();
    while role.wait_for(|role| *role == Role::Leader).await.is_ok() {
        let result = clean_and_measure_store(&files).await;
        if let Err(problem) = &result {
            tracing::debug!(%problem, "cannot clean the file store");
        }
        let started_at = tokio::time::Instant::now();
        while timeout(CLEANUP_RETRY_DELAY, role.changed()).await.is_err()
            && result.is_ok()
            && files.delete_error.lock().is_none()
            && started_at.elapsed() < CLEANUP_INTERVAL
        {}
    }
}

async fn clean_and_measure_store(files: &Arc<FileStore>) -> Result<(), Problem> {
    if let Some(root) = files.blobs.directory.clone() {
        let files = files.clone();
        let remove = move || PREFIXES.iter().for_each(|prefix| remove_partial_files(&files, &root, &root.join(prefix)));
        spawn_blocking(remove).await.map_err(build_file_store_error)?;
    }
    let measure_result = measure_apps(files).await;
    remove_orphaned_uploads(files).await.and(measure_result)
}

/// `object_store` writes an object as `NAME#1` and then renames it. Its listings omit such files.
fn remove_partial_files(files: &FileStore, root: &FilePath, directory: &FilePath) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_partial_files(files, root, &path);
        } else if let Some((object, suffix)) =
            path.strip_prefix(root).ok().and_then(|relative_path| relative_path.to_str()?.rsplit_once('#'))
            && suffix.parse::<u64>().is_ok()
        {
            let active_writes = files.active_writes.lock();
            if Path::parse(object).is_ok_and(|object| !active_writes.contains(&object)) {
                _ = fs::remove_file(&path);
            }
        }
    }
}

/// Deletes the blobs that no row references, because their commit or their deletion failed.
async fn remove_orphaned_uploads(files: &FileStore) -> Result<(), Problem> {
    let listing = files.blobs.objects.list(Some(&UPLOADS_PREFIX.into())).map_ok(|object| object.location);
    let mut orphans: Vec<_> = listing.try_collect().await.map_err(build_file_store_error)?;
    // A write stays active until its row is committed, so this order misses none.
    orphans.retain(|path| !files.active_writes.lock().contains(path));
    let referenced_blobs: HashSet<_> = files.lock_usage().list_upload_blobs().map(String::from).collect();
    orphans.retain(|path| path.filename().is_some_and(|blob| !referenced_blobs.contains(blob)));
    if orphans.is_empty() {
        return Ok(());
    }
    // A fenced leader does not know its successor's uploads. This command fails on a fenced leader.
    files.state.run_command(|_| ()).await?;
    files.blobs.delete_objects(orphans).await.map_err(build_file_store_error)
}

/// Counts each app's files against its owner, and deletes those of pruned apps.
async fn measure_apps(files: &FileStore) -> Result<(), Problem> {
    let listing =
        files.blobs.objects.list_with_delimiter(Some(&APPS_PREFIX.into())).await.map_err(build_file_store_error)?;
    let highest_pruned = files.store.get_highest_pruned_number().await?;
    let mut result = Ok(());
    for app_number in listing.common_prefixes.iter().filter_map(|prefix| prefix.filename()?.parse::<u32>().ok()) {
        match files.store.get_app_owner(app_number).await? {
            Some((owner, _)) => result = result.and(measure_app(files, app_number, &owner).await),
            None if app_number <= highest_pruned => result = result.and(files.delete_app_files(app_number).await),
            // The app is newer than a restored backup, and reappears if the replaced database is restored.
            None => {}
        }
    }
    result.inspect(|()| *files.delete_error.lock() = None)
}

async fn measure_app(files: &FileStore, app_number: u32, owner: &str) -> Result<(), Problem> {
    let mut objects = files.blobs.list_app_files(app_number).await.map_err(build_file_store_error)?;
    objects.retain(|file| !is_tombstone(&file.location));
    for kind in [FileKind::Logs, FileKind::Outputs] {
        let matching_files = objects.iter().filter(|file| classify_app_file(app_number, &file.location) == kind);
        let bytes = matching_files.map(|file| file.size.max(MIN_FILE_BYTES)).sum();
        files.lock_usage().set_app_usage(kind, app_number, owner, bytes);
    }
    Ok(())
}

/// Deletes the uploads that are past their age or their user's limit.
pub async fn evict_expired_uploads(files: Arc<FileStore>) {
    let limits = files.upload_limits;
    loop {
        tokio::time::sleep((limits.max_idle_duration / 4).clamp(Duration::from_millis(100), Duration::from_secs(10)))
            .await;
        for blob in files.state.run_command(move |cluster| cluster.evict_uploads(limits)).await.unwrap_or_default() {
            files.blobs.delete_upload(&blob).await;
        }
    }
}
