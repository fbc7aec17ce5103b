//! One tenant's records, and the transactions that change them.

use sqlx::{Any, AnyConnection};

use super::{Database, Tenant};
use crate::server::error::{Refusal, Result};

pub struct Records {
    pub(super) database: Database,
    pub tenant: Tenant,
}

/// The only one that is open for its tenant, on either engine.
pub(super) struct Transaction<'a> {
    inner: sqlx::Transaction<'static, Any>,
    records: &'a Records,
    /// What it has added to the tenant's stored bytes.
    pub growth: i64,
}

impl Records {
    pub fn new(database: Database, tenant: Tenant) -> Self {
        Self { database, tenant }
    }

    pub(super) async fn begin(&self) -> Result<Transaction<'_>> {
        let writer = &self.database.writer;
        let inner = if self.database.is_postgres {
            let mut inner = writer.begin().await?;
            let lock = sqlx::query("SELECT name FROM tenants WHERE name = $1 FOR UPDATE");
            lock.bind(&self.tenant.name).execute(&mut *inner).await?;
            inner
        } else {
            writer.begin_with("BEGIN IMMEDIATE").await?
        };
        Ok(Transaction { inner, records: self, growth: 0 })
    }
}

impl<'a> Transaction<'a> {
    pub fn sql(&mut self) -> &mut AnyConnection {
        &mut self.inner
    }

    pub fn tenant(&self) -> &'a str {
        &self.records.tenant.name
    }

    /// Takes over newly written blobs, which fails if the clean-up has taken them first.
    pub async fn adopt(&mut self, blobs: impl IntoIterator<Item = &String>) -> Result<()> {
        if !self.records.database.tracks_blobs {
            return Ok(());
        }
        for blob in blobs {
            let query =
                sqlx::query("DELETE FROM pending_blobs WHERE blob = $1 AND owner IS NOT NULL");
            if query.bind(blob).execute(self.sql()).await?.rows_affected() == 0 {
                let message =
                    "the server was out of touch for too long while storing this; try again";
                return Err(Refusal::NotReady.because(message));
            }
        }
        Ok(())
    }

    pub async fn commit(mut self) -> Result<()> {
        if self.growth != 0 {
            let query = "UPDATE tenants SET stored_bytes = stored_bytes + $1 WHERE name = $2 \
                         RETURNING stored_bytes - $1";
            let query = sqlx::query_scalar(query).bind(self.growth).bind(self.tenant());
            let before: Vec<i64> = query.fetch_all(self.sql()).await?;
            let tenant = Tenant { stored_bytes: before[0], ..self.records.tenant.clone() };
            tenant.check_room(self.growth.max(0) as u64)?;
        }
        Ok(self.inner.commit().await?)
    }
}
