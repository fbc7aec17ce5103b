//! One tenant's records, and the transactions that change them.

use std::time::Duration;

use sqlx::{Any, AnyConnection};
use tokio::sync::OwnedMutexGuard;

use super::{Database, Tenant};
use crate::server::error::{Refusal, Result};

/// During an outage each transaction would otherwise wait for all those before it to give up.
const WRITE_LOCK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Records {
    pub(super) database: Database,
    pub tenant: Tenant,
}

/// A tenant has one open transaction at a time, on either database.
pub(super) struct Transaction<'a> {
    inner: sqlx::Transaction<'static, Any>,
    records: &'a Records,
    /// The transaction has added this much to the tenant's stored bytes.
    pub growth: i64,
    _tenant_lock: OwnedMutexGuard<()>,
}

impl Records {
    pub fn new(database: Database, tenant: Tenant) -> Self {
        Self { database, tenant }
    }

    pub(super) async fn begin(&self) -> Result<Transaction<'_>> {
        let tenant_lock =
            tokio::time::timeout(WRITE_LOCK_TIMEOUT, self.database.lock_tenant(&self.tenant.name));
        let _tenant_lock = tenant_lock.await.map_err(|_| sqlx::Error::PoolTimedOut)?;
        let mut inner = self.database.begin().await?;
        if self.database.is_postgres {
            let lock = sqlx::query("SELECT name FROM tenants WHERE name = $1 FOR UPDATE");
            lock.bind(&self.tenant.name).execute(&mut *inner).await?;
        }
        Ok(Transaction { inner, records: self, growth: 0, _tenant_lock })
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

    /// Runs a statement on `id` that returns what each deleted row had added to the stored bytes.
    pub async fn delete_charged(&mut self, statement: &'static str, id: &str) -> Result<()> {
        let charged: Vec<i64> =
            sqlx::query_scalar(statement).bind(id).fetch_all(self.sql()).await?;
        self.growth -= charged.iter().sum::<i64>();
        Ok(())
    }

    /// Returns whether the quota allows the transaction to add this much more.
    pub async fn has_room(&mut self, bytes: i64) -> Result<bool> {
        let query = sqlx::query_scalar("SELECT stored_bytes FROM tenants WHERE name = $1");
        let stored_bytes = query.bind(self.tenant()).fetch_one(self.sql()).await?;
        let tenant = Tenant { stored_bytes, ..self.records.tenant.clone() };
        Ok(tenant.check_room((self.growth + bytes).max(0) as u64).is_ok())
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
