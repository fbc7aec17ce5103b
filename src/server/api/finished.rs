//! `/jobs/{id}/finished-files`.

use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use utoipa::IntoParams;

use super::openapi::Binary;
use super::query::{Parameters, Path, Query, Wait};
use super::{App, download};
use crate::engine::options::Fields;
use crate::server::error::{Refusal, Result};
use crate::server::service::FinishedFiles;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Known {
    /// How many files the last answer listed; 0 by default. Any other number of them ends the `wait`.
    known: Option<u64>,
}

impl Parameters for Known {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self { known: fields.take("known")? })
    }
}

/// List the files that a running job has finished.
///
/// The job may still fail, start again or replace a file. Use a copy only once the job has succeeded
/// with its SHA-256 among the `files`.
#[utoipa::path(get, path = "/jobs/{id}/finished-files", tag = "jobs", params(("id" = String, Path), Known, Wait),
    responses((status = 200, description = "The files so far.", body = FinishedFiles)))]
pub async fn list_finished_files(
    Extension(service): App,
    Path(id): Path<String>,
    Query((Known { known }, wait)): Query<(Known, Wait)>,
) -> Result<Json<FinishedFiles>> {
    service.finished_files(&id, known.unwrap_or(0), wait.duration()).await.map(Json)
}

/// Download a file that a job has finished, even while the job runs.
///
/// The ETag is the file's SHA-256. `Range`, `If-Range` and `If-None-Match` are honoured.
#[utoipa::path(get, path = "/jobs/{id}/finished-files/{*path}", tag = "jobs", params(("id" = String, Path), ("path" = String, Path)),
    responses(
        (status = 200, description = "The file.", body = Binary, content_type = "application/octet-stream"),
        (status = 206, description = "The range asked for.", body = Binary, content_type = "application/octet-stream"),
        (status = 304, description = "The client has this file already."),
        (status = 409, description = "The file is not finished, or the job has no result."),
        (status = 416, description = "The range lies outside the file.")))]
pub async fn download_finished_file(
    Extension(service): App,
    Path((id, path)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Response> {
    let file = service.finished_file(&id, &path).await?;
    // An attempt deletes the files that it gives up before it removes their rows.
    download::respond(&service, &file, &headers).await.map_err(|error| {
        match service.reader.check_none_replaced() {
            Ok(()) => error,
            Err(_) => Refusal::JobNotFinished.because("the job has discarded this file"),
        }
    })
}
