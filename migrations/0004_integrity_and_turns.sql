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
