-- The texts that a job calibrates or evaluates on. Its request holds only their digests, so that
-- listing jobs stays cheap. They go when an attempt ends the job, or else with the job.
CREATE TABLE task_texts (
    task_id TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (task_id, name)
);

-- What a checkpoint's latest calibration learned. Losing a row costs time and nothing else.
CREATE TABLE calibration_notes (
    checkpoint_id TEXT PRIMARY KEY REFERENCES checkpoints (id) ON DELETE CASCADE,
    -- Of the engine's version, the kind of device and the text.
    digest TEXT NOT NULL,
    -- CBOR, in base64.
    notes TEXT NOT NULL
);
