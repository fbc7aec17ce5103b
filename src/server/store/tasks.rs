//! Jobs and comparisons. The table is also the queue: a task's row is the one record of its state.

use std::collections::BTreeSet;

use sqlx::FromRow;

use super::{NewCheckpoint, Page, Records, checkpoints, now};
use crate::engine;
use crate::engine::names::{self, Named, named_enum};
use crate::server::error::{Failure, Refusal, Result, not_found};

/// A task that has been running at this many crashes is taken for their cause.
const MAX_CRASHES: i64 = 3;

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
    /// What a task is.
    pub enum Kind {
        Job = "job",
        Comparison = "comparison",
    }
}

impl TryFrom<String> for State {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        names::parse(&name)
    }
}

impl TryFrom<String> for Kind {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        names::parse(&name)
    }
}

#[derive(Clone, FromRow)]
pub struct TaskRow {
    pub id: String,
    #[sqlx(try_from = "String")]
    pub kind: Kind,
    pub name: Option<String>,
    #[sqlx(try_from = "String")]
    pub state: State,
    pub request: String,
    pub source: Option<String>,
    pub checkpoint_id: Option<String>,
    pub output_checkpoint_id: Option<String>,
    pub attempt: i64,
    pub progress: f64,
    pub device: Option<String>,
    pub engine_version: String,
    pub outcome: Option<String>,
    pub error: Option<String>,
    pub report_blob: Option<String>,
    pub created_at: i64,
    pub started_at: Option<i64>,
    pub finished_at: Option<i64>,
}

pub struct NewTask {
    pub id: String,
    pub kind: Kind,
    pub name: Option<String>,
    pub request: String,
    /// A job's input is one of these two.
    pub source: Option<String>,
    pub checkpoint_id: Option<String>,
    /// Files that came with the request, and go when nothing uses them any more.
    pub upload: Option<NewCheckpoint>,
    pub reads: BTreeSet<String>,
    pub awaits: BTreeSet<String>,
}

#[derive(Default)]
pub struct TaskFilter {
    pub state: Option<State>,
    pub checkpoint_id: Option<String>,
    pub name: Option<String>,
}

/// How an attempt ended.
#[derive(Default)]
pub struct Completion {
    pub error: Option<Failure>,
    pub outcome: Option<String>,
    pub output: Option<NewCheckpoint>,
    pub report_blob: Option<String>,
}

impl Records {
    pub async fn insert_task(&self, task: &NewTask) -> Result<()> {
        let mut transaction = self.begin().await?;
        if let Some(upload) = &task.upload {
            checkpoints::insert(&mut transaction, upload, false).await?;
        }
        let query = "INSERT INTO tasks (id, kind, name, state, request, checkpoint_id, engine_version, created_at, source) \
                     VALUES ($1, $2, $3, 'queued', $4, $5, $6, $7, $8)";
        sqlx::query(query)
            .bind(&task.id)
            .bind(task.kind.name())
            .bind(&task.name)
            .bind(&task.request)
            .bind(&task.checkpoint_id)
            .bind(engine::VERSION)
            .bind(now())
            .bind(&task.source)
            .execute(&mut *transaction)
            .await?;
        for checkpoint_id in &task.reads {
            checkpoints::hold(&mut transaction, &task.id, checkpoint_id).await?;
        }
        for job_id in &task.awaits {
            let query = "INSERT INTO task_waits (task_id, awaited_id) SELECT $1, id FROM tasks WHERE id = $2 AND kind = 'job'";
            if sqlx::query(query)
                .bind(&task.id)
                .bind(job_id)
                .execute(&mut *transaction)
                .await?
                .rows_affected()
                == 0
            {
                return Err(not_found("job", job_id));
            }
        }
        Ok(transaction.commit().await?)
    }

    pub async fn find_task(&self, kind: Kind, id: &str) -> Result<Option<TaskRow>> {
        let query = sqlx::query_as("SELECT * FROM tasks WHERE id = $1 AND kind = $2");
        Ok(query.bind(id).bind(kind.name()).fetch_optional(&self.readers).await?)
    }

    pub async fn task(&self, kind: Kind, id: &str) -> Result<TaskRow> {
        self.find_task(kind, id).await?.ok_or_else(|| not_found(kind.name(), id))
    }

    pub async fn jobs(&self, filter: &TaskFilter, page: &Page) -> Result<Vec<TaskRow>> {
        let query = "SELECT * FROM tasks WHERE kind = 'job' AND id < $1 AND ($2 IS NULL OR state = $2) \
                     AND ($3 IS NULL OR checkpoint_id = $3) AND ($4 IS NULL OR name = $4) ORDER BY id DESC LIMIT $5";
        let query =
            sqlx::query_as(query).bind(page.upper_bound()).bind(filter.state.map(State::name));
        Ok(query
            .bind(&filter.checkpoint_id)
            .bind(&filter.name)
            .bind(page.limit as i64)
            .fetch_all(&self.readers)
            .await?)
    }

    /// Starts a new attempt at the oldest task that is ready.
    pub async fn claim(&self, device: &str) -> Result<Option<TaskRow>> {
        let query = "UPDATE tasks SET state = 'running', attempt = attempt + 1, progress = 0, device = $1, \
                     engine_version = $2, started_at = $3 WHERE id = ( \
                         SELECT t.id FROM tasks t WHERE t.state = 'queued' AND NOT EXISTS ( \
                             SELECT 1 FROM task_waits w JOIN tasks a ON a.id = w.awaited_id \
                             WHERE w.task_id = t.id AND a.state IN ('queued', 'running')) \
                         ORDER BY t.id LIMIT 1) RETURNING *";
        // Reading every row is what makes SQLite finish the statement, and so commit it.
        let query = sqlx::query_as(query).bind(device).bind(engine::VERSION).bind(now());
        Ok(query.fetch_all(&self.writer).await?.pop())
    }

    /// Returns whether this attempt still holds the task.
    pub async fn record_progress(&self, task: &TaskRow, progress: f64) -> Result<bool> {
        let query = sqlx::query(
            "UPDATE tasks SET progress = $1 WHERE id = $2 AND attempt = $3 AND state = 'running'",
        );
        Ok(query
            .bind(progress)
            .bind(&task.id)
            .bind(task.attempt)
            .execute(&self.writer)
            .await?
            .rows_affected()
            > 0)
    }

    /// Makes the files fetched from a job's source its input, if this attempt still holds the job.
    pub async fn attach_input(&self, task: &TaskRow, input: &NewCheckpoint) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let query = sqlx::query(
            "UPDATE tasks SET checkpoint_id = $1 WHERE id = $2 AND attempt = $3 AND state = 'running'",
        );
        if query
            .bind(&input.id)
            .bind(&task.id)
            .bind(task.attempt)
            .execute(&mut *transaction)
            .await?
            .rows_affected()
            == 0
        {
            return Ok(false);
        }
        checkpoints::insert(&mut transaction, input, false).await?;
        checkpoints::hold(&mut transaction, &task.id, &input.id).await?;
        Ok(transaction.commit().await.map(|()| true)?)
    }

    /// Publishes an attempt's end and returns the blobs that this frees, or `None` if the attempt no
    /// longer holds the task.
    pub async fn complete(
        &self,
        task: &TaskRow,
        completion: &Completion,
    ) -> Result<Option<Vec<String>>> {
        let mut transaction = self.begin().await?;
        let succeeded = completion.error.is_none();
        let query = "UPDATE tasks SET state = $1, progress = COALESCE($2, progress), outcome = $3, error = $4, \
                     output_checkpoint_id = $5, report_blob = $6, finished_at = $7 \
                     WHERE id = $8 AND attempt = $9 AND state = 'running'";
        let updated = sqlx::query(query)
            .bind(if succeeded { State::Succeeded } else { State::Failed }.name())
            .bind(succeeded.then_some(1.0))
            .bind(&completion.outcome)
            .bind(completion.error.as_ref().map(serde_json::to_string).transpose()?)
            .bind(completion.output.as_ref().map(|output| &output.id))
            .bind(&completion.report_blob)
            .bind(now())
            .bind(&task.id)
            .bind(task.attempt)
            .execute(&mut *transaction)
            .await?;
        if updated.rows_affected() == 0 {
            return Ok(None);
        }
        if let Some(output) = &completion.output {
            checkpoints::insert(&mut transaction, output, false).await?;
            checkpoints::hold(&mut transaction, &task.id, &output.id).await?;
        }
        let freed = match task.kind {
            Kind::Comparison => checkpoints::release(&mut transaction, &task.id).await?,
            Kind::Job => Vec::new(),
        };
        transaction.commit().await?;
        Ok(Some(freed))
    }

    /// Hands back an attempt that was stopped through no fault of the task.
    pub async fn requeue(&self, task: &TaskRow) -> Result<()> {
        let query = "UPDATE tasks SET state = 'queued', progress = 0 WHERE id = $1 AND attempt = $2 AND state = 'running'";
        Ok(sqlx::query(query)
            .bind(&task.id)
            .bind(task.attempt)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    /// Queues again whatever was running when the last process died. Returns how many that was.
    pub async fn requeue_crashed(&self) -> Result<u64> {
        let detail = format!(
            "the server died {MAX_CRASHES} times while running this; it may need more memory"
        );
        let failure = serde_json::to_string(&Failure { code: "worker_crashed".into(), detail })?;
        let give_up = "UPDATE tasks SET state = 'failed', error = $1, finished_at = $2 WHERE state = 'running' AND crashes + 1 >= $3";
        sqlx::query(give_up)
            .bind(failure)
            .bind(now())
            .bind(MAX_CRASHES)
            .execute(&self.writer)
            .await?;
        let retry = "UPDATE tasks SET state = 'queued', progress = 0, crashes = crashes + 1 WHERE state = 'running'";
        Ok(sqlx::query(retry).execute(&self.writer).await?.rows_affected())
    }

    /// Leaves a finished job as it is.
    pub async fn cancel(&self, id: &str) -> Result<()> {
        let query = "UPDATE tasks SET state = 'cancelled', finished_at = $1 \
                     WHERE id = $2 AND kind = 'job' AND state IN ('queued', 'running')";
        Ok(sqlx::query(query).bind(now()).bind(id).execute(&self.writer).await.map(drop)?)
    }

    /// Returns the blobs that are now free.
    pub async fn delete_task(&self, kind: Kind, id: &str) -> Result<Vec<String>> {
        let mut transaction = self.begin().await?;
        let query = sqlx::query_as("SELECT * FROM tasks WHERE id = $1 AND kind = $2")
            .bind(id)
            .bind(kind.name());
        let task: TaskRow = query
            .fetch_optional(&mut *transaction)
            .await?
            .ok_or_else(|| not_found(kind.name(), id))?;
        if kind == Kind::Job && !task.state.is_final() {
            let message = format!(
                "job `{id}` is {}; cancel it first with POST /jobs/{id}/cancel",
                task.state
            );
            return Err(Refusal::JobNotFinished.because(message));
        }
        let mut blobs = checkpoints::release(&mut transaction, id).await?;
        blobs.extend(task.report_blob);
        sqlx::query("DELETE FROM tasks WHERE id = $1").bind(id).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(blobs)
    }
}
