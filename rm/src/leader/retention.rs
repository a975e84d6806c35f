//! Selects the ended apps to prune.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use heddle_transport::read_wall_time;

use super::context::LeaderContext;
use crate::store::RetentionPolicy;

const RETENTION_INTERVAL: Duration = Duration::from_secs(1);
/// Pruning waits no longer than this for the file store to delete an app's files.
const FILE_DELETION_TIMEOUT: Duration = Duration::from_secs(30);

/// Deletes the files of the next apps to prune, and returns the apps' numbers. With none, it returns after
/// `RETENTION_INTERVAL`.
pub async fn prepare_pruning(context: &Arc<LeaderContext>, retention: RetentionPolicy) -> Vec<i64> {
    let context = context.clone();
    // A separate task, so that a read is never suspended while a commit runs.
    let search_task = tokio::spawn(async move {
        let has_history_grown = &context.committed.has_history_grown;
        let mut app_numbers = context.store.find_expired_apps(retention, read_wall_time()).await.ok()?;
        if app_numbers.is_empty() && has_history_grown.swap(false, Ordering::Relaxed) {
            let checked_bytes = context.committed.unchecked_history.get_bytes_by_user();
            let oversized_apps = context.store.find_oversized_history(context.files.limits.history).await.ok();
            has_history_grown.fetch_or(oversized_apps.as_ref().is_none_or(|apps| !apps.is_empty()), Ordering::Relaxed);
            app_numbers = oversized_apps?;
            if app_numbers.is_empty() {
                context.committed.unchecked_history.subtract_bytes(checked_bytes);
            }
        }
        // The rows are pruned even if this fails; the file store's periodic cleanup then deletes the files.
        let delete_files = async {
            for app_number in &app_numbers {
                _ = context.files.delete_app_files(*app_number as u32).await;
            }
        };
        _ = tokio::time::timeout(FILE_DELETION_TIMEOUT, delete_files).await;
        Some(app_numbers)
    });
    match search_task.await {
        Ok(Some(app_numbers)) if !app_numbers.is_empty() => app_numbers,
        _ => {
            tokio::time::sleep(RETENTION_INTERVAL).await;
            Vec::new()
        }
    }
}
