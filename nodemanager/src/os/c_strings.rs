//! Converts arguments and paths for system calls.

use std::{ffi::CString, path::Path};

/// Launch validation has already rejected NUL characters.
pub fn to_c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}

pub fn to_c_path(path: &Path) -> CString {
    to_c_string(path.as_os_str().as_encoded_bytes())
}
