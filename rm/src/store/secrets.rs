//! Stores the values of an app's `secret_env` separately from its spec, encrypted with AES-256-GCM.
//!
//! A record is the ciphertext followed by a random salt. The key is derived from the salt and the cluster's secret,
//! so each key encrypts one record, and overwriting the salt destroys the values.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hmac, rand,
};
use heddle_protocol::{AppSpec, tokens::Secret};

use super::{Result, StoreError, encode_json};

const SALT_BYTES: usize = 32;
/// A record larger than a page ends in an overflow page. SQLite zeroes such a page when it is freed and never copies
/// it, whereas rebalancing a B-tree can leave copies of a small record behind.
const MIN_PLAINTEXT_BYTES: usize = 4096;

#[derive(Clone)]
pub(super) struct SecretCipher(hmac::Key);

impl SecretCipher {
    pub fn new(cluster_secret: &Secret) -> Self {
        // The cluster's secret also signs tokens, so it is not used directly.
        let key_material = ["secret_env:", cluster_secret.expose()].concat();
        Self(hmac::Key::new(hmac::HMAC_SHA256, key_material.as_bytes()))
    }

    fn derive_key(&self, salt: &[u8]) -> (LessSafeKey, Nonce) {
        let key = UnboundKey::new(&AES_256_GCM, hmac::sign(&self.0, salt).as_ref());
        (LessSafeKey::new(key.expect("HMAC-SHA256 yields 32 bytes")), Nonce::assume_unique_for_key([0; 12]))
    }

    pub fn encrypt_secrets(&self, spec: &AppSpec) -> Vec<u8> {
        let mut record = encode_json(&spec.collect_secrets()).into_bytes();
        record.resize(record.len().max(MIN_PLAINTEXT_BYTES), b' ');
        let mut salt = [0; SALT_BYTES];
        rand::fill(&mut salt).expect("the kernel provides random bytes");
        let (key, nonce) = self.derive_key(&salt);
        key.seal_in_place_append_tag(nonce, Aad::empty(), &mut record).expect("a spec is within AES-GCM's size limit");
        record.extend(salt);
        record
    }

    /// Decrypts `record`, and restores its values in `spec`.
    pub fn decrypt_secrets(&self, mut record: Vec<u8>, spec: &mut AppSpec) -> Result<()> {
        let build_corrupt_error = || StoreError::Corrupt("an app's stored secrets are unreadable".into());
        let salt = record.split_off(record.len().checked_sub(SALT_BYTES).ok_or_else(build_corrupt_error)?);
        let (key, nonce) = self.derive_key(&salt);
        let json = key.open_in_place(nonce, Aad::empty(), &mut record).map_err(|_| build_corrupt_error())?;
        spec.restore_secrets(serde_json::from_slice(json).map_err(|_| build_corrupt_error())?);
        Ok(())
    }
}
