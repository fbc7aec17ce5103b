//! Records in SQL, and bytes in an object store. All of the service's SQL is in this module.
//!
//! A blob is written and synced before the record that names it is committed, and deleted after
//! that record is gone. A crash can therefore leave only blobs that no record names.

mod blobs;
mod checkpoints;
mod parts;
mod tasks;

use std::collections::HashSet;
use std::path::Path;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyPool, Executor};

pub use blobs::{BlobWriter, Blobs};
pub use checkpoints::{CheckpointRow, NewCheckpoint, Part, StoredFile};
pub use tasks::{Completion, Kind, NewTask, State, TaskFilter, TaskRow};

use super::error::Result;

const READ_CONNECTIONS: u32 = 8;
const PATH_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
const PRAGMAS: &str = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; \
                       PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";

type Transaction = sqlx::Transaction<'static, Any>;

pub struct Records {
    readers: AnyPool,
    /// SQLite has one writer at a time, and queueing for it here beats its own sleep and retry.
    writer: AnyPool,
}

impl Records {
    pub async fn open(file: &Path) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let path = std::path::absolute(file)?;
        let url = format!(
            "sqlite://{}?mode=rwc",
            percent_encode(path.as_os_str().as_encoded_bytes(), PATH_ESCAPES)
        );
        let pool = |connections| {
            let options =
                AnyPoolOptions::new().max_connections(connections).test_before_acquire(false);
            options.after_connect(|connection, _| {
                Box::pin(async { connection.execute(PRAGMAS).await.map(drop) })
            })
        };
        let writer = pool(1).connect(&url).await?;
        sqlx::migrate!().run(&writer).await?;
        Ok(Self { readers: pool(READ_CONNECTIONS).connect(&url).await?, writer })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    pub async fn ping(&self) -> Result<()> {
        Ok(self.readers.execute("SELECT id FROM tasks LIMIT 1").await.map(drop)?)
    }

    async fn begin(&self) -> Result<Transaction> {
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }

    pub async fn named_blobs(&self) -> Result<HashSet<String>> {
        let query = "SELECT blob FROM parts UNION SELECT report_blob FROM tasks WHERE report_blob IS NOT NULL";
        Ok(sqlx::query_scalar(query).fetch_all(&self.readers).await?.into_iter().collect())
    }
}

pub fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Which page of a list to read, newest first.
pub struct Page {
    pub limit: u64,
    /// Only ids below this one.
    pub before: Option<String>,
}

impl Page {
    /// Sorts after every id.
    fn upper_bound(&self) -> &str {
        self.before.as_deref().unwrap_or("z")
    }
}
