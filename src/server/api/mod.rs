//! The HTTP API. One registration gives each handler both its route and its documentation.

mod access;
mod archive;
mod batches;
mod body;
mod budget;
mod checkpoints;
mod comparisons;
mod discovery;
mod download;
mod events;
mod finished;
mod form;
mod incoming;
mod jobs;
mod middleware;
mod openapi;
mod page;
mod plans;
mod probes;
mod problem;
mod query;
mod uploads;
mod webhooks;

use std::sync::Arc;

use axum::extract::Request;
use axum::middleware::{from_fn, from_fn_with_state, map_request};
use axum::{Extension, Router};
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::config::AccessConfig;
use super::node::Node;
use super::service::Service;

/// Only [`access::admit`] provides the service, which is then that of the caller's tenant.
type App = Extension<Arc<Service>>;
type Routes = OpenApiRouter<Arc<Node>>;

fn guarded_routes() -> Routes {
    OpenApiRouter::new()
        .routes(routes!(jobs::submit_job, jobs::list_jobs))
        .routes(routes!(jobs::get_job, jobs::delete_job))
        .routes(routes!(jobs::cancel_job))
        .routes(routes!(events::follow_job))
        .routes(routes!(jobs::get_report))
        .routes(routes!(jobs::get_verdict))
        .routes(routes!(jobs::download_job_file))
        .routes(routes!(jobs::download_job_archive))
        .routes(routes!(finished::list_finished_files))
        .routes(routes!(finished::download_finished_file))
        .routes(routes!(batches::submit_batch))
        .routes(routes!(batches::get_batch, batches::delete_batch))
        .routes(routes!(batches::cancel_batch))
        .routes(routes!(checkpoints::create_checkpoint, checkpoints::list_checkpoints))
        .routes(routes!(checkpoints::get_checkpoint, checkpoints::delete_checkpoint))
        .routes(routes!(
            checkpoints::download_checkpoint_file,
            uploads::upload_file,
            uploads::remove_file
        ))
        .routes(routes!(uploads::complete_checkpoint))
        .routes(routes!(checkpoints::download_checkpoint_archive))
        .routes(routes!(plans::create_plan))
        .routes(routes!(comparisons::create_comparison))
        .routes(routes!(comparisons::get_comparison, comparisons::delete_comparison))
        .routes(routes!(discovery::list_schemes))
        .routes(routes!(discovery::list_families))
        .routes(routes!(discovery::list_workers))
        .routes(routes!(webhooks::get_webhook_secret, webhooks::replace_webhook_secret))
        .routes(routes!(probes::get_metrics))
}

fn open_routes() -> Routes {
    OpenApiRouter::new()
        .routes(routes!(probes::check_health))
        .routes(routes!(probes::check_readiness))
}

pub fn document() -> serde_json::Value {
    openapi::document(guarded_routes().into_openapi(), open_routes().into_openapi())
}

pub fn router(node: Arc<Node>, access: AccessConfig) -> Router {
    // Swagger UI would otherwise send the document's address to an outside validator.
    let docs = SwaggerUi::new("/docs")
        .external_url_unchecked("/openapi.json", document())
        .config(Config::default().validator_url("none"));
    let idle_timeout = access.idle_timeout;
    let guard = from_fn_with_state((node.clone(), Arc::new(access)), access::admit);
    let router = Router::from(guarded_routes())
        .route_layer(from_fn(budget::admit))
        .route_layer(guard)
        .merge(open_routes())
        .merge(docs)
        .merge(page::routes());
    finish(router, node).layer(map_request(move |request: Request| async move {
        incoming::watch(request, idle_timeout)
    }))
}

/// A worker serves only these routes.
pub fn probes(node: Arc<Node>) -> Router {
    finish(open_routes().routes(routes!(probes::get_metrics)).into(), node)
}

fn finish(router: Router<Arc<Node>>, node: Arc<Node>) -> Router {
    router
        .fallback(problem::no_such_route)
        .method_not_allowed_fallback(problem::no_such_method)
        .layer(CatchPanicLayer::custom(problem::panicked))
        .layer(from_fn_with_state(node.clone(), middleware::observe))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .with_state(node)
}
