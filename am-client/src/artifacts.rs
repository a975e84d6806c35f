//! A user's calls for what containers read and write: input, log files and outputs.

use std::{
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use heddle_protocol::{
    AppId, ContainerId, ContainerOutputs, FileTotals, LogFile, LogQuery, Page, StdinQuery, StdinStatus,
};
use heddle_transport::{Method, Request, RequestError};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{Client, Error, LogReader, Result, connection::RetryPolicy};

struct ChannelReader {
    chunks: mpsc::Receiver<Bytes>,
    current_chunk: Bytes,
}

impl Read for ChannelReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current_chunk.is_empty() {
            let Some(chunk) = self.chunks.blocking_recv() else { return Ok(0) };
            self.current_chunk = chunk;
        }
        (&self.current_chunk[..]).read(buffer).inspect(|count| self.current_chunk.advance(*count))
    }
}

/// What [`Client::download_outputs`] has written.
#[derive(Debug, Default)]
pub struct DownloadedOutputs {
    /// Of the files and links.
    pub totals: FileTotals,
    /// The backup paths of the existing files that were renamed.
    pub backups: Vec<PathBuf>,
}

/// Renames a file at `path` to `NAME.~N~`, as `cp --backup=numbered` does, unless it is an earlier download of `header`.
fn back_up_existing_file(root: &Path, path: &Path, header: &tar::Header) -> io::Result<Option<PathBuf>> {
    let Some(existing) = path.symlink_metadata().ok().filter(|existing| existing.is_file()) else { return Ok(None) };
    let is_same_file =
        (existing.len(), existing.mtime() as u64, existing.mtime_nsec()) == (header.size()?, header.mtime()?, 0);
    if is_same_file || !path.canonicalize()?.starts_with(root) {
        return Ok(None);
    }
    let backup = (1..).map(|number| path.with_added_extension(format!("~{number}~"))).find(|backup| !backup.exists());
    backup.iter().try_for_each(|backup| std::fs::rename(path, backup)).map(|()| backup)
}

/// `unpack_in` writes nothing outside `directory`, whatever links the archive or the directory holds.
fn unpack_outputs(archive: impl Read, directory: &Path) -> io::Result<DownloadedOutputs> {
    std::fs::create_dir_all(directory)?;
    let (root, mut downloaded) = (directory.canonicalize()?, DownloadedOutputs::default());
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        downloaded.backups.extend(back_up_existing_file(&root, &directory.join(entry.path()?), entry.header())?);
        entry.unpack_in(directory)?;
        downloaded.totals += FileTotals { file_count: 1, size_bytes: entry.size() };
    }
    Ok(downloaded)
}

impl Client {
    /// Writes part of a running container's stdin, retrying through any outage. Continue from the returned offset.
    pub async fn write_stdin(&self, id: ContainerId, query: StdinQuery, bytes: Bytes) -> Result<StdinStatus> {
        self.connection
            .send_request(
                &Request::new(Method::POST, query.format_path(id)).with_raw_body(bytes),
                RetryPolicy::Unbounded,
            )
            .await
    }

    /// A container's stdout and stderr, and the files of its log directory.
    pub async fn list_log_files(&self, id: ContainerId) -> Result<Vec<LogFile>> {
        let page: Page<_> = self
            .connection
            .send_request(&Request::get(format!("/api/v1/containers/{id}/logs")), RetryPolicy::Bounded)
            .await?;
        Ok(page.items)
    }

    /// Opens a file that [`list_log_files`](Self::list_log_files) returned.
    pub fn open_log_file(&self, id: ContainerId, name: &str, query: LogQuery) -> LogReader {
        LogReader::new(self.connection.clone(), id, name.into(), query)
    }

    /// The first `limit` of the app's containers that left outputs or lost some, oldest first.
    pub async fn list_outputs(&self, app: AppId, limit: usize) -> Result<Vec<ContainerOutputs>> {
        self.connection.fetch_pages(&format!("/api/v1/apps/{app}/outputs?"), None, limit, RetryPolicy::Bounded).await
    }

    /// Writes an ended container's outputs into `directory`. A different file of the same name is renamed first.
    pub async fn download_outputs(&self, id: ContainerId, directory: impl Into<PathBuf>) -> Result<DownloadedOutputs> {
        let request = Request::get(format!("/api/v1/containers/{id}/outputs"));
        let (mut response, directory) =
            (self.connection.open_stream(&request, RetryPolicy::Bounded).await?, directory.into());
        let ((sender, chunks), target_directory) = (mpsc::channel(16), directory.clone());
        let unpack_task = spawn_blocking(move || {
            unpack_outputs(ChannelReader { chunks, current_chunk: Bytes::new() }, &target_directory)
        });
        let convert_error = |error| RequestError::from_http(self.connection.urls.get_current_url(), &error);
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(convert_error)
            .map_err(|error| Error::File(format!("the download of the outputs of {id} broke off: {error}")))?
        {
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
        drop(sender);
        let unpacked = unpack_task.await.unwrap_or_else(|panic| Err(panic.into()));
        unpacked.map_err(|error| {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| (*error).source()).last();
            Error::File(format!(
                "cannot write the outputs of {id} to {}: {}",
                directory.display(),
                cause.unwrap_or(&error)
            ))
        })
    }
}
