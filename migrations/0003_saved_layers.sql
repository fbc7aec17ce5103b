-- What a calibration has finished, so that a later attempt can go on from there. The bytes count
-- against the tenant's quota. Losing rows costs time and nothing else.
CREATE TABLE saved_layers (
    task_id TEXT NOT NULL REFERENCES tasks (id),
    name TEXT NOT NULL,
    -- Of the input, the options, the engine's version and the kind of device.
    digest TEXT NOT NULL,
    blob TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    PRIMARY KEY (task_id, name)
);
