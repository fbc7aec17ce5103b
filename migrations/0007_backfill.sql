-- Brings what schemas 1 to 3 stored up to date, so that nothing else has to tell old rows from new.
-- What needs the blobs' bytes is left to `store/backfill.rs`, which finds its work in the two indexes.

-- Every transaction of a running replica locks its tenant first, so none changes what is summed below.
UPDATE tenants SET stored_bytes = 0;

CREATE INDEX parts_to_backfill ON parts (blob) WHERE checksums IS NULL AND damaged_at IS NULL;
CREATE INDEX reports_to_backfill ON tasks (report_blob) WHERE report_blob IS NOT NULL AND report_checksums IS NULL;

-- No later engine can resume from these layers. The next sweep removes their blobs.
DELETE FROM saved_layers WHERE checksums IS NULL;

UPDATE tasks
SET charged_bytes = 1024 + OCTET_LENGTH(request || COALESCE(source, ''))
    + (1 - cached) * OCTET_LENGTH(COALESCE(outcome, ''))
WHERE charged_bytes < 1024 + OCTET_LENGTH(request || COALESCE(source, ''))
    + (1 - cached) * OCTET_LENGTH(COALESCE(outcome, ''));
UPDATE task_texts SET charged_bytes = OCTET_LENGTH(content) WHERE charged_bytes = 0;
UPDATE calibration_notes SET charged_bytes = OCTET_LENGTH(notes) WHERE charged_bytes = 0;
UPDATE parts SET padding_bytes = 1024 - bytes WHERE bytes + padding_bytes < 1024;
UPDATE checkpoints SET padding_bytes = 1024 WHERE state = 'open' AND padding_bytes = 0;

UPDATE tenants SET stored_bytes = totals.bytes
FROM (
    SELECT tenant, SUM(bytes) AS bytes
    FROM (
        SELECT tenant, padding_bytes AS bytes FROM checkpoints
        UNION ALL SELECT c.tenant, p.bytes + p.padding_bytes FROM parts p JOIN checkpoints c ON c.id = p.checkpoint_id
        UNION ALL SELECT c.tenant, n.charged_bytes FROM calibration_notes n JOIN checkpoints c ON c.id = n.checkpoint_id
        UNION ALL SELECT tenant, charged_bytes FROM tasks
        UNION ALL SELECT t.tenant, x.charged_bytes FROM task_texts x JOIN tasks t ON t.id = x.task_id
        UNION ALL SELECT t.tenant, l.bytes FROM saved_layers l JOIN tasks t ON t.id = l.task_id
        -- Jobs that share a report are charged for it once.
        UNION ALL SELECT tenant, MAX(report_bytes) FROM tasks WHERE report_bytes IS NOT NULL GROUP BY tenant, report_blob
    ) AS charges
    GROUP BY tenant
) AS totals
WHERE totals.tenant = tenants.name;
