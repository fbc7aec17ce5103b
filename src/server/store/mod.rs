//! Records in SQL, and bytes in an object store. All of the service's SQL is in this module.
//!
//! [`Records`] is one tenant's view, and all that a request can reach. [`Database`] is the whole.
//!
//! A blob is written and synced before the record that names it is committed, and deleted after
//! that record is gone. A crash can therefore leave only blobs that no record names.

mod attempts;
mod backfill;
mod batches;
mod blobs;
mod calibration;
mod checkpoints;
mod damage;
mod database;
mod digests;
mod expiry;
mod finished;
mod keys;
mod layers;
mod pages;
mod parts;
mod pending;
mod publications;
mod records;
mod reserve;
mod rows;
mod tasks;
mod turns;
mod webhooks;
mod workers;

pub use attempts::{AttemptProgress, Completion, Waiting};
pub use blobs::{Blob, BlobReader, BlobWriter, Blobs, Checksums, Part, StoredFile, damage_message};
pub use calibration::NewCalibrationCache;
pub use checkpoints::{CheckpointRow, NewCheckpoint, ToRead};
pub use database::Database;
pub use digests::Digests;
pub use keys::{DEFAULT_TENANT, Tenant};
pub use layers::SavedLayer;
pub use pages::{Listed, Page};
pub use parts::changed_meanwhile;
pub use publications::{CANCELLED, NewPublication, PublicationRow};
pub use records::Records;
pub use reserve::Reserve;
pub use rows::{DeviceClass, Handling, Kind, Priority, PublicationState, State, TaskRow};
pub use tasks::{Idempotency, NewTask, TaskFilter};
pub use webhooks::WebhookState;

/// A row counts as at least this much against the quota.
const ROW_BYTES: i64 = 1024;

pub fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// A lease is alive for as long as its `renewed_at` keeps changing.
#[derive(Clone, PartialEq, Eq, Hash, sqlx::FromRow)]
pub struct Renewal {
    pub id: String,
    pub renewed_at: i64,
}
