-- App ids that were issued to a client and have not been submitted yet. `record` is the user's name, as JSON.
CREATE TABLE reserved_app_ids (id TEXT PRIMARY KEY, record TEXT NOT NULL);
