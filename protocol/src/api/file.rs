//! Files that are placed in a container's work directory before it starts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Timestamp;

const MAX_FILE_COUNT: usize = 1000;
const ARCHIVE_SUFFIXES: [&str; 6] = [".tar.gz", ".tgz", ".tar.zst", ".tar", ".zip", ".jar"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSpec {
    /// `upload:SHA256`, or a `file://`, `http://`, `https://`, `s3://` or `hdfs://` URL. The command and the
    /// library also take a local path, which they upload.
    pub source: String,
    /// The path in the work directory. By default the last component of `source`, without an archive's suffix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The source is a tar, tar.gz, tar.zst or zip archive, and `name` is the directory to extract it into.
    #[serde(default)]
    pub unpack: bool,
    /// The source must have this hash. If set, nodes cache the file for the user's later apps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// A `file://` or `hdfs://` source must have this modification time. If set, nodes cache the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source<'a> {
    /// A path on the client.
    Local(&'a str),
    /// The SHA-256 hash of an upload.
    Upload(&'a str),
    /// Fetched by the node.
    Url(&'a str),
}

/// The response to `PUT` and `GET /uploads/{sha256}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    /// The value to use as a file's `source`.
    pub source: String,
    pub size_bytes: u64,
    pub used_at: Timestamp,
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl FileSpec {
    /// The name of the directory that the node reserves for its own files.
    pub const RESERVED_NAME: &str = ".heddle";

    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), name: None, unpack: false, sha256: None, modified: None }
    }

    /// The suffix of `path`, if it is that of an archive that a node can unpack.
    pub fn find_archive_suffix(path: &str) -> Option<&'static str> {
        ARCHIVE_SUFFIXES.into_iter().find(|suffix| path.ends_with(suffix))
    }

    pub fn parse_source(&self) -> Source<'_> {
        match self.source.strip_prefix("upload:") {
            Some(hash) => Source::Upload(hash),
            None if self.source.contains("://") => Source::Url(&self.source),
            None => Source::Local(&self.source),
        }
    }

    /// Returns the SHA-256 hash that the content must have, if known.
    pub fn get_expected_hash(&self) -> Option<&str> {
        if let Source::Upload(hash) = self.parse_source() { Some(hash) } else { self.sha256.as_deref() }
    }

    pub fn get_name(&self) -> &str {
        self.name.as_deref().unwrap_or_else(|| {
            let path = if let Source::Url(url) = self.parse_source() {
                url.split(['?', '#']).next().unwrap_or(url)
            } else {
                &self.source
            };
            let last_component = path.trim_end_matches('/').rsplit('/').next().unwrap_or(path);
            Self::find_archive_suffix(last_component)
                .filter(|_| self.unpack)
                .and_then(|suffix| last_component.strip_suffix(suffix))
                .unwrap_or(last_component)
        })
    }

    /// Returns the name for messages, which every user can read. The default name of a URL with no path would
    /// contain its password, so that URL is redacted.
    pub fn get_display_name(&self) -> String {
        match (self.parse_source(), self.get_name()) {
            (Source::Url(url), name) if self.name.is_none() && !crate::redact_url(url).contains(name) => {
                crate::redact_url(url)
            }
            (_, name) => name.into(),
        }
    }

    /// Errors name the file rather than its source, which may contain a password.
    fn validate(&self) -> Result<(), String> {
        let (path, name) = (self.get_name(), self.get_display_name());
        let is_valid_component = |component: &str| {
            !["", ".", "..", Self::RESERVED_NAME].contains(&component)
                && component.len() <= 255
                && !component.contains('\0')
        };
        match self.parse_source() {
            _ if !path.split('/').all(is_valid_component) || path.len() > 1024 => {
                Err(format!("the name {name:?} must be a path inside the work directory"))
            }
            _ if self.get_expected_hash().is_some_and(|hash| !is_sha256(hash)) => {
                Err(format!("the hash of {name:?} must be 64 lower-case hex digits"))
            }
            Source::Local(_) => {
                Err(format!("{name:?} is a local path; upload it with `heddle submit` or PUT /uploads, or give a URL"))
            }
            Source::Url(url)
                if !["file:///", "http://", "https://", "s3://", "hdfs://"]
                    .iter()
                    .any(|scheme| url.starts_with(scheme)) =>
            {
                Err(format!("the source of {name:?} must begin with file:///, http://, https://, s3:// or hdfs://"))
            }
            _ if self.modified.is_some()
                && !["file:", "hdfs:"].iter().any(|scheme| self.source.starts_with(scheme)) =>
            {
                Err(format!("{name:?} has `modified`, which is for file:// and hdfs:// only; give `sha256` instead"))
            }
            Source::Url(_) | Source::Upload(_) => Ok(()),
        }
    }

    pub(crate) fn check_ranges(files: &[Self]) -> Result<(), String> {
        files.iter().filter_map(|file| file.modified).try_for_each(|time| time.check_range("files: modified"))
    }

    pub(crate) fn validate_files(files: &[Self], working_dir: Option<&str>) -> Result<(), String> {
        if files.len() > MAX_FILE_COUNT {
            return Err(format!(
                "files can list at most {MAX_FILE_COUNT} sources; upload a directory or an archive instead"
            ));
        }
        if !files.is_empty() && working_dir.is_some() {
            return Err("files are placed in the container's work directory, so working_dir cannot also be set".into());
        }
        files.iter().try_for_each(Self::validate).map_err(|cause| format!("files: {cause}"))?;
        Self::check_ranges(files)?;
        let mut names = BTreeSet::new();
        let duplicate_name = files.iter().map(Self::get_name).filter(|name| !names.insert(*name)).last();
        let find_nested_name = || {
            names
                .iter()
                .copied()
                .find(|name| name.match_indices('/').any(|(slash_index, _)| names.contains(&name[..slash_index])))
        };
        duplicate_name.or_else(find_nested_name).map_or(Ok(()), |name| {
            Err(format!("files: {name:?} is taken by, or inside, another file; give it its own `name`"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_default_to_the_source_and_stay_inside_the_work_directory() {
        let archive = FileSpec { unpack: true, ..FileSpec::new("https://host/dir/env.tar.gz?signature=a/b") };
        assert_eq!(
            [archive.get_name(), FileSpec::new("data/").get_name(), FileSpec::new("s3://bucket/a.zip").get_name()],
            ["env", "data", "a.zip"]
        );
        let build_file_spec = |name: &str| FileSpec { name: Some(name.into()), ..archive.clone() };
        assert_eq!(FileSpec::validate_files(&[build_file_spec("a/b"), build_file_spec("a/c")], None), Ok(()));
        for names in [&["../a"][..], &["/a"], &[""], &[".heddle"], &["a", "a"], &["a/b", "a"]] {
            assert!(
                FileSpec::validate_files(&names.iter().map(|name| build_file_spec(name)).collect::<Vec<_>>(), None)
                    .is_err(),
                "{names:?}"
            );
        }
    }
}
