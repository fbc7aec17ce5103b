//! Chooses and opens the database and the store.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, bail, ensure};

use crate::server::config::{DatabaseConfig, NodeConfig, StorageConfig};
use crate::server::store::{Blobs, Database};

/// A deployment says how much of the service lies outside this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deployment {
    /// The process uses SQLite and the local disk.
    Embedded,
    /// The process uses PostgreSQL or S3 but not both, so there can be no second process.
    Single,
    /// The process shares PostgreSQL and S3 with any number of others.
    Cluster,
}

impl Deployment {
    pub fn of(config: &NodeConfig) -> anyhow::Result<Self> {
        let deployment = match (&config.storage.database.database_url, &config.storage.store_url) {
            (None, None) => Self::Embedded,
            (Some(_), Some(_)) => Self::Cluster,
            _ => Self::Single,
        };
        ensure!(
            deployment == Self::Cluster || config.queue_url.is_none(),
            "--queue-url needs --database-url and --store-url too: other processes cannot share SQLite or a local disk"
        );
        Ok(deployment)
    }
}

pub(super) fn unusable(directory: &Path) -> String {
    format!("cannot use the data directory {}", directory.display())
}

pub async fn open_storage(config: &StorageConfig) -> anyhow::Result<(Database, Blobs)> {
    let bucket = config.store_url.as_deref().map(|url| {
        url.strip_prefix("s3://").filter(|rest| !rest.is_empty()).context(
            "--store-url takes s3://BUCKET/PREFIX; for a local disk, leave it out and set --data-dir",
        )
    });
    let (bucket, directory) = (bucket.transpose()?, &config.database.data_dir);
    let mut database = connect(&config.database).await?;
    database.prepare().await?;
    let blobs = if let Some(bucket) = bucket {
        database = database.tracking_blobs();
        Blobs::in_bucket(bucket, config.store_instance_role, database.clone())?
    } else {
        Blobs::on_disk(directory, database.clone()).with_context(|| unusable(directory))?
    };
    blobs.pair_with(&database.installation().await?).await?;
    database.backfill(&blobs).await.context("cannot finish migrating; try again")?;
    Ok((database, blobs))
}

/// Opens the store only if the backfill has something to read in it.
pub async fn migrate(config: &StorageConfig) -> anyhow::Result<()> {
    let database = connect(&config.database).await?;
    database.migrate().await?;
    if database.needs_backfill().await? {
        let finished = open_storage(config).await;
        finished.context("the migration has to read the files of an earlier release")?;
    }
    Ok(())
}

/// Opens the database as it is, with no migration.
pub async fn connect(config: &DatabaseConfig) -> anyhow::Result<Database> {
    match config.database_url.as_deref().map(|url| (url, url.split_once("://"))) {
        Some((url, Some(("postgres" | "postgresql", _)))) => Database::postgres(url).await,
        Some(_) => bail!(
            "--database-url takes postgres://...; for SQLite, leave it out and set --data-dir"
        ),
        None => {
            let opened = open_sqlite(&config.data_dir).await;
            opened.with_context(|| format!("cannot open the data in {}", config.data_dir.display()))
        }
    }
}

async fn open_sqlite(directory: &Path) -> anyhow::Result<Database> {
    let file = directory.join("quantd.db");
    let has_blobs =
        directory.join("blobs").read_dir().is_ok_and(|mut blobs| blobs.next().is_some());
    ensure!(
        file.exists() || !has_blobs,
        "`blobs` holds files, but `quantd.db` is missing; restore it or use an empty directory"
    );
    fs::create_dir_all(directory)?;
    Database::sqlite(&file).await
}

pub(super) fn lock(directory: &Path) -> anyhow::Result<File> {
    fs::create_dir_all(directory)?;
    let file = File::create(directory.join("quantd.lock"))?;
    file.try_lock().context("another quantd is using it")?;
    Ok(file)
}
