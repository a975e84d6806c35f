//! Uploads a spec's local files and directories, deduplicated by content.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use heddle_protocol::{Code, FileSpec, Source, Upload, tokens::Hasher};
use heddle_transport::{Method, Request};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{
    Error, Result,
    connection::{Connection, RetryPolicy},
};

const CHUNK_BYTES: usize = 512 * 1024;

/// The upload progress of one file or directory.
#[derive(Debug, Clone, Copy)]
pub struct Progress<'a> {
    /// What is being sent.
    pub path: &'a Path,
    /// In bytes.
    pub sent_bytes: u64,
    /// In bytes.
    pub total_bytes: u64,
}

pub(crate) type ProgressCallback = Arc<dyn Fn(Progress) + Send + Sync>;

/// Passes every write to a callback.
struct CallbackWriter<F>(F);

impl<F: FnMut(&[u8]) -> io::Result<()>> Write for CallbackWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0)(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Streams a file's bytes, or a directory as a tar that depends only on its names, contents and execute bits.
fn stream_content(path: &Path, consume_chunk: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(CHUNK_BYTES, CallbackWriter(consume_chunk));
    if !path.is_dir() {
        return io::copy(&mut File::open(path)?, &mut output).and_then(|_| output.flush());
    }
    let mut archive = tar::Builder::new(output);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut pending_directories = vec![PathBuf::new()];
    while let Some(directory) = pending_directories.pop() {
        let mut entries = fs::read_dir(path.join(&directory))?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let relative_path = directory.join(entry.file_name());
            archive
                .append_path_with_name(entry.path(), &relative_path)
                .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", relative_path.display())))?;
            pending_directories.extend(entry.file_type()?.is_dir().then_some(relative_path));
        }
    }
    archive.into_inner()?.flush()
}

/// Replaces each local source, relative to `base_directory`, with its upload.
pub(crate) async fn upload_local_files(
    connection: &Connection,
    files: impl Iterator<Item = &mut FileSpec>,
    base_directory: &Path,
    observer: ProgressCallback,
) -> Result<()> {
    let mut uploaded_sources: HashMap<PathBuf, String> = HashMap::new();
    for file in files {
        let Source::Local(source) = file.parse_source() else { continue };
        let path = base_directory.join(source);
        let build_file_error = |error: io::Error| Error::File(format!("cannot upload {}: {error}", path.display()));
        let canonical_path = path.canonicalize().map_err(build_file_error)?;
        if !canonical_path.is_dir() && !canonical_path.is_file() {
            return Err(build_file_error(io::Error::other("it is neither a file nor a directory")));
        }
        // A directory's name keeps any archive suffix, and `.` uses its canonical name.
        let last_component = path.file_name().or(canonical_path.file_name()).unwrap_or_default().to_string_lossy();
        file.name = Some(if canonical_path.is_dir() && file.name.is_none() {
            last_component.into()
        } else {
            file.get_name().into()
        });
        file.unpack |= canonical_path.is_dir();
        if !uploaded_sources.contains_key(&canonical_path) {
            uploaded_sources.insert(
                canonical_path.clone(),
                upload_path(connection, &canonical_path, observer.clone()).await?.map_err(build_file_error)?,
            );
        }
        if file.sha256.take().is_some_and(|expected_hash| !uploaded_sources[&canonical_path].ends_with(&expected_hash))
        {
            return Err(build_file_error(io::Error::other("it does not have the sha256 given")));
        }
        file.source = uploaded_sources[&canonical_path].clone();
    }
    Ok(())
}

/// The inner error is a failure to read `path`.
async fn upload_path(connection: &Connection, path: &Path, observer: ProgressCallback) -> Result<io::Result<String>> {
    let source = path.to_owned();
    let hash_task = spawn_blocking(move || {
        let (mut hasher, mut total_bytes) = (Hasher::default(), 0);
        let hash_chunk = |bytes: &[u8]| {
            hasher.update(bytes);
            total_bytes += bytes.len() as u64;
            Ok(())
        };
        stream_content(&source, hash_chunk).map(|()| (hasher.into_hex(), total_bytes))
    });
    let (hash, total_bytes) = match hash_task.await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(hash_and_size) => hash_and_size,
        Err(error) => return Ok(Err(error)),
    };
    let upload_url_path = format!("/api/v1/uploads/{hash}");
    match connection.send_request::<Upload>(&Request::get(&upload_url_path), RetryPolicy::Bounded).await {
        Err(error) if error.get_code() == Some(Code::NotFound) => {}
        result => return result.map(|upload| Ok(upload.source)),
    }
    let create_body = || {
        let (sender, mut chunks) = mpsc::channel(4);
        let (path, observer, mut sent_bytes) = (path.to_owned(), observer.clone(), 0);
        spawn_blocking(move || {
            let send_chunk = |bytes: &[u8]| {
                sender.blocking_send(Ok(Bytes::copy_from_slice(bytes))).map_err(io::Error::other)?;
                sent_bytes += bytes.len() as u64;
                observer(Progress { path: &path, sent_bytes, total_bytes });
                Ok(())
            };
            stream_content(&path, send_chunk).or_else(|error| sender.blocking_send(Err(error)))
        });
        futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))
    };
    let request = Request::new(Method::PUT, upload_url_path)
        .with_header(heddle_protocol::MIN_SIZE_HEADER, total_bytes.to_string());
    connection.send_stream(&request, create_body).await.map(|upload: Upload| Ok(upload.source))
}
