//! Puts cached files in a work directory, in such a way that no write there reaches the cache.
//!
//! Large files are mounted as overlays in the container's own mount namespace, which requires root. The others are
//! copied, which on XFS and Btrfs shares the blocks.

use std::{
    collections::HashSet,
    ffi::CString,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::{FileType, OFlags, Stat, readlinkat};

use super::container_directory::{ContainerDirectory, change_owner};
use crate::{
    localization::messages::{CONTENT_NAME, FetchSummary},
    os::{accounts::AccountIdentity, c_strings::to_c_path},
    storage::file_tree::{FileTree, TreeEntry},
    supervisor::process::launcher::Mount,
};

/// Below this size a copy is faster than a mount. Each entry counts as one block.
const MIN_MOUNTED_BYTES: u64 = 1 << 20;
/// More than one tick of the clock that file times are taken from.
const FILE_TIME_RESOLUTION: Duration = Duration::from_millis(20);

pub struct LocalizationItem {
    pub name: String,
    /// A directory in the cache.
    pub cache_directory: PathBuf,
    pub summary: FetchSummary,
}

/// The files localized into a work directory, recorded to distinguish them from those that the container creates.
#[derive(Debug, Default)]
pub struct LocalizedFiles {
    /// The index and the name of each item that is an overlay.
    pub overlays: Vec<(usize, String)>,
    copy_fingerprints: HashSet<u64>,
}

fn compute_fingerprint(path: &Path, stat: &Stat) -> u64 {
    let mut hasher = DefaultHasher::new();
    (path, stat.st_ino, stat.st_size, stat.st_mtime, stat.st_mtime_nsec).hash(&mut hasher);
    hasher.finish()
}

impl LocalizedFiles {
    pub fn is_unchanged_copy(&self, entry: &TreeEntry) -> bool {
        self.copy_fingerprints.contains(&compute_fingerprint(entry.path, entry.stat))
    }
}

/// The user must not own `work_directory` yet, or they could substitute a link. Returns the mounts that the container
/// must perform from within that directory.
pub fn populate_work_directory(
    work_directory: &Path,
    items: &[LocalizationItem],
    identity: &AccountIdentity,
    may_mount: bool,
) -> io::Result<(Vec<Mount>, LocalizedFiles)> {
    let (mut mounts, mut localized_files) = (Vec::new(), LocalizedFiles::default());
    for (index, item) in items.iter().enumerate() {
        let target = work_directory.join(&item.name);
        let mut parents: Vec<_> = target.ancestors().skip(1).take_while(|parent| *parent != work_directory).collect();
        while let Some(parent) = parents.pop() {
            fs::create_dir_all(parent).and_then(|()| change_owner(parent, identity))?;
        }
        if may_mount && item.summary.byte_count >= MIN_MOUNTED_BYTES {
            mounts.extend(prepare_overlay(work_directory, index, item)?);
            localized_files.overlays.push((index, item.name.clone()));
        } else {
            copy_item(work_directory, item, identity, &mut localized_files)?;
        }
    }
    Ok((mounts, localized_files))
}

/// An overlay's layers are directories, so it covers the whole entry, and its content is bound from there.
/// Every path that is mounted is the daemon's alone.
fn prepare_overlay(work_directory: &Path, index: usize, item: &LocalizationItem) -> io::Result<[Mount; 2]> {
    let [upper, scratch, merged] =
        ["upper", "scratch", "merged"].map(|layer| ContainerDirectory::get_overlay_path(index).join(layer));
    for layer in [&upper, &scratch, &merged] {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(work_directory.join(layer))?;
    }
    let target = work_directory.join(&item.name);
    match fs::symlink_metadata(item.cache_directory.join(CONTENT_NAME))?.file_type() {
        content if content.is_dir() => fs::create_dir(&target)?,
        content if content.is_file() => drop(File::create(&target)?),
        _ => return Err(io::Error::other("its cache entry was replaced by a link")),
    }
    // Relative paths keep the operator's commas and colons out of the options.
    let lower_directory: PathBuf = item.cache_directory.iter().skip(item.cache_directory.iter().count() - 2).collect();
    let options = format!(
        "lowerdir=../../../{},upperdir={},workdir={},redirect_dir=on",
        lower_directory.display(),
        upper.display(),
        scratch.display()
    );
    let overlay = Mount::Overlay { target: to_c_path(&merged), options: CString::new(options)? };
    Ok([
        overlay,
        Mount::Bind { source: to_c_path(&merged.join(CONTENT_NAME)), target: to_c_path(Path::new(&item.name)) },
    ])
}

/// The user owns the content, so no link in it is followed.
fn copy_item(
    work_directory: &Path,
    item: &LocalizationItem,
    identity: &AccountIdentity,
    localized_files: &mut LocalizedFiles,
) -> io::Result<()> {
    let tree = FileTree::open(&item.cache_directory)?;
    let mut copy_entry = |entry: &TreeEntry| {
        let Ok(content_path) = entry.path.strip_prefix(CONTENT_NAME) else { return Ok(false) };
        let relative_path: PathBuf = Path::new(&item.name).components().chain(content_path.components()).collect();
        let target = work_directory.join(&relative_path);
        match entry.get_file_type() {
            FileType::Directory => fs::create_dir(&target)?,
            FileType::Symlink if content_path.as_os_str().is_empty() => {
                return Err(io::Error::other("its cache entry was replaced by a link"));
            }
            FileType::Symlink => rustix::fs::symlink(readlinkat(entry.parent, entry.name, Vec::new())?, &target)?,
            _ => copy_file(File::from(tree.open_relative_path(entry.path, OFlags::NONBLOCK)?), &target, identity)?,
        }
        change_owner(&target, identity)?;
        localized_files.copy_fingerprints.insert(compute_fingerprint(&relative_path, &rustix::fs::lstat(&target)?));
        io::Result::Ok(true)
    };
    tree.walk_entries(&mut copy_entry).into_result()
}

fn copy_file(mut source: File, target: &Path, identity: &AccountIdentity) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;

    let metadata = source.metadata()?;
    if !metadata.is_file() || identity.target_ids.as_ref().is_some_and(|ids| ids.uid != metadata.uid()) {
        return Err(io::Error::other("its cache entry holds a file of another account"));
    }
    let mut copy = File::options().write(true).create_new(true).mode(metadata.mode() & 0o777).open(target)?;
    io::copy(&mut source, &mut copy)?;
    // A write by the container must change the time, even within this tick.
    let (modified, now) = (metadata.modified()?, SystemTime::now());
    let is_recent = now.duration_since(modified).is_ok_and(|age| age < FILE_TIME_RESOLUTION);
    copy.set_modified(if is_recent { modified - FILE_TIME_RESOLUTION } else { modified })
}
