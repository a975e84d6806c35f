//! SHA-256 hashes.

use aws_lc_rs::digest;

/// The SHA-256 hash, in hex.
pub fn compute_sha256(bytes: &[u8]) -> String {
    let mut hasher = Hasher::default();
    hasher.update(bytes);
    hasher.into_hex()
}

/// SHA-256 of a stream.
#[derive(Clone)]
pub struct Hasher(digest::Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn into_hex(self) -> String {
        hex::encode(self.0.finish())
    }
}
