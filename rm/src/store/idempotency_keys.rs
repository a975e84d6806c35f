//! Finds the app that an earlier submission with the same idempotency key created.
//!
//! Nearly every key is new, and a database read would delay each launch. So each user's highest key is cached, and a
//! higher key needs no read. The client library's keys begin with a timestamp for this reason.

use std::collections::HashMap;

use heddle_protocol::Name;
use parking_lot::Mutex;

use super::{Result, Store, decode_json};
use crate::records::AppRow;

/// For each user that has submitted since startup, an upper bound on the stored keys.
#[derive(Default)]
pub(super) struct HighestKeys(Mutex<HashMap<Name, String>>);

impl HighestKeys {
    /// Returns whether `key` is higher than all earlier keys of `user`. `None` before [`Self::insert_if_absent`].
    fn update_highest_key(&self, user: &Name, key: &str) -> Option<bool> {
        let mut keys_by_user = self.0.lock();
        let highest_key = keys_by_user.get_mut(user)?;
        let is_higher = key > highest_key.as_str();
        if is_higher {
            *highest_key = key.into();
        }
        Some(is_higher)
    }

    fn insert_if_absent(&self, user: &Name, stored_key: String) {
        self.0.lock().entry(user.clone()).or_insert(stored_key);
    }
}

impl Store {
    /// Must be called for every submission that has a key, to keep the cache correct.
    pub async fn find_app_by_idempotency_key(&self, user: &Name, key: &str) -> Result<Option<AppRow>> {
        if self.is_definitely_new_key(user, key).await? {
            return Ok(None);
        }
        let query =
            sqlx::query_scalar("SELECT record FROM apps WHERE owner = $1 AND request_key = $2 AND retired >= 0");
        query.bind(user.as_str()).bind(key).fetch_optional(&self.pool).await?.map(decode_json).transpose()
    }

    async fn is_definitely_new_key(&self, user: &Name, key: &str) -> Result<bool> {
        // Another resource manager may have stored keys in a PostgreSQL database.
        if self.database.supports_standby() {
            return Ok(false);
        }
        if let Some(is_higher) = self.highest_keys.update_highest_key(user, key) {
            return Ok(is_higher);
        }
        let highest_key_sql =
            "SELECT COALESCE(MAX(request_key), '') FROM apps WHERE owner = $1 AND request_key IS NOT NULL";
        self.highest_keys.insert_if_absent(
            user,
            sqlx::query_scalar(highest_key_sql).bind(user.as_str()).fetch_one(&self.pool).await?,
        );
        Ok(self.highest_keys.update_highest_key(user, key) == Some(true))
    }
}
