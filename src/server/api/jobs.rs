//! `/jobs`.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::body::RequestBody;
use super::openapi::{Binary, JobForm, JobJson};
use super::query::{Paging, Parameters, Path, Query, Rendering, Wait, rendered};
use super::{App, archive, download, form};
use crate::engine::base::supervisor;
use crate::engine::io::SourceExt;
use crate::engine::options::Fields;
use crate::engine::report::Report;
use crate::render::ReportFormat;
use crate::server::admission::WorkKind;
use crate::server::error::{Refusal, Result};
use crate::server::service::{Job, JobRequest, Verdict};
use crate::server::store::{Kind, TaskFilter};

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

/// Submit a job.
///
/// Send the checkpoint's files with the options as a form, or name a stored checkpoint or a source in JSON.
/// What the headers can reveal is refused here, before anything is queued.
#[utoipa::path(post, path = "/jobs", tag = "jobs",
    params(Wait, ("Idempotency-Key" = Option<String>, Header, nullable = false, min_length = 1, max_length = 255,
        description = "Repeating a request with its key gives the first job, and no second one.")),
    request_body(content((JobJson = "application/json"), (JobForm = "multipart/form-data"))),
    responses(
        (status = 202, description = "The job is stored, and will survive a crash.", body = Job,
            headers(("Location" = String, description = "The job's URL."))),
        (status = 429, description = "The quota of queued jobs is used up.")))]
pub async fn submit_job(
    Extension(service): App,
    Query(wait): Query<Wait>,
    headers: HeaderMap,
    body: RequestBody,
) -> Result<impl IntoResponse> {
    let key = idempotency_key(&headers)?;
    let id = form::with_upload(&service, body, JobRequest::check_so_far, async |fields, upload| {
        service.submit_job(JobRequest::new(fields, upload)?, key).await
    })
    .await?;
    let job = service.job(&id, wait.duration()).await?;
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/jobs/{id}"))], Json(job)))
}

pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()));
    let problem = format!(
        "an Idempotency-Key has 1 to {MAX_IDEMPOTENCY_KEY_BYTES} printable ASCII characters"
    );
    key.map(|key| Some(key.to_owned())).ok_or_else(|| Refusal::InvalidRequest.because(problem))
}

impl Parameters for TaskFilter {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self {
            state: fields.take("state")?,
            checkpoint_id: fields.take("checkpoint_id")?,
            name: fields.take("name")?,
        })
    }
}

/// One page of jobs.
#[derive(Serialize, ToSchema)]
pub struct JobList {
    items: Vec<Job>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

/// List jobs, newest first.
#[utoipa::path(get, path = "/jobs", tag = "jobs", params(TaskFilter, Paging),
    responses((status = 200, description = "One page.", body = JobList)))]
pub async fn list_jobs(
    Extension(service): App,
    Query((filter, paging)): Query<(TaskFilter, Paging)>,
) -> Result<Json<JobList>> {
    let listed = service.list_jobs(&filter, &paging.page()).await?;
    Ok(Json(JobList { next_cursor: listed.next_cursor(|job| &job.id), items: listed.items }))
}

/// Read a job, or wait for it.
#[utoipa::path(get, path = "/jobs/{id}", tag = "jobs", params(("id" = String, Path), Wait),
    responses((status = 200, description = "The job. A failed one has its `error`.", body = Job)))]
pub async fn get_job(
    Extension(service): App,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Job>> {
    service.job(&id, wait.duration()).await.map(Json)
}

/// Cancel a queued or running job.
///
/// A job that has finished stays as it is, but any publishing that is still to be done is given up.
#[utoipa::path(post, path = "/jobs/{id}/cancel", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "The job, in a final state.", body = Job)))]
pub async fn cancel_job(Extension(service): App, Path(id): Path<String>) -> Result<Json<Job>> {
    service.cancel_job(id).await.map(Json)
}

/// Delete a finished job.
///
/// The job's result and the files sent with it go too, unless another job uses them.
#[utoipa::path(delete, path = "/jobs/{id}", tag = "jobs", params(("id" = String, Path)),
    responses((status = 204, description = "Deleted."), (status = 409, description = "The job has not finished.")))]
pub async fn delete_job(Extension(service): App, Path(id): Path<String>) -> Result<StatusCode> {
    service.delete_task(Kind::Job, id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Read a job's report.
#[utoipa::path(get, path = "/jobs/{id}/report", tag = "jobs", params(("id" = String, Path), Rendering),
    responses(
        (status = 200, description = "Sizes and errors, overall and for each tensor.", content(
            (Report = "application/json"), (String = "text/plain"), (String = "text/markdown"), (String = "text/csv"), (String = "text/html"))),
        (status = 409, description = "The job has not succeeded.")))]
pub async fn get_report(
    Extension(service): App,
    Path(id): Path<String>,
    Query(rendering): Query<Rendering>,
) -> Result<Response> {
    let file = service.job_report(&id).await?;
    let Some(format) = rendering.format() else {
        let pieces = service.reader.stream(&file, 0..file.bytes());
        let body = download::started(&service, file.bytes(), pieces).await?;
        return Ok(rendered(ReportFormat::Json, ([(header::CONTENT_LENGTH, file.bytes())], body)));
    };
    let source = service.reader.sources(&[file]).remove(0);
    let Job { name, options, .. } = service.job(&id, Duration::ZERO).await?;
    let render = move || -> Result<_> {
        let report = serde_json::from_slice(&source.read_up_to(0, source.size())?)?;
        let options = serde_json::from_value(options)?;
        supervisor::check()?;
        Ok(format.report(&report, name.as_deref(), &options))
    };
    Ok(rendered(format, service.compute(WorkKind::Report, render).await?))
}

/// Gate a pipeline on a job.
///
/// The answer is 200 only if the job succeeded, each of its `limits` holds and it has been published, so
/// `curl --fail-with-body` fails otherwise and prints why.
#[utoipa::path(get, path = "/jobs/{id}/verdict", tag = "jobs", params(("id" = String, Path), Wait),
    responses(
        (status = 200, description = "The job passed.", body = Verdict),
        (status = 409, description = "`job_not_finished`."),
        (status = 422, description = "`job_failed`, `limits_missed` with each miss, or `not_published`.")))]
pub async fn get_verdict(
    Extension(service): App,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Verdict>> {
    service.job(&id, wait.duration()).await?.verdict().map(Json)
}

/// Download one file of a job's result.
///
/// The ETag is the file's SHA-256. `Range`, `If-Range` and `If-None-Match` are honoured.
#[utoipa::path(get, path = "/jobs/{id}/files/{*path}", tag = "jobs", params(("id" = String, Path), ("path" = String, Path)),
    responses(
        (status = 200, description = "The file.", body = Binary, content_type = "application/octet-stream"),
        (status = 206, description = "The range asked for.", body = Binary, content_type = "application/octet-stream"),
        (status = 304, description = "The client has this file already."),
        (status = 409, description = "The job has not succeeded."),
        (status = 416, description = "The range lies outside the file.")))]
pub async fn download_job_file(
    Extension(service): App,
    Path((id, path)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Response> {
    let file = service.checkpoint_file(&service.job_output(&id).await?, &path).await?;
    download::respond(&service, &file, &headers).await
}

/// Download a job's whole result as a tar.
#[utoipa::path(get, path = "/jobs/{id}/archive", tag = "jobs", params(("id" = String, Path)),
    responses(
        (status = 200, description = "The files, with no folder around them.", body = Binary, content_type = "application/octet-stream"),
        (status = 409, description = "The job has not succeeded.")))]
pub async fn download_job_archive(
    Extension(service): App,
    Path(id): Path<String>,
) -> Result<Response> {
    let files = service.complete_files(&service.job_output(&id).await?).await?;
    archive::respond(&service, &id, &files).await
}
