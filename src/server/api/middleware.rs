//! What every request passes through.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use tracing::Instrument;

use crate::server::node::Node;
use crate::server::store::new_id;

const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 128;
const METHODS: [&str; 5] = ["GET", "HEAD", "POST", "PUT", "DELETE"];

/// Gives the request an id, or keeps the client's, and logs and counts it.
pub async fn observe(State(node): State<Arc<Node>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let id = given
        .filter(|id| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()))
        .map_or_else(new_id, str::to_owned);
    let (method, path, start) =
        (request.method().clone(), request.uri().path().to_owned(), Instant::now());
    let span = tracing::info_span!("request", request.id = id, tenant = tracing::field::Empty);
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut response = next.run(request).instrument(span.clone()).await;

    let (status, duration_ms) = (response.status().as_u16(), start.elapsed().as_millis() as u64);
    let known_method = Some(method.as_str()).filter(|method| METHODS.contains(method));
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    node.metrics.count_request(known_method.unwrap_or("other"), route, status, start.elapsed());
    span.in_scope(|| match path.as_str() {
        "/healthz" | "/readyz" | "/metrics" => {
            tracing::debug!(status, duration_ms, "{method} {path}")
        }
        _ => tracing::info!(status, duration_ms, "{method} {path}"),
    });
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Ok(id) = id.try_into() {
        headers.insert(REQUEST_ID, id);
    }
    response
}
