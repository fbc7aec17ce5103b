//! Filling an open checkpoint, file by file or part by part.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::{Extension, Json};
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::body::RequestBody;
use super::openapi::Binary;
use super::query::{Parameters, Path, Query};
use crate::engine::base::error::invalid;
use crate::engine::options::Fields;
use crate::server::error::{Refusal, Result};
use crate::server::service::{CheckpointInfo, PartInfo, PartRequest};

const MAX_PART_NUMBER: u64 = 10_000;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PartParameters {
    /// The part's number, from 1. Parts may have any size and arrive in any order. Leave it out to
    /// send the file whole.
    #[param(minimum = 1, maximum = 10000)]
    part: Option<u64>,
    /// The SHA-256 of this request's body, in hex.
    sha256: Option<String>,
}

impl Parameters for PartParameters {
    fn take(fields: &mut Fields) -> Result<Self> {
        let parameters = Self { part: fields.take("part")?, sha256: fields.take("sha256")? };
        if parameters.part.is_some_and(|part| !(1..=MAX_PART_NUMBER).contains(&part)) {
            return Err(invalid("part", format!("expected 1 to {MAX_PART_NUMBER}")).into());
        }
        Ok(parameters)
    }
}

/// Send one file, or one part of it, to an open checkpoint.
///
/// The body is the bytes themselves, as `curl -T` sends them. Sending again replaces. A complete
/// checkpoint takes only a whole copy of one of its `damaged_files`.
#[utoipa::path(put, path = "/checkpoints/{id}/files/{*path}", tag = "checkpoints",
    params(("id" = String, Path), ("path" = String, Path), PartParameters),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "It is stored, and will survive a crash.", body = PartInfo),
        (status = 409, description = "The checkpoint is complete.")))]
pub async fn upload_file(
    Extension(service): App,
    Path((checkpoint_id, path)): Path<(String, String)>,
    Query(PartParameters { part, sha256 }): Query<PartParameters>,
    body: RequestBody,
) -> Result<Json<PartInfo>> {
    if body.is_type("multipart/form-data") {
        return Err(Refusal::UnsupportedMediaType
            .because("send the bytes themselves, as in curl -T model.safetensors"));
    }
    service
        .put_part(PartRequest { checkpoint_id, path, part, sha256, length: body.length }, body)
        .await
        .map(Json)
}

/// Remove one file from an open checkpoint.
#[utoipa::path(delete, path = "/checkpoints/{id}/files/{*path}", tag = "checkpoints",
    params(("id" = String, Path), ("path" = String, Path)),
    responses((status = 204, description = "Removed."), (status = 409, description = "The checkpoint is complete.")))]
pub async fn remove_file(
    Extension(service): App,
    Path((id, path)): Path<(String, String)>,
) -> Result<StatusCode> {
    service.remove_file(id, path).await.map(|()| StatusCode::NO_CONTENT)
}

/// What the files should be.
#[derive(ToSchema)]
#[schema(examples(json!({"sha256": {"config.json": "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"}})))]
pub struct CompleteRequest {
    /// The SHA-256 of any of the whole files, by path.
    #[schema(required = false)]
    sha256: BTreeMap<String, String>,
}

/// Complete an open checkpoint.
///
/// If a shard or a part is missing, the answer lists it and the checkpoint stays open. It is safe
/// to ask again.
#[utoipa::path(post, path = "/checkpoints/{id}/complete", tag = "checkpoints", params(("id" = String, Path)),
    request_body = CompleteRequest,
    responses(
        (status = 200, description = "The checkpoint, ready for jobs.", body = CheckpointInfo),
        (status = 409, description = "A file changed meanwhile.")))]
pub async fn complete_checkpoint(
    Extension(service): App,
    Path(id): Path<String>,
    _: Query<()>,
    body: RequestBody,
) -> Result<Json<CheckpointInfo>> {
    let mut fields = body.json_fields().await?;
    let request = CompleteRequest { sha256: fields.take("sha256")?.unwrap_or_default() };
    fields.finish()?;
    service.complete_checkpoint(id, request.sha256).await.map(Json)
}
