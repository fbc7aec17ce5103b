//! `/plans`.

use axum::{Extension, Json};

use super::body::RequestBody;
use super::openapi::{JobJson, PlanForm};
use super::query::Query;
use super::{App, form};
use crate::engine::plan::PlanSummary;
use crate::server::error::Result;
use crate::server::service::JobRequest;

/// Plan a job without running it.
///
/// Takes a job's request, and stores nothing. To ask before uploading, send only the start of each
/// weight file, with its true size in `lengths`.
#[utoipa::path(post, path = "/plans", tag = "plans",
    request_body(content((JobJson = "application/json"), (PlanForm = "multipart/form-data"))),
    responses((status = 200, description = "What happens to each tensor, the output's size, and all blockers.", body = PlanSummary)))]
pub async fn create_plan(
    Extension(service): App,
    _: Query<()>,
    body: RequestBody,
) -> Result<Json<PlanSummary>> {
    form::with_upload(&service, body, JobRequest::check_so_far, async |mut fields, upload| {
        let lengths = fields.take("lengths")?.unwrap_or_default();
        service.plan(JobRequest::new(fields, upload)?, lengths).await.map(Json)
    })
    .await
}
