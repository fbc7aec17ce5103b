//! `/batches`.

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};

use super::body::RequestBody;
use super::jobs::idempotency_key;
use super::openapi::{BatchForm, BatchJson};
use super::query::{Path, Query, Wait};
use super::{App, form};
use crate::server::error::Result;
use crate::server::service::{Batch, check_batch_so_far};

/// Submit several jobs on one input.
///
/// It takes a job's request and `jobs`, a list of options, each of which makes a job. An option outside
/// the list holds for every job that does not give its own. Each result gets a place of its own within
/// such a `destination`, named for its scheme. If one job is refused, none is queued.
#[utoipa::path(post, path = "/batches", tag = "batches",
    params(Wait, ("Idempotency-Key" = Option<String>, Header, nullable = false, min_length = 1, max_length = 255,
        description = "Repeating a request with its key gives the first batch, and no second one.")),
    request_body(content((BatchJson = "application/json"), (BatchForm = "multipart/form-data"))),
    responses(
        (status = 202, description = "The batch is stored, and will survive a crash.", body = Batch,
            headers(("Location" = String, description = "The batch's URL."))),
        (status = 429, description = "The quota of queued jobs is used up.")))]
pub async fn submit_batch(
    Extension(service): App,
    Query(wait): Query<Wait>,
    headers: HeaderMap,
    body: RequestBody,
) -> Result<impl IntoResponse> {
    let key = idempotency_key(&headers)?;
    let submit = async |fields, upload: &_| service.submit_batch(fields, upload, key).await;
    let id = form::with_upload(&service, body, check_batch_so_far, submit).await?;
    let batch = service.batch(&id, wait.duration()).await?;
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/batches/{id}"))], Json(batch)))
}

/// Read a batch, or wait for it.
#[utoipa::path(get, path = "/batches/{id}", tag = "batches", params(("id" = String, Path), Wait),
    responses((status = 200, description = "The batch, with its jobs and its comparison.", body = Batch)))]
pub async fn get_batch(
    Extension(service): App,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
) -> Result<Json<Batch>> {
    service.batch(&id, wait.duration()).await.map(Json)
}

/// Cancel a batch.
///
/// The jobs that have finished stay as they are, and so does what has been published.
#[utoipa::path(post, path = "/batches/{id}/cancel", tag = "batches", params(("id" = String, Path)),
    responses((status = 200, description = "The batch, in a final state.", body = Batch)))]
pub async fn cancel_batch(Extension(service): App, Path(id): Path<String>) -> Result<Json<Batch>> {
    service.cancel_batch(&id).await.map(Json)
}

/// Delete a finished batch, with its jobs and their results.
#[utoipa::path(delete, path = "/batches/{id}", tag = "batches", params(("id" = String, Path)),
    responses((status = 204, description = "Deleted."), (status = 409, description = "The batch has not finished.")))]
pub async fn delete_batch(Extension(service): App, Path(id): Path<String>) -> Result<StatusCode> {
    service.delete_batch(&id).await.map(|()| StatusCode::NO_CONTENT)
}
