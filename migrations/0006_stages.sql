-- What a running job is doing. Its worker writes this with its progress.
ALTER TABLE tasks ADD COLUMN stage TEXT;
