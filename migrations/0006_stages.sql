-- What a running job is doing. Its worker writes this with its progress.
ALTER TABLE tasks ADD COLUMN stage TEXT;

-- Set on a batch's comparison when a job that failed its verdict is deleted. The batch then never passes.
ALTER TABLE tasks ADD COLUMN has_deleted_failure BIGINT NOT NULL DEFAULT 0;

-- Who last wrote to each place, as `publications.place` names it. A row outlasts its job.
CREATE TABLE place_owners (
    place TEXT PRIMARY KEY,
    tenant TEXT NOT NULL
);
INSERT INTO place_owners (place, tenant)
SELECT p.place, MIN(t.tenant) FROM publications p JOIN tasks t ON t.id = p.task_id
WHERE p.state = 'published' AND NOT EXISTS (
    SELECT 1 FROM publications later
    WHERE later.place = p.place AND later.state = 'published' AND later.finished_at > p.finished_at
)
GROUP BY p.place;
