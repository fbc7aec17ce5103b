//! Where results are to be published, and how far that has come. Every write of a publisher names its
//! attempt, so a superseded one changes nothing.

use sqlx::FromRow;

use super::records::Transaction;
use super::{Database, PublicationState, Records, now};
use crate::engine::base::names::Named;
use crate::server::error::Result;

pub const CANCELLED: &str = "it was cancelled";

pub struct NewPublication {
    pub destination: String,
    pub place: String,
}

#[derive(Clone, FromRow)]
pub struct PublicationRow {
    pub task_id: String,
    pub tenant: String,
    pub number: i64,
    pub destination: String,
    #[sqlx(try_from = "String")]
    pub state: PublicationState,
    pub attempts: i64,
    pub is_cancelled: i64,
    pub footprint: Option<String>,
    pub error: Option<String>,
    pub finished_at: Option<i64>,
}

impl PublicationRow {
    /// Returns the tenant and the destination's first letter, which tells a directory, S3, the Hub and
    /// Ollama apart.
    pub fn group(&self) -> (String, Option<char>) {
        (self.tenant.clone(), self.destination.chars().next())
    }
}

impl Records {
    /// Returns the publications in the order of the request.
    pub async fn publications(&self, task_id: &str) -> Result<Vec<PublicationRow>> {
        let query = "SELECT p.*, t.tenant FROM publications p JOIN tasks t ON t.id = p.task_id \
                     WHERE t.id = $1 AND t.tenant = $2 ORDER BY p.number";
        let query = sqlx::query_as(query).bind(task_id).bind(&self.tenant.name);
        Ok(query.fetch_all(&self.database.readers).await?)
    }

    /// Returns whether another tenant has written to the place, or to a folder above or within it. A place
    /// that this tenant wrote to last is its own in any case.
    pub async fn belongs_to_other_tenant(&self, place: &str) -> Result<bool> {
        let query = "SELECT place FROM place_owners WHERE tenant <> $1 \
                     AND (SUBSTR($2 || '/', 1, LENGTH(place) + 1) = place || '/' \
                     OR SUBSTR(place, 1, LENGTH($2) + 1) = $2 || '/') \
                     AND NOT EXISTS (SELECT 1 FROM place_owners WHERE tenant = $1 AND place = $2) LIMIT 1";
        let query = sqlx::query(query).bind(&self.tenant.name).bind(place);
        Ok(query.fetch_optional(&self.database.readers).await?.is_some())
    }

    pub async fn own_place(&self, place: &str) -> Result<()> {
        let query = "INSERT INTO place_owners (place, tenant) VALUES ($1, $2) \
                     ON CONFLICT (place) DO UPDATE SET tenant = $2 WHERE place_owners.tenant <> $2";
        let query = sqlx::query(query).bind(place).bind(&self.tenant.name);
        Ok(query.execute(&self.database.writer).await.map(drop)?)
    }
}

impl Database {
    /// Returns the publications whose jobs have ended, and whose places no other result is being written
    /// to. The first of each [group](PublicationRow::group) come first, and then the second of each.
    pub async fn due_publications(&self, limit: usize) -> Result<Vec<PublicationRow>> {
        let query = "SELECT p.*, t.tenant FROM publications p JOIN tasks t ON t.id = p.task_id \
                     WHERE p.state IN ('pending', 'publishing') AND p.due_at <= $1 AND t.finished_at IS NOT NULL \
                     AND (p.state = 'publishing' OR NOT EXISTS (SELECT 1 FROM publications o \
                     WHERE o.place = p.place AND o.state = 'publishing')) \
                     ORDER BY ROW_NUMBER() OVER (PARTITION BY t.tenant, SUBSTR(p.destination, 1, 1) \
                     ORDER BY t.finished_at, p.number), t.finished_at LIMIT $2";
        Ok(sqlx::query_as(query).bind(now()).bind(limit as i64).fetch_all(&self.readers).await?)
    }

    pub async fn skip_publication(&self, row: &PublicationRow, why: &str) -> Result<()> {
        let query = "UPDATE publications SET state = 'skipped', error = $1, finished_at = $2 \
                     WHERE task_id = $3 AND number = $4 AND attempts = $5 AND finished_at IS NULL";
        let query = sqlx::query(query)
            .bind(why)
            .bind(now())
            .bind(&row.task_id)
            .bind(row.number)
            .bind(row.attempts);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    /// Starts the next attempt, with a lease until `due_at`. `None` if another process was quicker.
    pub async fn claim_publication(
        &self,
        row: &PublicationRow,
        due_at: i64,
    ) -> Result<Option<PublicationRow>> {
        let query = "UPDATE publications SET state = 'publishing', is_running = 1, attempts = $1 + 1, due_at = $2 \
                     WHERE task_id = $3 AND number = $4 AND attempts = $1 AND due_at <= $5 AND finished_at IS NULL \
                     RETURNING footprint";
        let query = sqlx::query_scalar(query).bind(row.attempts).bind(due_at).bind(&row.task_id);
        let claimed =
            |footprint| PublicationRow { attempts: row.attempts + 1, footprint, ..row.clone() };
        match query.bind(row.number).bind(now()).fetch_all(&self.writer).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(None),
            found => Ok(found?.pop().map(claimed)),
        }
    }

    /// Returns whether the attempt still holds it.
    pub async fn renew_publication(
        &self,
        row: &PublicationRow,
        due_at: i64,
        footprint: Option<String>,
    ) -> Result<bool> {
        let query = "UPDATE publications SET due_at = $1, footprint = COALESCE($2, footprint) \
                     WHERE task_id = $3 AND number = $4 AND attempts = $5 AND state = 'publishing' AND is_cancelled = 0";
        let query =
            sqlx::query(query).bind(due_at).bind(footprint).bind(&row.task_id).bind(row.number);
        Ok(query.bind(row.attempts).execute(&self.writer).await?.rows_affected() > 0)
    }

    pub async fn end_publication_attempt(
        &self,
        row: &PublicationRow,
        state: PublicationState,
        due_at: i64,
        error: Option<String>,
    ) -> Result<()> {
        let query = "UPDATE publications SET state = $1, is_running = 0, due_at = $2 * (1 - is_cancelled), error = $3, finished_at = $4 \
                     WHERE task_id = $5 AND number = $6 AND attempts = $7 AND state = 'publishing'";
        let query = sqlx::query(query)
            .bind(state.name())
            .bind(due_at)
            .bind(error)
            .bind(state.is_final().then(now));
        let query = query.bind(&row.task_id).bind(row.number).bind(row.attempts);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }
}

impl Transaction<'_> {
    pub async fn insert_publications(
        &mut self,
        task_id: &str,
        destinations: &[NewPublication],
    ) -> Result<()> {
        for (number, NewPublication { destination, place }) in (0i64..).zip(destinations) {
            let query = "INSERT INTO publications (task_id, number, destination, place, state) VALUES ($1, $2, $3, $4, 'pending')";
            let query = sqlx::query(query).bind(task_id).bind(number).bind(destination).bind(place);
            query.execute(self.sql()).await?;
        }
        Ok(())
    }

    pub async fn cancel_publications(&mut self, task_id: &str) -> Result<()> {
        // A publication that has begun is left to the publisher, which removes what it has staged.
        let query = "UPDATE publications SET is_cancelled = 1, error = $4, due_at = due_at * is_running, \
                     state = CASE WHEN is_running = 0 AND footprint IS NULL THEN 'skipped' ELSE state END, \
                     finished_at = CASE WHEN is_running = 0 AND footprint IS NULL THEN $1 END \
                     WHERE task_id IN (SELECT id FROM tasks WHERE id = $2 AND tenant = $3) AND finished_at IS NULL";
        let query =
            sqlx::query(query).bind(now()).bind(task_id).bind(self.tenant()).bind(CANCELLED);
        Ok(query.execute(self.sql()).await.map(drop)?)
    }

    pub async fn is_publishing(&mut self, task_id: &str) -> Result<bool> {
        let query = sqlx::query(
            "SELECT number FROM publications WHERE task_id = $1 AND finished_at IS NULL LIMIT 1",
        );
        Ok(query.bind(task_id).fetch_optional(self.sql()).await?.is_some())
    }
}
