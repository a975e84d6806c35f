//! Which localized files must be executable.

use std::{fs, io::Read, os::unix::fs::PermissionsExt, path::Path};

use heddle_nodemanager::supervisor::FileOpener;

/// YARN makes every localized file executable, whatever mode its archive recorded. Changing a file's mode copies it
/// out of the node's cache, so only scripts and native programs are changed here.
pub(super) fn make_programs_executable(path: &Path) {
    let Ok(metadata) = path.symlink_metadata() else { return };
    if metadata.is_dir() {
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| make_programs_executable(&entry.path()));
    } else if metadata.is_file()
        && metadata.permissions().mode() & 0o100 == 0
        && is_program(path, &|| fs::File::open(path))
    {
        // If this fails, only a command that runs the file fails, and it names the file.
        _ = fs::set_permissions(path, fs::Permissions::from_mode(metadata.permissions().mode() | 0o100));
    }
}

pub(super) fn is_program(path: &Path, open_file: FileOpener) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let extension = name.rsplit_once('.').map(|(_, extension)| extension);
    if matches!(extension, Some("jar" | "class" | "pyc" | "so" | "o")) || name.contains(".so.") {
        return false;
    }
    let mut header = Vec::new();
    _ = open_file().and_then(|file| file.take(4).read_to_end(&mut header));
    // A shell also runs a script that has no `#!` line.
    header.starts_with(b"#!") || header == b"\x7fELF" || matches!(extension, Some("sh" | "bash"))
}
