//! Reads a request that is either JSON or a multipart form with files.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use multer::{Field, Multipart};

use super::body::{MAX_OPTIONS_BYTES, RequestBody};
use crate::engine::base::error::{Error as EngineError, invalid};
use crate::engine::base::{json, names};
use crate::engine::checkpoint::{ADAPTER_FOLDER, IMATRIX, SAMPLES};
use crate::engine::options::Fields;
use crate::server::error::{Error, Refusal, Result};
use crate::server::service::{Service, Upload, samples_are_a_file};
use crate::transfer::texts::Purpose;

/// The parser buffers without limit while it looks for the end of a part's headers.
const MAX_UNPARSED_BYTES: usize = 1 << 20;
const MAX_FIELDS: usize = 100;
const UNNAMED_FILE: &str = "model.safetensors";

/// This checks the fields that come before the first file.
type EarlyCheck = fn(Fields) -> Result<()>;

/// Stores the request's files and passes them to `handle`. Whatever that does not record is gone
/// before the answer is sent.
pub async fn with_upload<T>(
    service: &Arc<Service>,
    body: RequestBody,
    check: EarlyCheck,
    handle: impl AsyncFnOnce(Fields, &Upload) -> Result<T>,
) -> Result<T> {
    let mut upload = Upload::new(service);
    let fields = if body.is_type("multipart/form-data") {
        read_form(service, body, &mut upload, check).await
    } else {
        body.json_fields().await
    };
    let result = match fields {
        Ok(fields) => handle(fields, &upload).await,
        Err(error) => Err(error),
    };
    upload.discard().await;
    result
}

async fn read_form(
    service: &Service,
    body: RequestBody,
    upload: &mut Upload,
    check: EarlyCheck,
) -> Result<Fields> {
    let boundary = multer::parse_boundary(&body.content_type).map_err(malformed)?;
    upload.admit(body.length)?;
    let unparsed = AtomicUsize::new(0);
    let counted = body.map(|bytes| match bytes {
        Ok(bytes) if unparsed.fetch_add(bytes.len(), Ordering::Relaxed) > MAX_UNPARSED_BYTES => {
            Err(Refusal::InvalidRequest
                .because("the multipart body has no part boundary where one belongs"))
        }
        other => other,
    });
    let mut form = Multipart::new(paced(counted), boundary);
    let (mut options, mut budget) = (Vec::new(), MAX_OPTIONS_BYTES);
    let parsed = |_: &_| unparsed.store(0, Ordering::Relaxed);
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        unparsed.store(0, Ordering::Relaxed);
        let name = field.name().unwrap_or_default().to_owned();
        let Some(path) = path_of(&field) else {
            let is_file = field.file_name().is_some_and(|file| !file.is_empty());
            let field = field.inspect(parsed);
            let purpose = Purpose::named(&names::normalize(&name));
            let text = match purpose.filter(|_| is_file) {
                Some(purpose) => service.receive_text(purpose, field.map_err(malformed)).await?,
                None => read_option(&name, field, budget).await?,
            };
            budget = budget.checked_sub(text.len()).ok_or_else(|| over_budget(&name))?;
            options.push((name, text.into()));
            if options.len() > MAX_FIELDS {
                return Err(Refusal::TooLarge
                    .because(format!("the form has more than {MAX_FIELDS} options")));
            }
            continue;
        };
        if !upload.has_begun() {
            check(Fields::new(options.clone())?)?;
        }
        let content = field.inspect(parsed).map_err(malformed);
        upload.receive(&path, content).await?;
    }
    upload.finish().await?;
    Ok(Fields::new(options)?)
}

/// Returns the path of a field's file within the upload, or `None` if the field is an option.
fn path_of(field: &Field) -> Option<String> {
    let given = field.file_name().filter(|path| !path.is_empty());
    match names::normalize(field.name().unwrap_or_default()).as_str() {
        "file" => Some(given.unwrap_or(UNNAMED_FILE).to_owned()),
        "imatrix" => field.file_name().map(|_| IMATRIX.to_owned()),
        "samples" => given.map(|_| SAMPLES.to_owned()),
        "adapter" => given.map(|path| format!("{ADAPTER_FOLDER}{path}")),
        _ => None,
    }
}

/// Pauses before each item, and before the end. The parser takes all that is ready before it parses
/// any, and calls a short body incomplete if that arrives together with its end.
fn paced<T: Send>(items: impl Stream<Item = T> + Send + Unpin) -> impl Stream<Item = T> + Send {
    stream::unfold(items, |mut items| async {
        let item = items.next().await;
        tokio::task::yield_now().await;
        Some((item?, items))
    })
}

fn not_an_option(name: &str, problem: &str) -> EngineError {
    if names::normalize(name) == "samples" {
        return samples_are_a_file();
    }
    let advice = "a checkpoint goes in a field named `file`, and a data set in a file's field, as in curl -F calibration=@data.jsonl";
    invalid(&names::excerpt(name), format!("{problem}; {advice}"))
}

fn over_budget(name: &str) -> EngineError {
    not_an_option(name, "the options are over 4 MiB")
}

async fn read_option(
    name: &str,
    mut field: impl Stream<Item = multer::Result<Bytes>> + Unpin,
    budget: usize,
) -> Result<String> {
    let mut bytes = Vec::new();
    while let Some(chunk) = field.try_next().await.map_err(malformed)? {
        if bytes.len() + chunk.len() > budget {
            return Err(over_budget(name).into());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(json::decode_text(&bytes).map_err(|_| not_an_option(name, "is not text"))?.into_owned())
}

fn malformed(error: multer::Error) -> Error {
    let cause = match error {
        multer::Error::StreamReadFailed(cause) => match cause.downcast::<Error>() {
            Ok(ours) => return *ours,
            Err(other) => other.to_string(),
        },
        other => other.to_string(),
    };
    Refusal::InvalidRequest
        .because(format!("the multipart body is not valid: {}", names::excerpt(&cause)))
}
