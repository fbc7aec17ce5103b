-- Only BIGINT, DOUBLE PRECISION and TEXT, which sqlx's Any driver reads from every engine.
-- Times are milliseconds since 1970, flags are 0 or 1, and documents are JSON text.
-- Ids are UUIDv7, so their order is the order of creation.

-- One row. The store and the queue carry its id too, so that none is used with another's data.
CREATE TABLE installation (
    singleton BIGINT PRIMARY KEY,
    id TEXT NOT NULL
);

CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    -- The sum of its parts, kept up by every transaction that adds or removes one.
    stored_bytes BIGINT NOT NULL DEFAULT 0,
    -- Null leaves a quota to the server's settings.
    max_stored_bytes BIGINT,
    max_queued_jobs BIGINT,
    webhook_secret TEXT
);
INSERT INTO tenants (name) VALUES ('default');

-- A revoked key keeps its row, so that revoking the last one does not open the server to all.
CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    name TEXT,
    sha256 TEXT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT
);

CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    renewed_at BIGINT NOT NULL
);

-- Blobs that are being written. The transaction that names one removes its row here.
CREATE TABLE pending_blobs (
    blob TEXT PRIMARY KEY,
    -- The upload or attempt that is writing it. Null once it is given up, and can only be deleted.
    owner TEXT,
    multipart_id TEXT,
    renewed_at BIGINT NOT NULL
);
CREATE INDEX pending_blobs_by_owner ON pending_blobs (owner);

CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    name TEXT,
    state TEXT NOT NULL,
    -- An upload to /checkpoints stays until it is deleted. Any other goes with its last job.
    pinned BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- When it last received a file or was given to a task.
    used_at BIGINT NOT NULL
);
CREATE INDEX checkpoints_by_tenant ON checkpoints (tenant, id);
CREATE INDEX checkpoints_by_use ON checkpoints (pinned, state, used_at);

-- A file is its parts in order of number. It has a row here once it is whole.
CREATE TABLE files (
    checkpoint_id TEXT NOT NULL REFERENCES checkpoints (id) ON DELETE CASCADE,
    path TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    PRIMARY KEY (checkpoint_id, path)
);

CREATE TABLE parts (
    checkpoint_id TEXT NOT NULL REFERENCES checkpoints (id) ON DELETE CASCADE,
    path TEXT NOT NULL,
    number BIGINT NOT NULL,
    blob TEXT NOT NULL UNIQUE,
    bytes BIGINT NOT NULL,
    sha256 TEXT NOT NULL,
    PRIMARY KEY (checkpoint_id, path, number)
);

-- Work for the workers: jobs, and comparisons.
CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    kind TEXT NOT NULL,
    name TEXT,
    state TEXT NOT NULL,
    request TEXT NOT NULL,
    -- What a job's source held when it was submitted. A worker makes that its checkpoint.
    source TEXT,
    checkpoint_id TEXT,
    output_checkpoint_id TEXT,
    wanted_device TEXT NOT NULL,
    -- The lowest goes first.
    priority BIGINT NOT NULL,
    idempotency_key TEXT,
    request_digest TEXT,
    -- The fence: a worker's write counts only if it names the current attempt.
    attempt BIGINT NOT NULL DEFAULT 0,
    -- Attempts that ended with the death of their process.
    crashes BIGINT NOT NULL DEFAULT 0,
    progress DOUBLE PRECISION NOT NULL DEFAULT 0,
    bytes_per_second BIGINT,
    seconds_left BIGINT,
    worker_id TEXT,
    -- Changes while the worker lives. It is never compared with another host's clock.
    renewed_at BIGINT NOT NULL DEFAULT 0,
    device TEXT,
    engine_version TEXT NOT NULL,
    outcome TEXT,
    error TEXT,
    -- Jobs that reuse a result share its report and its output checkpoint.
    report_blob TEXT,
    use_cache BIGINT NOT NULL,
    cache_key TEXT,
    cached BIGINT NOT NULL DEFAULT 0,
    -- A pending webhook is sent once its job is in a final state.
    webhook_url TEXT,
    webhook_state TEXT,
    webhook_attempts BIGINT NOT NULL DEFAULT 0,
    webhook_due_at BIGINT NOT NULL DEFAULT 0,
    webhook_error TEXT,
    created_at BIGINT NOT NULL,
    started_at BIGINT,
    finished_at BIGINT
);
CREATE INDEX tasks_in_turn ON tasks (state, priority, id);
CREATE INDEX tasks_by_tenant ON tasks (tenant, kind, id);
CREATE INDEX tasks_by_state ON tasks (tenant, state, id);
CREATE INDEX tasks_by_end ON tasks (finished_at);
CREATE INDEX tasks_by_report ON tasks (report_blob);
CREATE INDEX tasks_by_cache_key ON tasks (cache_key);
CREATE INDEX tasks_by_webhook ON tasks (webhook_state, finished_at);
CREATE UNIQUE INDEX tasks_by_idempotency_key ON tasks (tenant, idempotency_key);
CREATE INDEX tasks_by_checkpoint ON tasks (checkpoint_id, id);
CREATE INDEX tasks_by_output ON tasks (output_checkpoint_id);

-- The checkpoints that a task keeps alive: its inputs and its result.
CREATE TABLE task_checkpoints (
    task_id TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    checkpoint_id TEXT NOT NULL REFERENCES checkpoints (id) ON DELETE CASCADE,
    PRIMARY KEY (task_id, checkpoint_id)
);
CREATE INDEX task_checkpoints_by_checkpoint ON task_checkpoints (checkpoint_id);

-- A comparison is not claimed until the jobs in its rows have finished.
CREATE TABLE task_waits (
    task_id TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    awaited_id TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    PRIMARY KEY (task_id, awaited_id)
);
CREATE INDEX task_waits_by_awaited ON task_waits (awaited_id);
