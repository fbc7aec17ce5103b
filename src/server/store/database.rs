//! Connections to SQLite or PostgreSQL, which run the same statements and the same migrations.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{Migrate, Migrator};
use sqlx::{Any, AnyPool, Executor, Transaction};
use tokio::sync::OwnedMutexGuard;

use super::new_id;
use crate::engine::base::lock;
use crate::server::error::Result;

static MIGRATOR: Migrator = sqlx::migrate!();

const CONNECTIONS: u32 = 8;
const POSTGRES_TIMEOUT: Duration = Duration::from_secs(10);
const PATH_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
const SQLITE_SETTINGS: &str = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; \
                               PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON";
/// A process that freezes in a transaction must not keep its tenant's lock.
const POSTGRES_SETTINGS: &str =
    "SET idle_in_transaction_session_timeout = '10s'; SET client_min_messages = warning";

#[derive(Clone)]
pub struct Database {
    pub(super) readers: AnyPool,
    /// SQLite has one writer at a time, and queueing for it here beats its own sleep and retry.
    pub(super) writer: AnyPool,
    pub(super) is_postgres: bool,
    /// If this is true, a blob has a row in `pending_blobs` while it is written.
    pub(super) tracks_blobs: bool,
    tenants_writing: Arc<Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>>,
}

fn pool(connections: u32, settings: &'static str) -> AnyPoolOptions {
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new().max_connections(connections).after_connect(move |connection, _| {
        Box::pin(async move { connection.execute(settings).await.map(drop) })
    })
}

impl Database {
    fn new(readers: AnyPool, writer: AnyPool, is_postgres: bool) -> Self {
        let tenants_writing = Arc::default();
        Self { readers, writer, is_postgres, tracks_blobs: is_postgres, tenants_writing }
    }

    pub async fn sqlite(file: &Path) -> anyhow::Result<Self> {
        let path = std::path::absolute(file)?;
        let path = percent_encode(path.as_os_str().as_encoded_bytes(), PATH_ESCAPES);
        let url = format!("sqlite://{path}?mode=rwc");
        let pool = |connections| pool(connections, SQLITE_SETTINGS).test_before_acquire(false);
        let writer = pool(1).connect(&url).await?;
        let readers = pool(CONNECTIONS).connect(&url).await?;
        Ok(Self::new(readers, writer, false))
    }

    pub async fn postgres(url: &str) -> anyhow::Result<Self> {
        let pool = || pool(CONNECTIONS, POSTGRES_SETTINGS).acquire_timeout(POSTGRES_TIMEOUT);
        let writer = pool().connect(url).await.context("cannot connect to PostgreSQL")?;
        let readers = pool().connect_lazy(url)?;
        Ok(Self::new(readers, writer, true))
    }

    /// A bucket needs this, since it cannot be swept of partial files on start.
    pub fn tracking_blobs(self) -> Self {
        Self { tracks_blobs: true, ..self }
    }

    /// A tenant's transactions queue here, so that they cannot take all the connections from other tenants.
    pub(super) async fn lock_tenant(&self, tenant: &str) -> OwnedMutexGuard<()> {
        let tenant_lock = lock(&self.tenants_writing).entry(tenant.to_owned()).or_default().clone();
        tenant_lock.lock_owned().await
    }

    pub(super) async fn begin(&self) -> Result<Transaction<'static, Any>> {
        let statement = if self.is_postgres { "BEGIN" } else { "BEGIN IMMEDIATE" };
        Ok(self.writer.begin_with(statement).await?)
    }

    pub async fn migrate(&self) -> anyhow::Result<()> {
        MIGRATOR.run(&self.writer).await.context("cannot migrate the database")
    }

    /// Migrates, except where older processes may still be using the tables.
    pub async fn prepare(&self) -> anyhow::Result<()> {
        if self.is_postgres {
            let mut connection = self.writer.acquire().await?;
            let applied = connection.list_applied_migrations(&MIGRATOR.table_name).await;
            let applied = applied.map_or(0, |applied| applied.len());
            anyhow::ensure!(
                applied == 0 || applied >= MIGRATOR.iter().count(),
                "the database is from an older quantd; back it up and run `quantd migrate`"
            );
        }
        self.migrate().await
    }

    /// Returns the id that this database was given when it was first used.
    pub async fn installation(&self) -> Result<String> {
        let read = || sqlx::query_scalar("SELECT id FROM installation");
        if let Some(id) = read().fetch_optional(&self.readers).await? {
            return Ok(id);
        }
        let query =
            "INSERT INTO installation (singleton, id) VALUES (1, $1) ON CONFLICT DO NOTHING";
        sqlx::query(query).bind(new_id()).execute(&self.writer).await?;
        Ok(read().fetch_one(&self.readers).await?)
    }

    pub async fn ping(&self) -> Result<()> {
        Ok(self.readers.execute("SELECT id FROM installation").await.map(drop)?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}
