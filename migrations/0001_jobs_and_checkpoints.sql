-- Only BIGINT, DOUBLE PRECISION and TEXT, which sqlx's Any driver reads from every engine.
-- Times are milliseconds since 1970, flags are 0 or 1, and documents are JSON text.
-- Ids are UUIDv7, so their order is the order of creation.

CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY,
    name TEXT,
    state TEXT NOT NULL,
    -- An upload to /checkpoints stays until it is deleted. Any other goes with its last job.
    pinned BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);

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
    kind TEXT NOT NULL,
    name TEXT,
    state TEXT NOT NULL,
    request TEXT NOT NULL,
    -- What a job's source held when it was submitted. A worker makes that its checkpoint.
    source TEXT,
    checkpoint_id TEXT,
    output_checkpoint_id TEXT,
    -- The fence: a worker's write counts only if it names the current attempt.
    attempt BIGINT NOT NULL DEFAULT 0,
    -- Attempts that ended with the death of their process.
    crashes BIGINT NOT NULL DEFAULT 0,
    progress DOUBLE PRECISION NOT NULL DEFAULT 0,
    device TEXT,
    engine_version TEXT NOT NULL,
    outcome TEXT,
    error TEXT,
    report_blob TEXT,
    created_at BIGINT NOT NULL,
    started_at BIGINT,
    finished_at BIGINT
);
CREATE INDEX tasks_by_state ON tasks (state, id);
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
