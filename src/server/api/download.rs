//! Serves a stored file, with ranges and validators.

use std::io;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use headers::{AcceptRanges, ContentLength, ContentRange, ContentType, ETag};
use headers::{HeaderMapExt, IfNoneMatch, IfRange};
use http_range_header::{ParsedRanges, parse_range_header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::server::error::{Refusal, Result};
use crate::server::service::Service;
use crate::server::store::{StoredFile, damage_message};

/// This much is read before the status is sent.
const FIRST_BYTES: usize = 512 << 10;

pub async fn respond(
    service: &Service,
    file: &StoredFile,
    request: &HeaderMap,
) -> Result<Response> {
    let size = file.bytes();
    refuse_damaged([file])?;
    let quoted = format!("\"{}\"", file.sha256.as_deref().unwrap_or_default());
    let etag: ETag = quoted.parse().map_err(io::Error::other)?;
    let mut headers = HeaderMap::new();
    headers.typed_insert(etag.clone());
    if request.typed_get::<IfNoneMatch>().is_some_and(|tags| !tags.precondition_passes(&etag)) {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    let Ok(wanted) = single_range(request, &etag).map(|range| range.validate(size)).transpose()
    else {
        headers.typed_insert(ContentRange::unsatisfied_bytes(size));
        let error = Refusal::RangeNotSatisfiable.because(format!("the file has {size} bytes"));
        return Ok((headers, error).into_response());
    };
    let (status, range) = match wanted.unwrap_or_default().pop() {
        Some(range) => {
            let range = *range.start()..range.end() + 1;
            headers
                .typed_insert(ContentRange::bytes(range.clone(), size).map_err(io::Error::other)?);
            (StatusCode::PARTIAL_CONTENT, range)
        }
        None => (StatusCode::OK, 0..size),
    };
    headers.typed_insert(ContentType::octet_stream());
    headers.typed_insert(ContentLength(range.end - range.start));
    headers.typed_insert(AcceptRanges::bytes());
    let disposition = [(header::CONTENT_DISPOSITION, attachment(&file.path))];
    let body =
        started(service, range.end - range.start, service.reader.stream(file, range)).await?;
    Ok((status, headers, disposition, body).into_response())
}

/// Damage that is met once a body has begun can only cut that short. The next try gets the cause here.
pub fn refuse_damaged<'a>(files: impl IntoIterator<Item = &'a StoredFile>) -> Result<()> {
    let damaged = files.into_iter().find(|file| file.is_damaged());
    damaged.map_or(Ok(()), |file| Err(Refusal::DamagedData.because(damage_message(&file.path))))
}

/// Reads the start of a body before the status is sent, so that a failure there still gets its own status.
pub async fn started(
    service: &Service,
    length: u64,
    pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Result<Body> {
    service.claim_transfer(service.node.blobs.reading_memory(length)).await?;
    let (mut rest, mut first, mut bytes) = (pieces.fuse().boxed(), Vec::new(), 0);
    while bytes < FIRST_BYTES
        && let Some(piece) = rest.try_next().await?
    {
        bytes += piece.len();
        first.push(Ok(piece));
    }
    Ok(Body::from_stream(stream::iter(first).chain(rest)))
}

pub fn attachment(path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or(path);
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-_".contains(c), "_");
    format!(
        "attachment; filename=\"{plain}\"; filename*=UTF-8''{}",
        utf8_percent_encode(name, NON_ALPHANUMERIC)
    )
}

/// Returns the one byte range that is asked of this version of the file. HTTP lets a server answer any
/// other `Range` with the whole file.
fn single_range(request: &HeaderMap, etag: &ETag) -> Option<ParsedRanges> {
    let condition = request.typed_try_get::<IfRange>().ok()?;
    let is_current = condition.is_none_or(|condition| !condition.is_modified(Some(etag), None));
    let ranges = parse_range_header(request.get(header::RANGE)?.to_str().ok()?).ok()?;
    (is_current && ranges.len() == 1).then_some(ranges)
}
