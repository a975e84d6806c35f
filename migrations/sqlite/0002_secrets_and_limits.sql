-- The encrypted values of each app's `secret_env`. The commit that ends the app deletes its row.
CREATE TABLE secrets (app INTEGER PRIMARY KEY, record BLOB NOT NULL);

-- Credentials that are no longer accepted. A row is needed until its credential would have expired.
CREATE TABLE revocations (id TEXT PRIMARY KEY, owner TEXT NOT NULL, expires_at BIGINT NOT NULL);
CREATE INDEX revocations_by_owner ON revocations (owner, expires_at);

-- An estimate of the bytes that the app's rows take in all tables.
ALTER TABLE apps ADD COLUMN size BIGINT NOT NULL DEFAULT 0;
UPDATE apps SET size = LENGTH(record)
    + COALESCE((SELECT LENGTH(specs.record) FROM specs WHERE specs.app = apps.number), 0)
    + COALESCE((SELECT SUM(LENGTH(containers.record)) FROM containers WHERE containers.app = apps.number), 0);
CREATE INDEX ended_apps_by_owner ON apps (owner, retired, size) WHERE retired > 0;
