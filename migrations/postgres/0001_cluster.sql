-- Each `record` is a JSON document, but a container's is a protocol buffer. The other columns exist to be searched.

-- One row. `epoch` rises with each leader, and fences the one before.
CREATE TABLE cluster (
    id BIGINT PRIMARY KEY,
    secret TEXT NOT NULL,
    created BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    stamp BIGINT NOT NULL,
    leader TEXT NOT NULL,
    beat BIGINT NOT NULL,
    -- The highest number of an app that was pruned, so that none is issued twice.
    highest_pruned BIGINT NOT NULL
);

CREATE TABLE managers (id TEXT PRIMARY KEY, url TEXT NOT NULL);
CREATE TABLE tokens (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE nodes (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE uploads (id TEXT PRIMARY KEY, record TEXT NOT NULL);
-- One row, made when the cluster first listens off loopback.
CREATE TABLE authority (id BIGINT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE reservations (id TEXT PRIMARY KEY, record TEXT NOT NULL);

CREATE TABLE apps (
    number BIGINT PRIMARY KEY,
    owner TEXT NOT NULL,
    request_key TEXT,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    -- When it ended; 0 while it is live, and -1 while it is being pruned.
    retired BIGINT NOT NULL,
    -- The cursor up to which its AM has acknowledged its news.
    acknowledged BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX apps_by_retired ON apps (retired, number);
CREATE INDEX apps_by_owner ON apps (owner, number);
CREATE INDEX apps_by_queue ON apps (queue, number);
CREATE INDEX apps_by_state ON apps (state, number);
CREATE INDEX apps_by_request_key ON apps (owner, request_key) WHERE request_key IS NOT NULL;

-- Apart from `apps`, because a spec is large and never changes.
CREATE TABLE specs (app BIGINT PRIMARY KEY, record TEXT NOT NULL);

-- Each app's name and tags in lower case, kept narrow so that a search reads little.
CREATE TABLE titles (app BIGINT PRIMARY KEY, title TEXT NOT NULL);

CREATE TABLE asks (
    app BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    id BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (app, attempt, id)
);

CREATE TABLE containers (
    app BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    serial BIGINT NOT NULL,
    -- A restart loads the row unless its AM has acknowledged this cursor.
    needed_until BIGINT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (app, attempt, serial)
);

-- Lets a restart find the containers that it needs, at less cost to each commit than an index of them.
CREATE TABLE blocks (
    app BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    first_serial BIGINT NOT NULL,
    last_serial BIGINT NOT NULL,
    -- At least the `needed_until` of each container in the block.
    needed_until BIGINT NOT NULL,
    PRIMARY KEY (app, attempt, first_serial)
);
