//! Comparisons: a table of models before and after quantizing, which a worker fills in.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{Name, Service, parse_stored, timestamp};
use crate::engine::base::error::{Result as EngineResult, invalid};
use crate::engine::compare::Row;
use crate::engine::options::{Fields, FromField, Text};
use crate::server::error::{Failure, Result};
use crate::server::store::{Kind, NewTask, State, TaskRow};

/// The models to compare.
#[derive(ToSchema)]
#[schema(examples(json!({"rows": [{"job_id": "019b5a4e-8d20-7a11-b3c4-5e6f7a8b9c0d", "max_bytes": 50_000_000}]})))]
pub struct ComparisonRequest {
    /// A label of up to 256 characters.
    pub name: Option<String>,
    #[schema(min_items = 1, max_items = 1000)]
    pub rows: Vec<RowRequest>,
    /// Run both models of each row, whatever tool made them, and report how their predictions differ.
    #[schema(required = false)]
    pub evaluate: bool,
    /// A text to evaluate on, in place of the built-in one. It implies `evaluate`.
    #[schema(value_type = Option<String>)]
    pub evaluation_text: Option<Text>,
}

/// A job, or a pair of checkpoints of which one may be left out.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = ComparisonRowRequest)]
pub struct RowRequest {
    pub name: Option<String>,
    /// The comparison waits for the job to finish.
    pub job_id: Option<String>,
    pub original_id: Option<String>,
    pub quantized_id: Option<String>,
    /// The size target. For a job it defaults to the job's own `max_bytes`.
    pub max_bytes: Option<u64>,
    /// A comparison is stored as a list of its rows, so each row repeats its `evaluate`.
    #[schema(ignore)]
    #[serde(default)]
    pub evaluate: bool,
}

impl FromField for RowRequest {
    fn from_field(key: &str, value: Value) -> EngineResult<Self> {
        let mut fields = Fields::nested(key, value)?;
        let row = Self {
            name: fields.take::<Name>("name")?.map(|name| name.0),
            job_id: fields.take("job_id")?,
            original_id: fields.take("original_id")?,
            quantized_id: fields.take("quantized_id")?,
            max_bytes: fields.take_size("max_bytes")?,
            evaluate: false,
        };
        fields.finish()?;
        let checkpoint = row.checkpoints().next();
        match (&row.job_id, checkpoint, &row.name) {
            (Some(_), Some(_), _) => {
                Err(invalid(key, "takes `job_id` or checkpoint ids, not both"))
            }
            (None, None, None) => {
                Err(invalid(key, "needs `job_id`, or `original_id` and `quantized_id`"))
            }
            _ => Ok(row),
        }
    }
}

impl RowRequest {
    fn checkpoints(&self) -> impl Iterator<Item = &String> + use<'_> {
        [self.original_id.as_ref(), self.quantized_id.as_ref()].into_iter().flatten()
    }
}

impl ComparisonRequest {
    pub fn new(mut fields: Fields) -> Result<Self> {
        let (name, rows) = (fields.take::<Name>("name")?, fields.take::<Vec<RowRequest>>("rows")?);
        let evaluate = fields.take("evaluate")?.unwrap_or_default();
        let evaluation_text = fields.take("evaluation_text")?;
        fields.finish()?;
        let rows = rows
            .filter(|rows| !rows.is_empty())
            .ok_or_else(|| invalid("rows", "needs at least one row"))?;
        Ok(Self { name: name.map(|name| name.0), rows, evaluate, evaluation_text })
    }
}

/// Models before and after quantizing, side by side.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    pub id: String,
    pub name: Option<String>,
    pub state: State,
    /// From 0 to 1.
    pub progress: f64,
    /// Empty until the comparison succeeds.
    pub rows: Vec<Row>,
    /// The sum of the rows that have both sides.
    pub totals: Option<Row>,
    /// Whether every row that can be judged passed.
    pub passed: Option<bool>,
    pub error: Option<Failure>,
    #[schema(format = DateTime)]
    pub created_at: String,
    #[schema(format = DateTime)]
    pub finished_at: Option<String>,
}

impl Comparison {
    pub(super) fn from_row(task: TaskRow) -> Result<Self> {
        let rows: Option<Vec<Row>> = parse_stored(task.outcome.as_ref())?;
        let totals = rows.as_deref().map(Row::total);
        Ok(Self {
            id: task.id,
            name: task.name,
            state: task.state,
            progress: task.progress,
            rows: rows.unwrap_or_default(),
            passed: totals.as_ref().and_then(|totals| totals.passed),
            totals,
            error: parse_stored(task.error.as_ref())?,
            created_at: timestamp(task.created_at),
            finished_at: task.finished_at.map(timestamp),
        })
    }
}

impl Service {
    pub async fn submit_comparison(self: &Arc<Self>, request: ComparisonRequest) -> Result<String> {
        let ComparisonRequest { name, mut rows, evaluate, evaluation_text } = request;
        rows.iter_mut().for_each(|row| row.evaluate = evaluate || evaluation_text.is_some());
        let task = NewTask {
            texts: Vec::from_iter(evaluation_text.map(|Text(text)| ("evaluation_text", text))),
            reads: rows.iter().flat_map(RowRequest::checkpoints).cloned().collect(),
            awaits: rows.iter().filter_map(|row| row.job_id.clone()).collect(),
            ..NewTask::new(Kind::Comparison, name, serde_json::to_string(&rows)?)
        };
        for id in &task.reads {
            self.complete_files(id).await?;
        }
        self.commit(|service| async move {
            service.records.insert_tasks(&[task]).await.inspect(|id| service.node.dispatch(id))
        })
        .await
    }

    pub async fn comparison(&self, id: &str, wait: Duration) -> Result<Comparison> {
        Comparison::from_row(self.wait_for(Kind::Comparison, id, wait).await?)
    }
}
