//! A daemon's directory, and the secrets in it.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use heddle_protocol::tokens::Secret;
use serde::de::DeserializeOwned;

/// An I/O error that names its file.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    pub cause: io::Error,
}

impl FileError {
    /// Returns a closure for `map_err` that adds `action` and `path` to an I/O error.
    pub fn build_mapper(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { action, path: path.into(), cause }
    }
}

/// Creates a directory that other accounts can traverse but not list, because their containers run below it.
pub fn create_directory(path: &Path) -> Result<(), FileError> {
    fs::DirBuilder::new().recursive(true).mode(0o711).create(path).map_err(FileError::build_mapper("create", path))
}

/// Replaces a file atomically and durably, with mode 0600.
pub fn write_private_file(path: &Path, content: impl AsRef<[u8]>) -> Result<(), FileError> {
    if fs::read(path).is_ok_and(|current_content| current_content == content.as_ref()) {
        return Ok(());
    }
    let write_atomically = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(content.as_ref())?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    write_atomically().map_err(FileError::build_mapper("write", path))
}

/// Reads a text file, without the byte-order mark that an editor may have added.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    let text = fs::read_to_string(path).map_err(FileError::build_mapper("read", path))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Parses TOML. An error gives the line number but never quotes the line, which may contain a token.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| match error.span() {
        Some(span) => {
            let line_number = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
            format!("line {line_number}: {}", error.message())
        }
        None => error.message().into(),
    })
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    parse_toml(&read_text(path)?).map_err(io::Error::other).map_err(FileError::build_mapper("read", path))
}

/// Takes a lock that lasts until the file is dropped or the process exits. Returns None if the lock is held.
pub fn try_lock_file(path: &Path) -> Result<Option<File>, FileError> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .map_err(FileError::build_mapper("open", path))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(FileError::build_mapper("lock", path)(cause)),
    }
}

/// Like [`try_lock_file`], but retries for 500 ms, because a killed lock holder may still be exiting.
pub async fn lock_file(path: &Path) -> Result<Option<File>, FileError> {
    for _ in 0..100 {
        if let Some(file) = try_lock_file(path)? {
            return Ok(Some(file));
        }
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    Ok(None)
}

/// Returns `byte_count` random bytes, in hex.
pub fn generate_random_hex(byte_count: usize) -> String {
    let mut random_bytes = vec![0; byte_count];
    getrandom::fill(&mut random_bytes).expect("the kernel provides random bytes");
    hex::encode(random_bytes)
}

pub fn generate_secret() -> Secret {
    Secret::new(generate_random_hex(32))
}

/// Returns the text of a private file. A missing file is created with the result of `generate_content`.
pub fn read_or_create_file(path: &Path, generate_content: impl FnOnce() -> String) -> Result<String, FileError> {
    if !path.exists() {
        write_private_file(path, generate_content())?;
    }
    Ok(read_text(path)?.trim().into())
}
