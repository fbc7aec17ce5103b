//! What every request passes through.

use std::sync::Arc;
use std::time::Instant;

use axum::Extension;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use tower_http::request_id::RequestId;
use tracing::Instrument;

use crate::engine::base::names::excerpt;
use crate::server::node::Node;

const METHODS: [&str; 5] = ["GET", "HEAD", "POST", "PUT", "DELETE"];

/// Logs the request under its id, and counts it.
pub async fn observe(
    State(node): State<Arc<Node>>,
    Extension(id): Extension<RequestId>,
    request: Request,
    next: Next,
) -> Response {
    // The id may be the client's, and every line of the request repeats it.
    let id = excerpt(&String::from_utf8_lossy(id.header_value().as_bytes()));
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
    response
}
