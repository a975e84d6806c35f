//! Uploads a spec's local files, with a progress bar on a terminal.

use std::path::Path;

use anyhow::Result;
use heddle_am_client::{Client, Progress};
use heddle_protocol::{AppSpec, Source};
use indicatif::{ProgressBar, ProgressStyle};

pub async fn upload_with_progress(client: &Client, spec: &mut AppSpec, base: &Path) -> Result<()> {
    if !spec.iter_files().any(|file| matches!(file.parse_source(), Source::Local(_))) {
        return Ok(());
    }
    let progress_bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?);
    let callback_progress_bar = progress_bar.clone();
    let update_progress = move |Progress { path, sent_bytes, total_bytes }: Progress| {
        callback_progress_bar.set_message(path.file_name().unwrap_or_default().to_string_lossy().into_owned());
        callback_progress_bar.set_length(total_bytes);
        callback_progress_bar.set_position(sent_bytes);
    };
    let upload_result = client.upload_local_files(spec, base, update_progress).await;
    progress_bar.finish_and_clear();
    Ok(upload_result?)
}
