//! `/comparisons`.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::App;
use super::body::RequestBody;
use super::query::{Path, Query, Rendering, Wait, rendered};
use crate::server::error::{Refusal, Result};
use crate::server::service::{Comparison, ComparisonRequest};
use crate::server::store::{self, Kind};

/// A table has no place for a state, and an empty one could pass for a result.
fn respond(comparison: Comparison, rendering: &Rendering) -> Result<Response> {
    let (id, state) = (&comparison.id, comparison.state);
    match (rendering.format(), &comparison.error) {
        (None, _) => Ok(Json(comparison).into_response()),
        (Some(format), _) if state == store::State::Succeeded => {
            Ok(rendered(format, format.comparison(&comparison.rows, comparison.name.as_deref())))
        }
        (_, Some(failure)) => {
            Err(Refusal::NoResult.because(format!("comparison `{id}` failed: {}", failure.detail)))
        }
        _ if state.is_final() => {
            Err(Refusal::NoResult.because(format!("comparison `{id}` was {state}")))
        }
        _ => Err(Refusal::JobNotFinished.because(format!(
            "comparison `{id}` is {state}; wait for it with GET /comparisons/{id}?wait=60"
        ))),
    }
}

/// Compare models before and after quantizing.
///
/// A worker measures the errors, so the answer has its rows only with `wait`. Until then it is
/// JSON whatever the `format`.
#[utoipa::path(post, path = "/comparisons", tag = "comparisons", params(Wait, Rendering), request_body = ComparisonRequest,
    responses((status = 429, description = "The quota of queued jobs is used up."), (status = 202, description = "The comparison is stored.",
        content((Comparison = "application/json"), (String = "text/plain"), (String = "text/markdown"), (String = "text/csv"), (String = "text/html")),
        headers(("Location" = String, description = "The comparison's URL.")))))]
pub async fn create_comparison(
    Extension(service): App,
    Query((wait, rendering)): Query<(Wait, Rendering)>,
    body: RequestBody,
) -> Result<impl IntoResponse> {
    let id = service.submit_comparison(ComparisonRequest::new(body.json_fields().await?)?).await?;
    let comparison = service.comparison(&id, wait.duration()).await?;
    let answer = match comparison.state {
        store::State::Succeeded => respond(comparison, &rendering)?,
        _ => Json(comparison).into_response(),
    };
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/comparisons/{id}"))], answer))
}

/// Read a comparison, or wait for it.
#[utoipa::path(get, path = "/comparisons/{id}", tag = "comparisons", params(("id" = String, Path), Wait, Rendering),
    responses(
        (status = 200, description = "The comparison.", content(
            (Comparison = "application/json"), (String = "text/plain"), (String = "text/markdown"), (String = "text/csv"), (String = "text/html"))),
        (status = 409, description = "A table was asked for, and there is none yet.")))]
pub async fn get_comparison(
    Extension(service): App,
    Path(id): Path<String>,
    Query((wait, rendering)): Query<(Wait, Rendering)>,
) -> Result<Response> {
    respond(service.comparison(&id, wait.duration()).await?, &rendering)
}

/// Delete a comparison, stopping it if need be.
#[utoipa::path(delete, path = "/comparisons/{id}", tag = "comparisons", params(("id" = String, Path)),
    responses((status = 204, description = "Deleted.")))]
pub async fn delete_comparison(
    Extension(service): App,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    service.delete_task(Kind::Comparison, id).await.map(|()| StatusCode::NO_CONTENT)
}
