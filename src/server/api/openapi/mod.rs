//! The parts of the OpenAPI document that no single handler owns.

mod bodies;
mod schemas;

use serde_json::{Value, json};
use utoipa::ToSchema;
use utoipa::openapi::path::{Operation, PathItem};
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, Response};

pub use bodies::{
    BatchForm, BatchJson, Binary, CheckpointForm, CheckpointJson, JobForm, JobJson, PlanForm,
};

use super::problem::{self, Problem};
use crate::engine::options::Options;
use crate::render::ReportFormat;
use crate::server::store::Handling;
use crate::transfer::publish::Publishing;

const API_KEY: &str = "api_key";

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "quantd", description = "Upload a checkpoint, get back a smaller one, and a report that says what it cost.\n\n\
        Names of options and their values ignore case, and `-` equals `_`. In a form, a nested value is JSON text. \
        Errors are RFC 9457 problems with a stable `code`."),
    components(schemas(Problem, ReportFormat, Options, Handling, Publishing)),
    tags(
        (name = "jobs", description = "Quantize or dequantize a checkpoint, and read the result."),
        (name = "batches", description = "Several jobs on one input, which end in a comparison."),
        (name = "checkpoints", description = "Immutable sets of files: uploads and results."),
        (name = "plans", description = "Dry runs."),
        (name = "comparisons", description = "Tables of sizes and errors against targets."),
        (name = "service", description = "Schemes, workers, health and metrics."),
    )
)]
struct Base;

/// `guarded` has the operations that need a key.
pub fn document(guarded: OpenApi, open: OpenApi) -> Value {
    let mut document = <Base as utoipa::OpenApi>::openapi().merge_from(guarded);
    let bearer = HttpBuilder::new().scheme(HttpAuthScheme::Bearer);
    let bearer = bearer
        .description(Some("From `quantd keys create`. A server that has no keys needs none."));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme(API_KEY, SecurityScheme::Http(bearer.build()));
    // axum marks a parameter that may hold slashes with a star, which OpenAPI does not know.
    let paths = std::mem::take(&mut document.paths.paths);
    for (path, mut item) in paths {
        for operation in operations(&mut item) {
            operation.security = Some(vec![SecurityRequirement::new::<_, _, &str>(API_KEY, [])]);
            add_problems(operation, path.contains("{id}"));
            add_descriptions(operation, &path);
        }
        document.paths.paths.insert(path.replace("{*", "{"), item);
    }
    document.merge(open);
    document.paths.paths.values_mut().flat_map(operations).for_each(add_problem_bodies);
    let mut document = json!(document);
    schemas::simplify(&mut document);
    document
}

fn operations(item: &mut PathItem) -> impl Iterator<Item = &mut Operation> {
    [&mut item.get, &mut item.post, &mut item.put, &mut item.delete].into_iter().flatten()
}

/// Says once what recurs in many operations.
fn add_descriptions(operation: &mut Operation, path: &str) {
    operation.description = operation.description.take().or(operation.summary.clone());
    let owners = path.split('/').nth(1).unwrap_or_default();
    let owner = owners.strip_suffix("es").unwrap_or(owners.trim_end_matches('s'));
    for parameter in operation.parameters.iter_mut().flatten() {
        let RefOr::T(parameter) = parameter else { continue };
        match parameter.name.as_str() {
            "id" => parameter.description = Some(format!("The {owner}'s id.")),
            "path" => {
                parameter.description = Some("The file's path, such as `model.safetensors`.".into())
            }
            _ => {}
        }
    }
}

/// Adds the errors that follow from what an operation takes.
fn add_problems(operation: &mut Operation, names_a_resource: bool) {
    let has_body = operation.request_body.is_some();
    let has_input = has_body || operation.parameters.is_some();
    let usual = [
        ("400", has_input, "The request is malformed."),
        ("401", true, "The API key is missing or not valid."),
        ("403", true, "The server has no keys, and the Host or Origin is foreign."),
        ("404", has_body || names_a_resource, "Something that the request names does not exist."),
        ("408", has_body, "The body paused for too long."),
        ("409", has_body, "A checkpoint that the request names is still open."),
        ("410", has_body || names_a_resource, "Stored bytes that the request needs are damaged."),
        ("413", has_body, "The body is over a limit, or the quota of stored bytes is used up."),
        ("415", has_body, "The body's type is not accepted."),
        ("422", has_input, "A file, an option or a parameter is not valid."),
        ("503", true, "The server is busy, or its database or store is not answering. Try again."),
        ("507", has_body, "The server's disk is full."),
    ];
    let responses = &mut operation.responses.responses;
    for (status, _, description) in usual.into_iter().filter(|(_, applies, _)| *applies) {
        responses.entry(status.to_owned()).or_insert_with(|| Response::new(description).into());
    }
}

fn add_problem_bodies(operation: &mut Operation) {
    for (_, response) in
        operation.responses.responses.iter_mut().filter(|(status, _)| status.as_str() >= "400")
    {
        if let RefOr::T(response) = response {
            let body = Content::new(Some(Ref::from_schema_name(Problem::name())));
            response.content.insert(problem::MEDIA_TYPE.to_owned(), body.into());
        }
    }
}
