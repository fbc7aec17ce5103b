//! A task's row, and the values of its columns.

use serde::Serialize;
use sqlx::FromRow;
use utoipa::ToSchema;

use crate::engine::base::names::{self, Named, named_enum};

named_enum! {
    /// Where a job or a comparison stands. The last three are final.
    pub enum State {
        Queued = "queued",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl State {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

named_enum! {
    #[derive(Default)]
    pub enum Kind {
        #[default]
        Job = "job",
        Comparison = "comparison",
    }
}

named_enum! {
    /// The kind of worker that may run a job. `auto`, the default, is any.
    pub enum DeviceClass {
        Cuda = "cuda",
        Cpu = "cpu",
        Auto = "auto",
    }
}

named_enum! {
    /// Orders a tenant's own jobs: the oldest of the highest priority is next. The default is `normal`.
    pub enum Priority {
        High = "high",
        Normal = "normal",
        Low = "low",
    }
}

named_enum! {
    /// How far a result is on its way to one destination. The last three are final.
    pub enum PublicationState {
        /// The job has not ended, or another result is being written to the same place.
        Pending = "pending",
        /// It is being written, or will be tried again.
        Publishing = "publishing",
        Published = "published",
        Failed = "failed",
        /// The job failed, missed its limits or was cancelled.
        Skipped = "skipped",
    }
}

impl PublicationState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Publishing)
    }
}

macro_rules! stored_by_name {
    ($($enum:ty),*) => {$(
        impl TryFrom<String> for $enum {
            type Error = String;

            fn try_from(name: String) -> Result<Self, String> {
                names::parse(&name)
            }
        }
    )*};
}
stored_by_name!(State, Kind, DeviceClass, PublicationState);

impl Priority {
    /// The stored ranks leave room for more priorities between them.
    pub(super) fn rank(self) -> i64 {
        match self {
            Self::High => -100,
            Self::Normal => 0,
            Self::Low => 100,
        }
    }
}

impl TryFrom<i64> for Priority {
    type Error = String;

    fn try_from(rank: i64) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|priority| priority.rank() == rank);
        found.copied().ok_or_else(|| format!("unknown priority {rank}"))
    }
}

/// The options that decide when and where a job runs, and not what it makes.
#[derive(Clone, Serialize, ToSchema)]
pub struct Handling {
    #[schema(required = false)]
    pub device: DeviceClass,
    #[schema(required = false)]
    pub priority: Priority,
    /// Set it to false to compute a result even though the same one is stored.
    #[schema(required = false)]
    pub cache: bool,
    /// Gets a signed POST when the job ends. Its host has to be one that the operator allows.
    pub webhook_url: Option<String>,
}

impl Default for Handling {
    fn default() -> Self {
        Self {
            device: DeviceClass::Auto,
            priority: Priority::Normal,
            cache: true,
            webhook_url: None,
        }
    }
}

#[derive(Clone, FromRow)]
pub struct TaskRow {
    pub id: String,
    pub tenant: String,
    #[sqlx(try_from = "String")]
    pub kind: Kind,
    pub name: Option<String>,
    #[sqlx(try_from = "String")]
    pub state: State,
    pub request: String,
    pub batch_id: Option<String>,
    pub has_deleted_failure: i64,
    pub source: Option<String>,
    pub checkpoint_id: Option<String>,
    pub output_checkpoint_id: Option<String>,
    #[sqlx(try_from = "String")]
    pub wanted_device: DeviceClass,
    #[sqlx(try_from = "i64")]
    pub priority: Priority,
    pub attempt: i64,
    pub stage: Option<String>,
    pub progress: f64,
    pub bytes_per_second: Option<i64>,
    pub seconds_left: Option<i64>,
    pub device: Option<String>,
    pub engine_version: String,
    pub outcome: Option<String>,
    pub error: Option<String>,
    pub report_blob: Option<String>,
    pub report_bytes: Option<i64>,
    pub report_checksums: Option<String>,
    pub use_cache: i64,
    pub cached: i64,
    pub webhook_url: Option<String>,
    pub webhook_state: Option<String>,
    pub webhook_attempts: i64,
    pub webhook_error: Option<String>,
    pub created_at: i64,
    pub started_at: Option<i64>,
    pub finished_at: Option<i64>,
}

impl TaskRow {
    pub fn handling(&self) -> Handling {
        Handling {
            device: self.wanted_device,
            priority: self.priority,
            cache: self.use_cache != 0,
            webhook_url: self.webhook_url.clone(),
        }
    }
}
