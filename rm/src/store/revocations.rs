//! Revoked credentials. Any resource manager may add one, since a revocation is never undone and needs no ordering.

use heddle_protocol::{Name, Timestamp};
use heddle_transport::read_wall_time;

use super::{Result, Store};
use crate::records::Revocation;

pub(super) const SELECT_UNEXPIRED_SQL: &str =
    "SELECT id, owner, expires_at FROM revocations WHERE expires_at > $1 ORDER BY id";

pub(super) fn decode_revocation((id, owner, expires_at): (String, String, i64)) -> Revocation {
    Revocation { id, owner, expires_at: expires_at as u64 }
}

impl Store {
    /// Returns false if the credential was revoked already.
    pub async fn add_revocation(&self, revocation: &Revocation) -> Result<bool> {
        let prune = sqlx::query("DELETE FROM revocations WHERE owner = $1 AND expires_at <= $2");
        prune.bind(&revocation.owner).bind(read_wall_time().as_millis() as i64).execute(&self.pool).await?;
        let insert = sqlx::query(
            "INSERT INTO revocations VALUES ($1, $2, $3) ON CONFLICT (id)
             DO UPDATE SET expires_at = excluded.expires_at WHERE revocations.expires_at < excluded.expires_at",
        );
        let insert = insert.bind(&revocation.id).bind(&revocation.owner).bind(revocation.expires_at as i64);
        Ok(insert.execute(&self.pool).await?.rows_affected() > 0)
    }

    /// Whether a stored revocation has this id and lasts at least as long.
    pub async fn is_revoked(&self, revocation: &Revocation) -> Result<bool> {
        let query = sqlx::query("SELECT id FROM revocations WHERE id = $1 AND expires_at >= $2");
        Ok(query.bind(&revocation.id).bind(revocation.expires_at as i64).fetch_optional(&self.pool).await?.is_some())
    }

    pub async fn list_revocations(&self, now: Timestamp) -> Result<Vec<Revocation>> {
        let rows = sqlx::query_as(SELECT_UNEXPIRED_SQL).bind(now.as_millis() as i64).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(decode_revocation).collect())
    }

    /// How many unexpired revocations a user has caused.
    pub async fn count_revocations(&self, owner: &Name) -> Result<u64> {
        let query =
            sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM revocations WHERE owner = $1 AND expires_at > $2");
        Ok(query.bind(owner.as_str()).bind(read_wall_time().as_millis() as i64).fetch_one(&self.pool).await? as u64)
    }

    /// Returns the generation of the current join token: the first that was not revoked.
    pub async fn get_join_generation(&self) -> Result<u64> {
        let query = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM revocations WHERE owner = $1");
        Ok(query.bind(Revocation::JOIN_TOKEN_OWNER).fetch_one(&self.pool).await? as u64)
    }

    /// Adds the `revocations` that the database lacks, as it does after a restore, and deletes the revoked tokens.
    /// Call this before loading the tokens. Returns the number of revocations added.
    pub async fn reapply_revocations(&self, revocations: &[Revocation]) -> Result<usize> {
        let now = read_wall_time();
        let stored_revocations = self.list_revocations(now).await?;
        let mut all_revocations: std::collections::HashSet<_> = stored_revocations.iter().collect();
        let mut added_count = 0;
        for revocation in revocations.iter().filter(|revocation| revocation.expires_at > now.as_millis()) {
            if all_revocations.insert(revocation) {
                added_count += usize::from(self.add_revocation(revocation).await?);
            }
        }
        for token in self.list_tokens().await? {
            if all_revocations.contains(&Revocation::from_token(&token)) {
                let delete = sqlx::query("DELETE FROM tokens WHERE id = $1");
                delete.bind(token.id.as_str()).execute(&self.pool).await?;
            }
        }
        Ok(added_count)
    }
}
