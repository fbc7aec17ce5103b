//! Tenants, their quotas, and the hashes of their API keys.

use sqlx::FromRow;

use super::{Database, new_id, now};
use crate::server::error::{Refusal, Result, not_found};

/// This tenant owns whatever is stored while there are no keys.
pub const DEFAULT_TENANT: &str = "default";

/// This is a snapshot of a tenant's row.
#[derive(Clone, FromRow)]
pub struct Tenant {
    pub name: String,
    pub stored_bytes: i64,
    pub max_stored_bytes: Option<i64>,
    pub max_queued_jobs: Option<i64>,
}

impl Tenant {
    pub fn check_room(&self, needed: u64) -> Result<()> {
        let stored = self.stored_bytes.max(0) as u64;
        match self.max_stored_bytes {
            Some(quota) if needed > (quota as u64).saturating_sub(stored) => {
                Err(Refusal::StorageQuota.because(format!(
                    "this needs {needed} bytes, and {stored} of the quota of {quota} are in use; delete old jobs or checkpoints"
                )))
            }
            _ => Ok(()),
        }
    }
}

#[derive(FromRow)]
pub struct KeyRow {
    pub id: String,
    pub tenant: String,
    pub name: Option<String>,
    pub created_at: i64,
    pub revoked_at: Option<i64>,
}

impl Database {
    pub async fn tenant(&self, name: &str) -> Result<Tenant> {
        let query = sqlx::query_as("SELECT * FROM tenants WHERE name = $1").bind(name);
        query.fetch_optional(&self.readers).await?.ok_or_else(|| not_found("tenant", name))
    }

    pub async fn tenant_of_key(&self, sha256: &str) -> Result<Option<Tenant>> {
        let query = "SELECT t.* FROM api_keys k JOIN tenants t ON t.name = k.tenant \
                     WHERE k.sha256 = $1 AND k.revoked_at IS NULL";
        Ok(sqlx::query_as(query).bind(sha256).fetch_optional(&self.readers).await?)
    }

    /// Revoked keys count.
    pub async fn has_keys(&self) -> Result<bool> {
        let query = sqlx::query("SELECT id FROM api_keys LIMIT 1");
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    /// Creates the tenant if it is new. Returns the key's id.
    pub async fn insert_key(
        &self,
        tenant: &str,
        name: Option<&str>,
        sha256: &str,
    ) -> Result<String> {
        let query = sqlx::query("INSERT INTO tenants (name) VALUES ($1) ON CONFLICT DO NOTHING");
        query.bind(tenant).execute(&self.writer).await?;
        let query = "INSERT INTO api_keys (id, tenant, name, sha256, created_at) VALUES ($1, $2, $3, $4, $5)";
        let id = new_id();
        let query = sqlx::query(query).bind(&id).bind(tenant).bind(name).bind(sha256).bind(now());
        query.execute(&self.writer).await?;
        Ok(id)
    }

    pub async fn keys(&self) -> Result<Vec<KeyRow>> {
        Ok(sqlx::query_as("SELECT * FROM api_keys ORDER BY id").fetch_all(&self.readers).await?)
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        let query =
            sqlx::query("UPDATE api_keys SET revoked_at = COALESCE(revoked_at, $1) WHERE id = $2");
        let revoked = query.bind(now()).bind(id).execute(&self.writer).await?.rows_affected();
        if revoked == 0 { Err(not_found("key", id)) } else { Ok(()) }
    }

    pub async fn set_quotas(&self, tenant: &Tenant) -> Result<()> {
        let query =
            "UPDATE tenants SET max_stored_bytes = $1, max_queued_jobs = $2 WHERE name = $3";
        let query = sqlx::query(query).bind(tenant.max_stored_bytes).bind(tenant.max_queued_jobs);
        Ok(query.bind(&tenant.name).execute(&self.writer).await.map(drop)?)
    }
}
