//! What orchestrators and monitors ask of a process.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use crate::server::error::Result;
use crate::server::metrics;
use crate::server::node::{Node, check_progress};

/// The answer of a server that is well.
#[derive(Serialize, ToSchema)]
pub struct Health {
    /// Always `ok`.
    status: &'static str,
    version: &'static str,
}

const HEALTHY: Health = Health { status: "ok", version: env!("CARGO_PKG_VERSION") };

/// Check that the process makes progress.
#[utoipa::path(get, path = "/healthz", tag = "service",
    responses((status = 200, description = "Alive.", body = Health), (status = 503, description = "Stuck; restart it.")))]
pub async fn check_health() -> Result<Json<Health>> {
    check_progress().await.map(|()| Json(HEALTHY))
}

/// Check that the database, the store and the disk work.
#[utoipa::path(get, path = "/readyz", tag = "service",
    responses((status = 200, description = "Ready.", body = Health), (status = 503, description = "Not ready, and why.")))]
pub async fn check_readiness(State(node): State<Arc<Node>>) -> Result<Json<Health>> {
    node.check_ready().await.map(|()| Json(HEALTHY))
}

/// Read metrics, for Prometheus.
#[utoipa::path(get, path = "/metrics", tag = "service",
    responses((status = 200, description = "OpenMetrics text, labelled as plain text unless it is asked for by name.",
        content((String = "text/plain"), (String = "application/openmetrics-text")))))]
pub async fn get_metrics(
    State(node): State<Arc<Node>>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let accepted = headers.get(header::ACCEPT).and_then(|types| types.to_str().ok());
    let is_scraper = accepted.is_some_and(|types| types.contains("application/openmetrics-text"));
    let media_type = if is_scraper { metrics::MEDIA_TYPE } else { "text/plain; charset=utf-8" };
    Ok(([(header::CONTENT_TYPE, media_type)], node.metrics.render(&node.database).await?))
}
