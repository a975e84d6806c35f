//! The file that keeps revocations when the database is restored.

use std::{collections::BTreeMap, io, path::Path};

use heddle_transport::{
    files::{self, FileError},
    read_wall_time,
};

use crate::records::Revocation;

/// A missing file holds no revocations.
pub fn read_revocation_file(path: &Path) -> Result<Vec<Revocation>, FileError> {
    match files::read_text(path) {
        Ok(text) => serde_json::from_str(&text).map_err(|error| {
            let remedy = "delete it, unless the database has been restored since the last revocation";
            FileError::build_mapper("read", path)(io::Error::other(format!("it is damaged ({error}); {remedy}")))
        }),
        Err(error) if error.cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Adds `revocations` to the file, and drops those that have expired.
pub fn extend_revocation_file(path: &Path, revocations: Vec<Revocation>) -> Result<(), FileError> {
    let mut merged_revocations = read_revocation_file(path)?;
    merged_revocations.extend(revocations);
    let now = read_wall_time().as_millis();
    merged_revocations.retain(|revocation| revocation.expires_at > now);
    merged_revocations.sort_by_key(|revocation| revocation.expires_at);
    let revocations_by_id: BTreeMap<_, _> =
        merged_revocations.iter().map(|revocation| (&revocation.id, revocation)).collect();
    files::write_private_file(
        path,
        serde_json::to_vec(&Vec::from_iter(revocations_by_id.values())).expect("revocations are serializable"),
    )
}
