//! A limit on the size of what is stored.

/// In bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SizeLimit {
    pub total: u64,
    pub per_user: u64,
}
