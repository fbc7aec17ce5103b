-- Checksums are the CRC-32 of each 64 KiB of a blob, little-endian, in base64. They are null for
-- what an earlier release stored.
ALTER TABLE parts ADD COLUMN checksums TEXT;
ALTER TABLE saved_layers ADD COLUMN checksums TEXT;
ALTER TABLE tasks ADD COLUMN report_checksums TEXT;
ALTER TABLE tasks ADD COLUMN report_bytes BIGINT;

-- When a read found the part's bytes changed or gone.
ALTER TABLE parts ADD COLUMN damaged_at BIGINT;
CREATE INDEX damaged_parts ON parts (checkpoint_id) WHERE damaged_at IS NOT NULL;
-- An earlier release made the result, with no check, from an input that was later found damaged.
ALTER TABLE tasks ADD COLUMN input_damaged BIGINT NOT NULL DEFAULT 0;

-- Rises each time that a worker takes one of the tenant's tasks. The lowest goes next.
ALTER TABLE tenants ADD COLUMN last_turn BIGINT NOT NULL DEFAULT 0;
CREATE INDEX tasks_of_tenant_in_turn ON tasks (state, tenant, priority, id);

-- What each row has added to its tenant's stored bytes. An earlier release's rows added nothing.
ALTER TABLE tasks ADD COLUMN charged_bytes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE task_texts ADD COLUMN charged_bytes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE calibration_notes ADD COLUMN charged_bytes BIGINT NOT NULL DEFAULT 0;
-- A part counts as 1 KiB at the least, and so does a checkpoint that was opened empty. This is what
-- that added.
ALTER TABLE parts ADD COLUMN padding_bytes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE checkpoints ADD COLUMN padding_bytes BIGINT NOT NULL DEFAULT 0;

DELETE FROM task_texts WHERE task_id IN (SELECT id FROM tasks WHERE finished_at IS NOT NULL);

-- A replaced secret still signs webhooks for a while, beside the new one.
ALTER TABLE tenants ADD COLUMN old_webhook_secret TEXT;
ALTER TABLE tenants ADD COLUMN webhook_secret_replaced_at BIGINT NOT NULL DEFAULT 0;
