-- A batch is a comparison and the jobs that were submitted with it. All of them have the comparison's
-- id here. What the jobs share is in `saved_layers`, under that id.
ALTER TABLE tasks ADD COLUMN batch_id TEXT;
CREATE INDEX tasks_by_batch ON tasks (batch_id, id);

-- Where a job's result is to go.
CREATE TABLE publications (
    task_id TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    number BIGINT NOT NULL,
    destination TEXT NOT NULL,
    -- The same for destinations that are one place, and only for those.
    place TEXT NOT NULL,
    state TEXT NOT NULL,
    -- While an attempt runs, only it or its lease's end may free the place. Cancelling just asks it to.
    is_running BIGINT NOT NULL DEFAULT 0,
    is_cancelled BIGINT NOT NULL DEFAULT 0,
    -- The fence: a publisher's write counts only if it names the current attempt.
    attempts BIGINT NOT NULL DEFAULT 0,
    -- When the next attempt may start. A publisher that lives keeps putting it off.
    due_at BIGINT NOT NULL DEFAULT 0,
    -- Set once the place has been found free. JSON: what a later attempt has to clean up.
    footprint TEXT,
    error TEXT,
    finished_at BIGINT,
    PRIMARY KEY (task_id, number)
);
CREATE INDEX publications_by_state ON publications (state, due_at);
-- Two results are never written to one place at a time.
CREATE UNIQUE INDEX publications_under_way ON publications (place) WHERE state = 'publishing';
