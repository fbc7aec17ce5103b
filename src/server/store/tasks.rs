//! Jobs and comparisons as their tenant sees them. A task's row is the one record of its state.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use sqlx::AnyExecutor;
use utoipa::IntoParams;

use super::records::Transaction;
use super::{
    Handling, Kind, Listed, NewCheckpoint, NewPublication, Page, ROW_BYTES, Records, State,
    TaskRow, WebhookState, new_id, now,
};
use crate::engine;
use crate::engine::base::names::Named;
use crate::server::error::{Refusal, Result, not_found};

#[derive(Default)]
pub struct NewTask {
    pub id: String,
    pub kind: Kind,
    pub name: Option<String>,
    pub request: String,
    /// These texts were taken out of the request. Each comes with its option's name.
    pub texts: Vec<(&'static str, String)>,
    pub handling: Handling,
    pub idempotency: Option<Idempotency>,
    /// A job has either a `source` or a `checkpoint_id`.
    pub source: Option<String>,
    pub checkpoint_id: Option<String>,
    /// These files came with the request, and are deleted when nothing uses them any more.
    pub uploads: Vec<NewCheckpoint>,
    /// The job succeeds at once if a result is stored under this key.
    pub cache_key: Option<String>,
    pub reads: BTreeSet<String>,
    pub awaits: BTreeSet<String>,
    pub batch_id: Option<String>,
    pub destinations: Vec<NewPublication>,
}

impl NewTask {
    /// Makes a task that reads nothing and waits for nothing.
    pub fn new(kind: Kind, name: Option<String>, request: String) -> Self {
        Self { id: new_id(), kind, name, request, ..Self::default() }
    }
}

/// The key is the client's name for a request, and the digest covers what the request asked for.
pub struct Idempotency {
    pub key: String,
    pub digest: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct TaskFilter {
    /// Only jobs in this state.
    pub state: Option<State>,
    /// Only jobs on this checkpoint.
    pub checkpoint_id: Option<String>,
    /// Only jobs with exactly this name.
    pub name: Option<String>,
}

impl Records {
    /// Stores all of them or none. Returns the last one's id, or else that of an earlier task with the
    /// same idempotency key.
    pub async fn insert_tasks(&self, tasks: &[NewTask]) -> Result<String> {
        let mut transaction = self.begin().await?;
        for request in tasks.iter().filter_map(|task| task.idempotency.as_ref()) {
            if let Some(earlier) = self.earlier_in(transaction.sql(), request).await? {
                return Ok(earlier);
            }
        }
        for task in tasks {
            self.insert_task(&mut transaction, task).await?;
        }
        transaction.commit().await?;
        Ok(tasks.last().map(|task| task.id.clone()).unwrap_or_default())
    }

    async fn insert_task(&self, transaction: &mut Transaction<'_>, task: &NewTask) -> Result<()> {
        for upload in &task.uploads {
            transaction.insert_checkpoint(upload, false).await?;
        }
        transaction.insert_row(task).await?;
        transaction.insert_publications(&task.id, &task.destinations).await?;
        for checkpoint_id in &task.reads {
            transaction.hold_checkpoint(&task.id, checkpoint_id).await?;
        }
        for job_id in &task.awaits {
            let query = "INSERT INTO task_waits (task_id, awaited_id) \
                         SELECT $1, id FROM tasks WHERE id = $2 AND tenant = $3 AND kind = 'job'";
            let query = sqlx::query(query).bind(&task.id).bind(job_id).bind(&self.tenant.name);
            if query.execute(transaction.sql()).await?.rows_affected() == 0 {
                return Err(not_found("job", job_id));
            }
        }
        match &task.cache_key {
            Some(key) if transaction.reuse_result(&task.id, 0, key).await? => Ok(()),
            _ => {
                self.check_queue(transaction).await?;
                transaction.insert_texts(&task.id, &task.texts).await
            }
        }
    }

    /// Returns the task that the same request made before under its idempotency key.
    pub async fn earlier_task(&self, request: Option<&Idempotency>) -> Result<Option<String>> {
        let Some(request) = request else { return Ok(None) };
        self.earlier_in(&self.database.readers, request).await
    }

    async fn earlier_in(
        &self,
        sql: impl AnyExecutor<'_>,
        Idempotency { key, digest }: &Idempotency,
    ) -> Result<Option<String>> {
        let query =
            "SELECT id, request_digest FROM tasks WHERE tenant = $1 AND idempotency_key = $2";
        let query = sqlx::query_as::<_, (String, String)>(query).bind(&self.tenant.name).bind(key);
        match query.fetch_optional(sql).await? {
            Some((id, earlier)) if earlier != *digest => Err(Refusal::IdempotencyKeyReused
                .because(format!(
                    "this Idempotency-Key made `{id}` from other files or options; use a new key"
                ))),
            found => Ok(found.map(|(id, _)| id)),
        }
    }

    async fn check_queue(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        let Some(quota) = self.tenant.max_queued_jobs else { return Ok(()) };
        // The comparison that ends a batch is not one of the jobs that were asked for.
        let query = sqlx::query_scalar(
            "SELECT COUNT(*) FROM tasks WHERE tenant = $1 AND state = 'queued' \
             AND (kind = 'job' OR batch_id IS NULL)",
        );
        let queued: i64 = query.bind(&self.tenant.name).fetch_one(transaction.sql()).await?;
        if queued > quota {
            let message = format!(
                "the quota of {quota} queued jobs is used up; wait for some, or cancel them"
            );
            return Err(Refusal::QueueQuota.because(message));
        }
        Ok(())
    }

    pub async fn has_result(&self, cache_key: &str) -> Result<bool> {
        let query = sqlx::query(STORED_RESULT).bind(cache_key).bind(&self.tenant.name);
        Ok(query.fetch_optional(&self.database.readers).await?.is_some())
    }

    pub async fn find_task(&self, kind: Kind, id: &str) -> Result<Option<TaskRow>> {
        self.find_in(&self.database.readers, kind, id).await
    }

    async fn find_in(
        &self,
        sql: impl AnyExecutor<'_>,
        kind: Kind,
        id: &str,
    ) -> Result<Option<TaskRow>> {
        let query =
            sqlx::query_as("SELECT * FROM tasks WHERE id = $1 AND kind = $2 AND tenant = $3");
        Ok(query.bind(id).bind(kind.name()).bind(&self.tenant.name).fetch_optional(sql).await?)
    }

    pub async fn task(&self, kind: Kind, id: &str) -> Result<TaskRow> {
        self.find_task(kind, id).await?.ok_or_else(|| not_found(kind.name(), id))
    }

    pub async fn jobs(&self, filter: &TaskFilter, page: &Page) -> Result<Listed<TaskRow>> {
        // An optional condition cannot use an index, so the most selective one is spelled out.
        macro_rules! listing {
            ($condition:literal) => {
                concat!(
                    "SELECT * FROM tasks WHERE tenant = $1 AND id < $2 AND ",
                    $condition,
                    " AND ($3 IS NULL OR state = $3) AND ($4 IS NULL OR checkpoint_id = $4) \
                     AND ($5 IS NULL OR name = $5) ORDER BY id DESC LIMIT $6"
                )
            };
        }
        let query = match (filter.state, &filter.checkpoint_id) {
            (Some(_), _) => listing!("state = $3 AND kind <> 'comparison'"),
            (_, Some(_)) => listing!("checkpoint_id = $4 AND kind <> 'comparison'"),
            (None, None) => listing!("kind = 'job'"),
        };
        let mut rows = sqlx::query_as::<_, TaskRow>(query)
            .bind(&self.tenant.name)
            .bind(page.upper_bound())
            .bind(filter.state.map(State::name))
            .bind(&filter.checkpoint_id)
            .bind(&filter.name)
            .bind(page.rows())
            .fetch(&self.database.readers);
        let mut listed = Listed::default();
        while let Some(row) = rows.try_next().await? {
            let texts = [&row.source, &row.outcome].into_iter().flatten().chain([&row.request]);
            let bytes = texts.map(String::len).sum();
            if !listed.push(row, bytes, page) {
                break;
            }
        }
        Ok(listed)
    }

    /// Cancels the tasks and their publishing. What has finished stays as it is.
    pub async fn cancel(&self, tasks: &[(Kind, String)]) -> Result<()> {
        let mut transaction = self.begin().await?;
        for (kind, id) in tasks {
            let query = "UPDATE tasks SET state = 'cancelled', finished_at = $1 \
                         WHERE id = $2 AND tenant = $3 AND kind = $4 AND state IN ('queued', 'running')";
            let query =
                sqlx::query(query).bind(now()).bind(id).bind(&self.tenant.name).bind(kind.name());
            if query.execute(transaction.sql()).await?.rows_affected() > 0 {
                transaction.delete_texts(id).await?;
            }
            transaction.cancel_publications(id).await?;
        }
        transaction.commit().await
    }

    /// Returns the blobs that are now free.
    pub async fn delete_task(&self, kind: Kind, id: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        let task = self.find_in(transaction.sql(), kind, id).await?;
        let task = task.ok_or_else(|| not_found(kind.name(), id))?;
        if kind == Kind::Job && !task.state.is_final() {
            let message = format!(
                "job `{id}` is {}; cancel it first with POST /jobs/{id}/cancel",
                task.state
            );
            return Err(Refusal::JobNotFinished.because(message));
        }
        if task.state == State::Succeeded && transaction.is_publishing(id).await? {
            let message = format!(
                "job `{id}` is being published; wait for that, or stop it with POST /jobs/{id}/cancel"
            );
            return Err(Refusal::JobNotFinished.because(message));
        }
        let mut blobs = transaction.release_checkpoints(id).await?;
        blobs.extend(transaction.release_layers(id, None).await?);
        transaction.delete_texts(id).await?;
        transaction
            .delete_charged("DELETE FROM tasks WHERE id = $1 RETURNING charged_bytes", id)
            .await?;
        let sharer = sqlx::query("SELECT id FROM tasks WHERE report_blob = $1 LIMIT 1");
        if sharer.bind(&task.report_blob).fetch_optional(transaction.sql()).await?.is_none() {
            blobs.extend(task.report_blob);
            transaction.growth -= task.report_bytes.unwrap_or(0);
        }
        transaction.commit().await.map(|()| blobs)
    }
}

/// Damage takes a result's key away, but a job that is reusing it at that moment gets the key again.
const STORED_RESULT: &str = "SELECT * FROM tasks t WHERE cache_key = $1 AND tenant = $2 AND NOT EXISTS \
     (SELECT 1 FROM parts WHERE checkpoint_id = t.output_checkpoint_id AND damaged_at IS NOT NULL) LIMIT 1";

impl Transaction<'_> {
    async fn insert_row(&mut self, task: &NewTask) -> Result<()> {
        let query = "INSERT INTO tasks (id, tenant, kind, name, state, request, source, checkpoint_id, \
                     wanted_device, priority, use_cache, webhook_url, webhook_state, idempotency_key, \
                     request_digest, engine_version, created_at, charged_bytes, batch_id) \
                     VALUES ($1, $2, $3, $4, 'queued', $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18)";
        let Handling { device, priority, cache, webhook_url } = &task.handling;
        let bytes =
            ROW_BYTES + (task.request.len() + task.source.as_ref().map_or(0, String::len)) as i64;
        self.growth += bytes;
        sqlx::query(query)
            .bind(&task.id)
            .bind(self.tenant())
            .bind(task.kind.name())
            .bind(&task.name)
            .bind(&task.request)
            .bind(&task.source)
            .bind(&task.checkpoint_id)
            .bind(device.name())
            .bind(priority.rank())
            .bind(i64::from(*cache))
            .bind(webhook_url)
            .bind(webhook_url.as_ref().map(|_| WebhookState::Pending.name()))
            .bind(task.idempotency.as_ref().map(|request| &request.key))
            .bind(task.idempotency.as_ref().map(|request| &request.digest))
            .bind(engine::VERSION)
            .bind(now())
            .bind(bytes)
            .bind(&task.batch_id)
            .execute(self.sql())
            .await?;
        Ok(())
    }

    /// Ends a job with the tenant's stored result under `key`, if there is one and the job is still at
    /// this attempt. Returns whether it did.
    pub async fn reuse_result(&mut self, id: &str, attempt: i64, key: &str) -> Result<bool> {
        let query = sqlx::query_as(STORED_RESULT);
        let stored = query.bind(key).bind(self.tenant()).fetch_optional(self.sql()).await?;
        let Some(stored @ TaskRow { output_checkpoint_id: Some(output), .. }) = &stored else {
            return Ok(false);
        };
        let query = "UPDATE tasks SET state = 'succeeded', progress = 1, cached = 1, cache_key = $1, outcome = $2, \
                     output_checkpoint_id = $3, report_blob = $4, device = $5, report_bytes = $9, report_checksums = $10, \
                     started_at = COALESCE(started_at, $6), finished_at = $6 \
                     WHERE id = $7 AND attempt = $8 AND state IN ('queued', 'running')";
        let query = sqlx::query(query).bind(key).bind(&stored.outcome).bind(output);
        let query = query.bind(&stored.report_blob).bind(&stored.device).bind(now()).bind(id);
        let query = query.bind(attempt).bind(stored.report_bytes).bind(&stored.report_checksums);
        if query.execute(self.sql()).await?.rows_affected() == 0 {
            return Ok(false);
        }
        self.hold_checkpoint(id, output).await.map(|()| true)
    }
}
