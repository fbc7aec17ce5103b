//! Tasks as workers see them. Every write names its attempt, so a superseded one changes nothing.

use sqlx::FromRow;

use super::{
    Blob, Database, DeviceClass, Kind, NewCalibrationCache, NewCheckpoint, Priority, Records,
    Renewal, State, TaskRow, now,
};
use crate::engine::base::Stage;
use crate::engine::base::names::Named;
use crate::server::error::{Failure, Result};

/// A task that was running during this many crashes is taken to be their cause.
const MAX_CRASHES: i64 = 3;

/// Completes a query on `tasks t` with the condition that `t` waits for no other task, nor for its upload.
macro_rules! ready {
    ($select:literal, $order:literal) => {
        concat!(
            $select,
            " AND NOT EXISTS (SELECT 1 FROM task_waits w JOIN tasks a ON a.id = w.awaited_id \
             WHERE w.task_id = t.id AND a.state IN ('queued', 'running')) \
             AND NOT EXISTS (SELECT 1 FROM checkpoints c WHERE c.id = t.checkpoint_id \
             AND c.state = 'open' AND t.state = 'queued' AND t.attempt > 0) ",
            $order
        )
    };
}

/// This is an unfinished task that waits for no other.
#[derive(FromRow)]
pub struct Waiting {
    pub id: String,
    #[sqlx(try_from = "String")]
    pub wanted_device: DeviceClass,
    #[sqlx(try_from = "i64")]
    pub priority: Priority,
}

#[derive(Default)]
pub struct AttemptProgress {
    pub stage: Option<Stage>,
    pub progress: f64,
    pub bytes_per_second: Option<i64>,
    pub seconds_left: Option<i64>,
}

#[derive(Default)]
pub struct Completion {
    pub error: Option<Failure>,
    pub outcome: Option<String>,
    pub output: Option<NewCheckpoint>,
    pub report: Option<Blob>,
    pub cache_key: Option<String>,
    pub calibration_cache: Option<NewCalibrationCache>,
}

impl Database {
    /// Returns every task that should have a message in the queue, oldest first.
    pub async fn all_waiting(&self) -> Result<Vec<Waiting>> {
        let query = ready!(
            "SELECT id, wanted_device, priority FROM tasks t WHERE state IN ('queued', 'running')",
            "ORDER BY id"
        );
        Ok(sqlx::query_as(query).fetch_all(&self.readers).await?)
    }

    /// Returns which of this task and the tasks that wait for it can start.
    pub async fn waiting_since(&self, id: &str) -> Result<Vec<Waiting>> {
        let query = ready!(
            "SELECT id, wanted_device, priority FROM tasks t WHERE state = 'queued' \
             AND id IN (SELECT task_id FROM task_waits WHERE awaited_id = $1 UNION SELECT $1)",
            "ORDER BY id"
        );
        Ok(sqlx::query_as(query).bind(id).fetch_all(&self.readers).await?)
    }

    pub async fn state_of(&self, id: &str) -> Result<Option<State>> {
        let query = sqlx::query_scalar::<_, String>("SELECT state FROM tasks WHERE id = $1");
        let state = query.bind(id).fetch_optional(&self.readers).await?;
        Ok(state.and_then(|state| state.try_into().ok()))
    }

    /// Renews the attempt's lease. Returns whether it still holds the task.
    pub async fn record_progress(&self, task: &TaskRow, pace: AttemptProgress) -> Result<bool> {
        let query = "UPDATE tasks SET progress = $1, bytes_per_second = $2, seconds_left = $3, renewed_at = $4, \
                     stage = $7 WHERE id = $5 AND attempt = $6 AND state = 'running'";
        let query = sqlx::query(query).bind(pace.progress).bind(pace.bytes_per_second);
        let query = query.bind(pace.seconds_left).bind(now()).bind(&task.id).bind(task.attempt);
        let query = query.bind(pace.stage.map(Stage::name));
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Hands back an attempt that was stopped through no fault of the task.
    pub async fn requeue(&self, task: &TaskRow) -> Result<()> {
        let query = "UPDATE tasks SET state = 'queued', progress = 0 \
                     WHERE id = $1 AND attempt = $2 AND state = 'running'";
        let query = sqlx::query(query).bind(&task.id).bind(task.attempt);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    pub async fn running_tasks(&self) -> Result<Vec<Renewal>> {
        let query = sqlx::query_as("SELECT id, renewed_at FROM tasks WHERE state = 'running'");
        Ok(query.fetch_all(&self.readers).await?)
    }

    /// Queues again, or at last fails, a task whose worker has not been heard of since `last`.
    pub async fn requeue_crashed(&self, last: &Renewal) -> Result<()> {
        let detail =
            format!("{MAX_CRASHES} workers died while running this; it may need more memory");
        let failure = serde_json::to_string(&Failure { code: "worker_crashed".into(), detail })?;
        let query = "UPDATE tasks SET crashes = crashes + 1, progress = 0, \
                     state = CASE WHEN crashes + 1 >= $1 THEN 'failed' ELSE 'queued' END, \
                     error = CASE WHEN crashes + 1 >= $1 THEN $2 END, \
                     finished_at = CASE WHEN crashes + 1 >= $1 THEN $3 END \
                     WHERE id = $4 AND renewed_at = $5 AND state = 'running'";
        let query = sqlx::query(query).bind(MAX_CRASHES).bind(failure).bind(now());
        Ok(query.bind(&last.id).bind(last.renewed_at).execute(&self.writer).await.map(drop)?)
    }

    /// Counts the unfinished tasks in each state and for each device.
    pub async fn backlog(&self) -> Result<Vec<(String, String, i64)>> {
        let query = "SELECT state, wanted_device, COUNT(*) FROM tasks \
                     WHERE state IN ('queued', 'running') GROUP BY state, wanted_device";
        Ok(sqlx::query_as(query).fetch_all(&self.readers).await?)
    }
}

impl Records {
    /// Makes the files fetched from a job's source its input, if this attempt still holds the job.
    pub async fn attach_input(&self, task: &TaskRow, input: &NewCheckpoint) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let query = "UPDATE tasks SET checkpoint_id = $1 WHERE id = $2 AND attempt = $3 AND state = 'running'";
        let query = sqlx::query(query).bind(&input.id).bind(&task.id).bind(task.attempt);
        if query.execute(transaction.sql()).await?.rows_affected() == 0 {
            return Ok(false);
        }
        transaction.insert_checkpoint(input, false).await?;
        transaction.hold_checkpoint(&task.id, &input.id).await?;
        if let Some(batch_id) = &task.batch_id {
            transaction.share_input(batch_id, &input.id).await?;
        }
        transaction.commit().await.map(|()| true)
    }

    /// Ends the job with a stored result, if there is one. Returns whether it did.
    pub async fn complete_from_cache(&self, task: &TaskRow, key: &str) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let reused = transaction.reuse_result(&task.id, task.attempt, key).await?;
        if reused {
            transaction.delete_texts(&task.id).await?;
        }
        transaction.commit().await.map(|()| reused)
    }

    /// Publishes an attempt's end and returns the blobs that this frees, or `None` if the attempt no
    /// longer holds the task.
    pub async fn complete(
        &self,
        task: &TaskRow,
        completion: &Completion,
    ) -> Result<Option<Vec<String>>> {
        let mut transaction = self.begin().await?;
        let state = if completion.error.is_none() { State::Succeeded } else { State::Failed };
        let query = "UPDATE tasks SET state = $1, progress = CASE WHEN $1 = 'succeeded' THEN 1 ELSE progress END, \
                     outcome = $2, error = $3, output_checkpoint_id = $4, report_blob = $5, cache_key = $6, \
                     report_bytes = $10, report_checksums = $11, finished_at = $7, \
                     charged_bytes = charged_bytes + $12 \
                     WHERE id = $8 AND attempt = $9 AND state = 'running'";
        let report = completion.report.as_ref();
        let outcome_bytes = completion.outcome.as_ref().map_or(0, |outcome| outcome.len() as i64);
        let updated = sqlx::query(query)
            .bind(state.name())
            .bind(&completion.outcome)
            .bind(completion.error.as_ref().map(serde_json::to_string).transpose()?)
            .bind(completion.output.as_ref().map(|output| &output.id))
            .bind(report.map(|report| &report.name))
            .bind(&completion.cache_key)
            .bind(now())
            .bind(&task.id)
            .bind(task.attempt)
            .bind(report.map(|report| report.bytes as i64))
            .bind(report.map(|report| report.checksums.encode()))
            .bind(outcome_bytes)
            .execute(transaction.sql())
            .await?;
        if updated.rows_affected() == 0 {
            return Ok(None);
        }
        transaction.growth += outcome_bytes + report.map_or(0, |report| report.bytes as i64);
        transaction.adopt(report.map(|report| &report.name)).await?;
        if let Some(output) = &completion.output {
            transaction.insert_checkpoint(output, false).await?;
            transaction.hold_checkpoint(&task.id, &output.id).await?;
        }
        transaction.delete_texts(&task.id).await?;
        let mut freed = transaction.release_layers(&task.id, None).await?;
        if task.kind == Kind::Comparison {
            freed.extend(transaction.release_checkpoints(&task.id).await?);
        }
        if let Some(calibration_cache) = &completion.calibration_cache {
            transaction.store_cache_if_room(calibration_cache).await?;
        }
        transaction.commit().await.map(|()| Some(freed))
    }
}
