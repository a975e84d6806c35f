//! A backup of a resource manager's directory: a tar archive of its SQLite database and of the cluster's file store.
//!
//! A plain SQLite file, which is what `--database-only` and Heddle 0.1.0 write, is restored too.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use heddle_protocol::Problem;
use heddle_transport::files::{self, FileError};
use object_store::{ObjectStoreExt, path::Path as ObjectPath};
use tar::{Archive, Builder, Header};

use super::Error;
use crate::{
    blob_store::{self, BlobStore},
    state_directory::StateDirectory,
    store::{self, RestoredDatabase, StoreError},
};

const STORE_PREFIX: &str = "store/";
/// The last entry. An archive without it was truncated.
const END_ENTRY: &str = "end-of-backup";
const TAR_MAGIC: &[u8; 5] = b"ustar";
const TAR_MAGIC_OFFSET: u64 = 257;
const TAR_BLOCK_BYTES: u64 = 512;
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error(transparent)]
    Database(#[from] StoreError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Manager(#[from] Error),
    #[error("the cluster's file store failed: {0}")]
    FileStore(#[from] object_store::Error),
    #[error(transparent)]
    Write(#[from] Problem),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the backup is truncated, so nothing was restored")]
    Truncated,
}

/// `location` overrides the store that the resource manager last used.
fn open_file_store(directory: &Path, location: Option<String>) -> Result<BlobStore, Error> {
    let read_recorded_location = || files::read_text(&directory.join(StateDirectory::STORE_LOCATION_FILE)).ok();
    let get_default_location = || directory.join(StateDirectory::STORE_DIRECTORY).display().to_string();
    let location = location
        .or_else(read_recorded_location)
        .filter(|location| !location.is_empty())
        .unwrap_or_else(get_default_location);
    BlobStore::open(&location).map_err(Error::FileStore)
}

fn create_header(size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header
}

/// Writes the database and every stored file to the new file `target`, also while a resource manager runs.
pub async fn create_backup(
    directory: &Path,
    database: &Path,
    store_location: Option<String>,
    target: &Path,
) -> Result<(), BackupError> {
    if target.exists() {
        return Err(FileError::build_mapper("create", target)(io::ErrorKind::AlreadyExists.into()).into());
    }
    let parent_directory = std::path::absolute(target)?.with_file_name("");
    let staging_directory =
        tempfile::tempdir_in(&parent_directory).map_err(FileError::build_mapper("write in", &parent_directory))?;
    let database_copy = staging_directory.path().join(StateDirectory::DATABASE_FILE);
    // The database is copied first, so that every upload that it references is in the store.
    store::back_up_database(database, &database_copy).await?;
    let output_file = tempfile::NamedTempFile::new_in(staging_directory.path())?;
    let mut archive = Builder::new(BufWriter::new(output_file.as_file()));
    archive.append_file(StateDirectory::DATABASE_FILE, &mut File::open(&database_copy)?)?;

    let file_store = open_file_store(directory, store_location)?;
    for prefix in blob_store::PREFIXES {
        let mut listing = file_store.objects.list(Some(&prefix.into()));
        while let Some(object_metadata) = listing.try_next().await? {
            let object = match file_store.objects.get(&object_metadata.location).await {
                // It was pruned after the listing.
                Err(object_store::Error::NotFound { .. }) => continue,
                result => result?,
            };
            let (size, name) = (object.meta.size, format!("{STORE_PREFIX}{}", object_metadata.location));
            // The `tar` crate writes only the header, since it cannot read from an asynchronous stream.
            archive.append_data(&mut create_header(size), name, io::empty())?;
            let mut content = blob_store::read_object(object);
            while let Some(chunk) = content.try_next().await? {
                archive.get_mut().write_all(&chunk)?;
            }
            archive.get_mut().write_all(&vec![0; (size.next_multiple_of(TAR_BLOCK_BYTES) - size) as usize])?;
        }
    }
    archive.append_data(&mut create_header(0), END_ENTRY, io::empty())?;
    archive.into_inner()?.flush()?;
    output_file.as_file().sync_all()?;
    output_file
        .persist_noclobber(target)
        .map_err(|persist_error| FileError::build_mapper("create", target)(persist_error.error))?;
    Ok(())
}

/// Replaces `database`, and adds the backup's files to the file store.
pub async fn restore_backup(
    directory: &Path,
    database: &Path,
    store_location: Option<String>,
    backup: &Path,
) -> Result<RestoredDatabase, BackupError> {
    let state_directory = StateDirectory::lock(directory).await?.ok_or_else(|| Error::InUse(directory.into()))?;
    let revocation_file = state_directory.get_file_path(StateDirectory::REVOCATION_FILE);
    if !is_tar_archive(backup)? {
        return Ok(store::restore_database(backup, database, &revocation_file).await?);
    }
    let mut archive = Archive::new(File::open(backup)?);
    let last_entry = archive.entries_with_seek()?.map_while(Result::ok).last();
    if last_entry.is_none_or(|entry| *entry.path_bytes() != *END_ENTRY.as_bytes()) {
        return Err(BackupError::Truncated);
    }
    let file_store = open_file_store(directory, store_location)?;
    let mut database_copy = tempfile::NamedTempFile::new_in(directory)?;
    for entry in Archive::new(BufReader::new(File::open(backup)?)).entries()? {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if name == StateDirectory::DATABASE_FILE {
            io::copy(&mut entry, &mut database_copy)?;
        } else if let Some(location) = name.strip_prefix(STORE_PREFIX) {
            // Parsing rejects `..`, so no entry can be written outside the store.
            let path = ObjectPath::parse(location).map_err(object_store::Error::from)?;
            if !file_store.objects.head(&path).await.is_ok_and(|object_metadata| object_metadata.size == entry.size()) {
                file_store.write_object(path, stream::iter(read_chunks(entry)), || Ok(())).await?;
            }
        }
    }
    Ok(store::restore_database(database_copy.path(), database, &revocation_file).await?)
}

fn is_tar_archive(path: &Path) -> Result<bool, FileError> {
    let (file, mut magic) = (File::open(path).map_err(FileError::build_mapper("read", path))?, [0; TAR_MAGIC.len()]);
    Ok(file.read_exact_at(&mut magic, TAR_MAGIC_OFFSET).is_ok() && magic == *TAR_MAGIC)
}

fn read_chunks(mut reader: impl Read) -> impl Iterator<Item = Result<Bytes, Problem>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match reader.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk) {
            Ok(0) => None,
            result => Some(result.map(|_| chunk.into()).map_err(blob_store::build_file_store_error)),
        }
    })
}
