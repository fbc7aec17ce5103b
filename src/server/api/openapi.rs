//! The parts of the OpenAPI document that no single handler owns.

use std::collections::HashMap;

use utoipa::openapi::path::Operation;
use utoipa::openapi::{Content, Object, OpenApi, Ref, RefOr, Response, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::problem::{self, Problem};
use super::query::ReportFormat;
use crate::engine::options::Options;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "quantd", description = "Upload a checkpoint, get back a smaller one, and a report that says what it cost.\n\n\
        Names of options and their values ignore case, and `-` equals `_`. In a form, a nested value is JSON text. \
        Errors are RFC 9457 problems with a stable `code`."),
    components(schemas(Problem, ReportFormat, Options)),
    tags(
        (name = "jobs", description = "Quantize or dequantize a checkpoint, and read the result."),
        (name = "checkpoints", description = "Immutable sets of files: uploads and results."),
        (name = "plans", description = "Dry runs."),
        (name = "comparisons", description = "Tables of sizes and errors against targets."),
        (name = "service", description = "Schemes, workers and health."),
    )
)]
struct Base;

pub fn base() -> OpenApi {
    <Base as utoipa::OpenApi>::openapi()
}

/// The bytes of a file.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

/// A checkpoint's files.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct CheckpointForm {
    /// Each file's name is its path in the checkpoint.
    #[schema(inline)]
    file: Vec<Binary>,
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A checkpoint's files, and a job's options.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct JobForm {
    /// Each file's name is its path in the checkpoint.
    #[schema(inline)]
    file: Vec<Binary>,
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A checkpoint's files or their headers, and a job's options.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct PlanForm {
    /// Each file's name is its path in the checkpoint.
    #[schema(inline)]
    file: Vec<Binary>,
    /// The true size of each file of which only the start is sent.
    #[schema(nullable = false)]
    lengths: Option<HashMap<String, u64>>,
}

/// An empty checkpoint to open.
#[derive(ToSchema)]
#[schema(as = CheckpointRequest)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct CheckpointJson {
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A stored checkpoint or a source, and a job's options.
#[derive(ToSchema)]
#[schema(as = JobRequest)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct JobJson {
    checkpoint_id: Option<String>,
    /// `hf://org/name@revision`, `s3://bucket/prefix` or an absolute path, where the operator allows.
    source: Option<String>,
    /// A label of up to 256 characters.
    name: Option<String>,
}

pub fn finish(mut document: OpenApi) -> OpenApi {
    add_options_to_requests(&mut document);
    // axum marks a parameter that may hold slashes with a star, which OpenAPI does not know.
    let paths = std::mem::take(&mut document.paths.paths);
    for (path, mut item) in paths {
        let operations = [&mut item.get, &mut item.post, &mut item.put, &mut item.delete];
        operations
            .into_iter()
            .flatten()
            .for_each(|operation| add_problems(operation, path.contains("{id}")));
        document.paths.paths.insert(path.replace("{*", "{"), item);
    }
    document
}

/// Generators make plainer code from one flat object than from `allOf`.
fn add_options_to_requests(document: &mut OpenApi) {
    let (Some(components), RefOr::T(Schema::Object(Object { properties, .. }))) =
        (&mut document.components, Options::schema())
    else {
        return;
    };
    components.schemas.remove(&*Options::name());
    for name in [JobForm::name(), PlanForm::name(), JobJson::name()] {
        if let Some(RefOr::T(Schema::Object(request))) = components.schemas.get_mut(&*name) {
            request.properties.extend(properties.clone());
        }
    }
}

/// Adds the errors that follow from what an operation takes, and gives every error its body.
fn add_problems(operation: &mut Operation, names_a_resource: bool) {
    let has_body = operation.request_body.is_some();
    let has_input = has_body || operation.parameters.is_some();
    let usual = [
        ("400", has_input, "The request is malformed."),
        ("404", has_body || names_a_resource, "Something that the request names does not exist."),
        ("408", has_body, "The body paused for too long."),
        ("409", has_body, "A checkpoint that the request names is still open."),
        ("413", has_body, "The body is over a limit."),
        ("415", has_body, "The body's type is not accepted."),
        ("422", has_input, "A file, an option or a parameter is not valid."),
        ("507", has_body, "The server's disk is full."),
    ];
    let responses = &mut operation.responses.responses;
    for (status, _, description) in usual.into_iter().filter(|(_, applies, _)| *applies) {
        responses.entry(status.to_owned()).or_insert_with(|| Response::new(description).into());
    }
    for (_, response) in responses.iter_mut().filter(|(status, _)| status.as_str() >= "400") {
        if let RefOr::T(response) = response {
            let body = Content::new(Some(Ref::from_schema_name(Problem::name())));
            response.content.insert(problem::MEDIA_TYPE.to_owned(), body.into());
        }
    }
}
