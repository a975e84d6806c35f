//! Writes the files of a generated launch. They may hold secrets, so only their owner can read them.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

pub struct GeneratedFile {
    /// Relative, and without `..`. Missing parent directories are created.
    pub path: PathBuf,
    pub content: FileContent,
}

pub enum FileContent {
    Directory,
    Bytes(Vec<u8>),
    /// It is skipped if its path exists.
    Symlink(PathBuf),
}

/// `owner` is a uid and a gid. Shipped files may include symbolic links and the caller may be root, so no link below
/// `root` is followed. That holds only while the user cannot change the directories on each file's path.
pub fn write_generated_files(root: &Path, files: &[GeneratedFile], owner: Option<(u32, u32)>) -> io::Result<()> {
    let set_owner = |path: &Path| owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)));
    let ensure_directory = |path: &Path| match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(()),
        _ => fs::DirBuilder::new().mode(0o700).create(path).and_then(|()| set_owner(path)),
    };
    let write_file = |file: &GeneratedFile| {
        let mut parent = root.to_owned();
        for name in file.path.parent().into_iter().flatten() {
            parent.push(name);
            ensure_directory(&parent)?;
        }
        let path = root.join(&file.path);
        match &file.content {
            FileContent::Directory => return ensure_directory(&path),
            FileContent::Bytes(bytes) => {
                File::options().write(true).create_new(true).mode(0o600).open(&path)?.write_all(bytes)?
            }
            FileContent::Symlink(target) => match symlink(target, &path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
                result => result?,
            },
        }
        set_owner(&path)
    };
    files.iter().try_for_each(|file| {
        write_file(file).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", file.path.display())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shipped_symbolic_link_is_not_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let [root, outside] = ["root", "outside"].map(|name| scratch.path().join(name));
        [&root, &outside].into_iter().try_for_each(fs::create_dir).unwrap();
        symlink(&outside, root.join("directory")).unwrap();
        symlink(outside.join("file"), root.join("file")).unwrap();
        let write_file = |path: &str| {
            write_generated_files(
                &root,
                &[GeneratedFile { path: path.into(), content: FileContent::Bytes(vec![1]) }],
                None,
            )
        };
        assert!(write_file("directory/file").is_err() && write_file("file").is_err());
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
        write_file("new/file").unwrap();
        assert_eq!(fs::read(root.join("new/file")).unwrap(), [1]);
    }
}
