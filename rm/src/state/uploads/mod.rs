//! Tracks uploads, the apps that reference them, and their eviction. Each upload belongs to one user.

mod table;

use std::{collections::BTreeSet, time::Duration};

use heddle_protocol::{AppId, AppSpec, Code, ContainerId, Name, Problem, Source, Timestamp};

pub(super) use self::table::UploadTable;
use super::ClusterState;
use crate::records::UploadRow;

/// Leaves time to submit the app that an upload was made for.
const MIN_UPLOAD_RETENTION: Duration = Duration::from_secs(600);

/// How long an unreferenced upload is retained, unless a size limit evicts it sooner.
#[derive(Debug, Clone, Copy)]
pub struct UploadLimits {
    pub max_idle_duration: Duration,
    /// How long an upload is retained after an app with `preserve_files` has ended.
    pub preserve_duration: Duration,
}

fn build_upload_key(user: &Name, hash: &str) -> String {
    format!("{user}/{hash}")
}

fn build_missing_upload_error(hash: &str) -> Problem {
    Problem::new(Code::NotFound, format!("you have no upload {hash}; it may have been evicted, so upload it again"))
}

impl ClusterState {
    /// Records a stored `blob`, and returns the blob that the upload now refers to. A node may be downloading an
    /// existing blob with the same hash, so that blob is kept unless it is `missing_blob`.
    pub fn add_upload(
        &mut self,
        user: &Name,
        hash: &str,
        blob: String,
        size_bytes: u64,
        missing_blob: Option<String>,
    ) -> String {
        let existing_row = self.uploads.get(&build_upload_key(user, hash));
        let blob = existing_row
            .map(|row| &row.blob)
            .filter(|existing_blob| Some(*existing_blob) != missing_blob.as_ref())
            .cloned()
            .unwrap_or(blob);
        let preserved_at = existing_row.and_then(|row| row.preserved_at);
        self.save_upload(UploadRow {
            key: build_upload_key(user, hash),
            blob: blob.clone(),
            size_bytes,
            used_at: self.now.wall,
            preserved_at,
        });
        blob
    }

    /// Returns an upload, and sets its `used_at` to the current time.
    pub fn touch_upload(&mut self, user: &Name, hash: &str) -> Result<UploadRow, Problem> {
        let row = UploadRow {
            used_at: self.now.wall,
            ..self.uploads.get(&build_upload_key(user, hash)).ok_or_else(|| build_missing_upload_error(hash))?.clone()
        };
        self.save_upload(row.clone());
        Ok(row)
    }

    /// Returns an upload of the app's owner, and adds a reference to it that lasts until the app is removed.
    pub fn reference_upload(&mut self, app: AppId, hash: &str) -> Result<UploadRow, Problem> {
        let user = self.apps.get(&app).ok_or_else(|| build_missing_upload_error(hash))?.row.app.user.clone();
        let row =
            self.uploads.get(&build_upload_key(&user, hash)).ok_or_else(|| build_missing_upload_error(hash))?.clone();
        if self.app_mut(app).row.upload_hashes.insert(hash.into()) {
            self.save_app(app);
        }
        Ok(row)
    }

    pub fn get_upload_for_container(&mut self, id: ContainerId, hash: &str) -> Result<UploadRow, Problem> {
        self.get_live_container(id).ok_or_else(|| Problem::new(Code::Gone, format!("{id} has ended")))?;
        self.reference_upload(id.get_app_id(), hash)
    }

    /// Returns the upload hashes in `spec`. Fails with `InvalidSpec` if `user` has no upload for one of them.
    pub(super) fn collect_upload_hashes(&self, spec: &AppSpec, user: &Name) -> Result<BTreeSet<String>, Problem> {
        let hashes = spec
            .iter_files()
            .filter_map(|file| if let Source::Upload(hash) = file.parse_source() { Some(hash) } else { None });
        let check_upload_exists = |hash: &str| {
            self.uploads
                .contains_key(&build_upload_key(user, hash))
                .then(|| hash.to_owned())
                .ok_or_else(|| Problem::new(Code::InvalidSpec, build_missing_upload_error(hash).detail))
        };
        hashes.map(check_upload_exists).collect()
    }

    pub(super) fn release_uploads(&mut self, id: AppId) {
        let (app, now) = (&self.apps[&id], self.now.wall);
        let preserved_at = app.spec.preserve_files.then_some(now);
        let referenced_rows: Vec<_> = app
            .row
            .upload_hashes
            .iter()
            .filter_map(|hash| self.uploads.get(&build_upload_key(&app.row.app.user, hash)))
            .cloned()
            .collect();
        referenced_rows.into_iter().for_each(|row| {
            self.save_upload(UploadRow { used_at: now, preserved_at: preserved_at.or(row.preserved_at), ..row })
        });
    }

    /// Returns the `rows` that no app references, and that were not used or preserved recently.
    fn filter_evictable_uploads<'a>(
        &self,
        rows: impl Iterator<Item = &'a UploadRow>,
        limits: UploadLimits,
    ) -> Vec<&'a UploadRow> {
        let get_elapsed = |time: Timestamp| self.now.wall.duration_since(time);
        let is_idle = |row: &&UploadRow| {
            get_elapsed(row.used_at) >= MIN_UPLOAD_RETENTION.min(limits.max_idle_duration)
                && row.preserved_at.is_none_or(|preserved_at| get_elapsed(preserved_at) >= limits.preserve_duration)
        };
        let mut evictable_rows: Vec<_> = rows.filter(is_idle).collect();
        if !evictable_rows.is_empty() {
            let referenced_keys: BTreeSet<_> = self
                .apps
                .iter()
                .flat_map(|(_, app)| app.row.upload_hashes.iter().map(|hash| build_upload_key(&app.row.app.user, hash)))
                .collect();
            evictable_rows.retain(|row| !referenced_keys.contains(&row.key));
        }
        evictable_rows
    }

    /// Removes the uploads that have been unused for `limits.max_idle_duration`, and returns their blobs.
    pub fn evict_uploads(&mut self, limits: UploadLimits) -> Vec<String> {
        let expired_rows =
            self.uploads.values().filter(|row| self.now.wall.duration_since(row.used_at) >= limits.max_idle_duration);
        let keys: Vec<_> =
            self.filter_evictable_uploads(expired_rows, limits).into_iter().map(|row| row.key.clone()).collect();
        keys.into_iter().filter_map(|key| self.remove_upload(key)).collect()
    }

    /// Removes the least recently used evictable upload of `owner`, and returns its blob.
    pub fn evict_oldest_upload(&mut self, owner: &str, limits: UploadLimits) -> Option<String> {
        let evictable_rows = self.filter_evictable_uploads(self.uploads.list_by_owner(owner), limits);
        let key = evictable_rows.into_iter().min_by_key(|row| row.used_at)?.key.clone();
        self.remove_upload(key)
    }

    fn remove_upload(&mut self, key: String) -> Option<String> {
        let row = self.uploads.remove(&key)?;
        self.pending_batch.writes.uploads.insert(key, None);
        Some(row.blob)
    }

    fn save_upload(&mut self, row: UploadRow) {
        self.pending_batch.writes.uploads.insert(row.key.clone(), Some(row.clone()));
        self.uploads.insert(row);
    }
}
