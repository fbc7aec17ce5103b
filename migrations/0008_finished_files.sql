-- The files that a running job has finished, so that a client can fetch them early. The blobs still belong
-- to the attempt, so a row keeps none alive. Losing a row costs time and nothing else.
CREATE TABLE finished_files (
    task_id TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    path TEXT NOT NULL,
    -- A row counts only while this attempt runs.
    attempt BIGINT NOT NULL,
    blob TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    sha256 TEXT NOT NULL,
    checksums TEXT NOT NULL,
    PRIMARY KEY (task_id, path)
);
