//! Replaces a launch of one of Heddle's own subcommands by generated files and a command, which saves an exec.
//!
//! The supervisor owns the mechanism. The generator, which the binary supplies, knows what the files mean.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use heddle_protocol::Env;
use rustix::fs::FileType;

use super::work_directory::{generated_files::GeneratedFile, population::LocalizationItem};
use crate::{
    localization::messages::CONTENT_NAME,
    os::accounts::{AccountIdentity, run_with_file_permissions},
    storage::file_tree::FileTree,
    supervisor_protocol::ProcessSpec,
};

/// Bounds the supervisor's memory, since an archive can have millions of entries.
const MAX_PROGRAM_LIST_BYTES: usize = 16 << 20;

pub type FileOpener<'a> = &'a dyn Fn() -> io::Result<File>;

#[derive(Debug, Clone, Copy)]
pub struct LaunchGenerator {
    /// The subcommand whose launches it replaces.
    pub subcommand: &'static str,
    /// Selects [`LaunchInputs::non_executable_programs`] by a file's path and content.
    pub is_program: fn(&Path, FileOpener) -> bool,
    /// It runs in the supervisor, with the file rights of the container's account. It must open no path that a user
    /// chose, because that could block one of the supervisor's threads forever.
    pub generate_launch: fn(LaunchInputs) -> io::Result<GeneratedLaunch>,
}

pub struct LaunchInputs {
    pub work_directory: PathBuf,
    /// The variables that the operator has set.
    pub node_env: Env,
    /// The environment that the subcommand would have had. The user can set any variable in it.
    pub container_env: Env,
    /// The shipped programs that their owner may not execute, relative to `work_directory`.
    pub non_executable_programs: Vec<PathBuf>,
}

pub struct GeneratedLaunch {
    pub command: Vec<String>,
    /// The whole environment of `command`.
    pub env: Env,
    pub work_files: Vec<GeneratedFile>,
    pub log_files: Vec<GeneratedFile>,
}

impl LaunchGenerator {
    /// Files are generated only in a container's own work directory, so any other launch runs the subcommand.
    pub(super) fn accepts_process(&self, ProcessSpec { is_built_in, config, .. }: &ProcessSpec) -> bool {
        *is_built_in
            && config.command.get(1..).is_some_and(|arguments| arguments == [self.subcommand])
            && config.working_dir.is_none()
            && config.caller.is_none()
    }

    /// Fills in `inputs.non_executable_programs` from `items`, and calls the generator. It blocks on the disk.
    pub(super) fn run_generator(
        &self,
        mut inputs: LaunchInputs,
        items: &[LocalizationItem],
        identity: &AccountIdentity,
    ) -> io::Result<GeneratedLaunch> {
        inputs.non_executable_programs = self.list_non_executable_programs(items)?;
        run_with_file_permissions(identity, || (self.generate_launch)(inputs))
    }

    /// It reads the cache, because an overlay is mounted only in the container's own namespace.
    fn list_non_executable_programs(&self, items: &[LocalizationItem]) -> io::Result<Vec<PathBuf>> {
        let (mut programs, mut byte_count) = (Vec::new(), 0);
        for item in items {
            let tree = FileTree::open(&item.cache_directory)?;
            tree.walk_entries(|entry| {
                let Ok(inner_path) = entry.path.strip_prefix(CONTENT_NAME) else { return Ok(false) };
                if entry.get_file_type() == FileType::RegularFile
                    && entry.stat.st_mode & 0o100 == 0
                    && byte_count < MAX_PROGRAM_LIST_BYTES
                {
                    let path: PathBuf = Path::new(&item.name).components().chain(inner_path.components()).collect();
                    if (self.is_program)(&path, &|| tree.open_file(entry.path)) {
                        byte_count += path.as_os_str().len() + size_of::<PathBuf>();
                        programs.push(path);
                    }
                }
                Ok(true)
            });
        }
        Ok(programs)
    }
}
