//! The HTTP API. One registration gives each handler both its route and its documentation.

mod archive;
mod body;
mod checkpoints;
mod comparisons;
mod discovery;
mod download;
mod form;
mod jobs;
mod middleware;
mod openapi;
mod plans;
mod problem;
mod query;
mod uploads;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::Redirect;
use axum::routing::get;
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::timeout::RequestBodyTimeoutLayer;
use utoipa::openapi::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::service::Service;

/// How long a request's body may pause. A whole upload may take any time.
const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

type App = State<Arc<Service>>;

fn routes() -> (Router<Arc<Service>>, OpenApi) {
    let (router, document) = OpenApiRouter::with_openapi(openapi::base())
        .routes(routes!(jobs::submit_job, jobs::list_jobs))
        .routes(routes!(jobs::get_job, jobs::delete_job))
        .routes(routes!(jobs::cancel_job))
        .routes(routes!(jobs::get_report))
        .routes(routes!(jobs::get_verdict))
        .routes(routes!(jobs::download_job_file))
        .routes(routes!(jobs::download_job_archive))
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
        .routes(routes!(discovery::list_workers))
        .routes(routes!(discovery::check_health))
        .routes(routes!(discovery::check_readiness))
        .split_for_parts();
    (router, openapi::finish(document))
}

pub fn document() -> OpenApi {
    routes().1
}

pub fn router(service: Arc<Service>) -> Router {
    let (router, document) = routes();
    // Swagger UI would otherwise send the document's address to an outside validator.
    let docs = SwaggerUi::new("/docs")
        .url("/openapi.json", document)
        .config(Config::default().validator_url("none"));
    router
        .merge(docs)
        .route("/", get(Redirect::temporary("docs/")))
        .fallback(problem::no_such_route)
        .method_not_allowed_fallback(problem::no_such_method)
        .layer(RequestBodyTimeoutLayer::new(BODY_IDLE_TIMEOUT))
        .layer(CatchPanicLayer::custom(problem::panicked))
        .layer(axum::middleware::from_fn(middleware::observe))
        .with_state(service)
}
