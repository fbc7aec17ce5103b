//! `/checkpoints`.

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::{IntoParams, ToSchema};

use super::body::RequestBody;
use super::openapi::{Binary, CheckpointForm, CheckpointJson};
use super::query::{Paging, Parameters, Path, Query};
use super::{App, archive, download, form};
use crate::engine::options::Fields;
use crate::server::error::Result;
use crate::server::service::{CheckpointInfo, Name};

fn read_name(mut fields: Fields) -> Result<Option<String>> {
    let name = fields.take::<Name>("name")?;
    fields.finish()?;
    Ok(name.map(|name| name.0))
}

/// Upload a checkpoint, or open an empty one.
///
/// It serves any number of jobs, and stays until it is deleted. A lone tar or zip is unpacked. With
/// no files it is open: send them with PUT, and then complete it.
#[utoipa::path(post, path = "/checkpoints", tag = "checkpoints",
    request_body(content((CheckpointJson = "application/json"), (CheckpointForm = "multipart/form-data"))),
    responses((status = 201, description = "The checkpoint is stored.", body = CheckpointInfo,
        headers(("Location" = String, description = "The checkpoint's URL.")))))]
pub async fn create_checkpoint(
    Extension(service): App,
    _: Query<()>,
    body: RequestBody,
) -> Result<Response> {
    let checkpoint = form::with_upload(
        &service,
        body,
        |fields| read_name(fields).map(drop),
        async |fields, upload| service.create_checkpoint(read_name(fields)?, upload).await,
    )
    .await?;
    let location = format!("/checkpoints/{}", checkpoint.id);
    Ok((StatusCode::CREATED, [(header::LOCATION, location)], Json(checkpoint)).into_response())
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Only checkpoints with exactly this name.
    name: Option<String>,
}

impl Parameters for Filter {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self { name: fields.take("name")? })
    }
}

/// One page of checkpoints.
#[derive(Serialize, ToSchema)]
pub struct CheckpointList {
    items: Vec<CheckpointInfo>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

/// List checkpoints, newest first.
///
/// The list includes the inputs and results of jobs.
#[utoipa::path(get, path = "/checkpoints", tag = "checkpoints", params(Filter, Paging),
    responses((status = 200, description = "One page.", body = CheckpointList)))]
pub async fn list_checkpoints(
    Extension(service): App,
    Query((filter, paging)): Query<(Filter, Paging)>,
) -> Result<Json<CheckpointList>> {
    let listed = service.list_checkpoints(filter.name.as_deref(), &paging.page()).await?;
    let next_cursor = listed.next_cursor(|checkpoint| &checkpoint.id);
    Ok(Json(CheckpointList { items: listed.items, next_cursor }))
}

/// Inspect a checkpoint's files and tensors.
#[utoipa::path(get, path = "/checkpoints/{id}", tag = "checkpoints", params(("id" = String, Path)),
    responses((status = 200, description = "The checkpoint.", body = CheckpointInfo)))]
pub async fn get_checkpoint(
    Extension(service): App,
    Path(id): Path<String>,
) -> Result<Json<CheckpointInfo>> {
    service.inspect_checkpoint(&id).await.map(Json)
}

/// Delete a checkpoint.
#[utoipa::path(delete, path = "/checkpoints/{id}", tag = "checkpoints", params(("id" = String, Path)),
    responses(
        (status = 204, description = "Deleted."),
        (status = 409, description = "It is the input of an unfinished job, or the result of a job.")))]
pub async fn delete_checkpoint(
    Extension(service): App,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    service.delete_checkpoint(id).await.map(|()| StatusCode::NO_CONTENT)
}

/// Download one file of a checkpoint.
///
/// The ETag is the file's SHA-256. `Range`, `If-Range` and `If-None-Match` are honoured.
#[utoipa::path(get, path = "/checkpoints/{id}/files/{*path}", tag = "checkpoints",
    params(("id" = String, Path), ("path" = String, Path)),
    responses(
        (status = 200, description = "The file.", body = Binary, content_type = "application/octet-stream"),
        (status = 206, description = "The range asked for.", body = Binary, content_type = "application/octet-stream"),
        (status = 304, description = "The client has this file already."),
        (status = 409, description = "The checkpoint is still open."),
        (status = 416, description = "The range lies outside the file.")))]
pub async fn download_checkpoint_file(
    Extension(service): App,
    Path((id, path)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Response> {
    download::respond(&service, &service.checkpoint_file(&id, &path).await?, &headers).await
}

/// Download a whole checkpoint as a tar.
#[utoipa::path(get, path = "/checkpoints/{id}/archive", tag = "checkpoints", params(("id" = String, Path)),
    responses(
        (status = 200, description = "The files, with no folder around them.", body = Binary, content_type = "application/octet-stream"),
        (status = 409, description = "The checkpoint is still open.")))]
pub async fn download_checkpoint_archive(
    Extension(service): App,
    Path(id): Path<String>,
) -> Result<Response> {
    archive::respond(&service, &id, &service.complete_files(&id).await?).await
}
