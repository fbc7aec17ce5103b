//! Serves a stored file, with ranges and validators.

use std::ops::Range;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::server::error::Refusal;
use crate::server::service::Service;
use crate::server::store::StoredFile;

pub fn respond(service: &Service, file: &StoredFile, request: &HeaderMap) -> Response {
    let (size, etag) =
        (file.bytes(), format!("\"{}\"", file.sha256.as_deref().unwrap_or_default()));
    let text = |name| request.get(name).and_then(|value| value.to_str().ok());
    let is_current =
        |tag: &str| ["*", etag.as_str()].contains(&tag.trim().trim_start_matches("W/"));
    if text(header::IF_NONE_MATCH).is_some_and(|tags| tags.split(',').any(is_current)) {
        return (StatusCode::NOT_MODIFIED, [(header::ETAG, etag)]).into_response();
    }
    let unchanged = text(header::IF_RANGE).is_none_or(|tag| tag == etag);
    let wanted =
        text(header::RANGE).filter(|_| unchanged).and_then(|range| parse_range(range, size));
    if wanted.as_ref().is_some_and(Range::is_empty) {
        let error = Refusal::RangeNotSatisfiable.because(format!("the file has {size} bytes"));
        return ([(header::CONTENT_RANGE, format!("bytes */{size}"))], error).into_response();
    }
    let range = wanted.clone().unwrap_or(0..size);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, (range.end - range.start).to_string()),
        (header::CONTENT_DISPOSITION, attachment(&file.path)),
        (header::ACCEPT_RANGES, "bytes".to_owned()),
        (header::ETAG, etag),
    ];
    let status = if wanted.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let content_range = wanted.map(|Range { start, end }| {
        [(header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))]
    });
    (
        status,
        headers,
        content_range,
        Body::from_stream(service.node.blobs.stream(&file.parts, range)),
    )
        .into_response()
}

pub fn attachment(path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or(path);
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-_".contains(c), "_");
    format!(
        "attachment; filename=\"{plain}\"; filename*=UTF-8''{}",
        utf8_percent_encode(name, NON_ALPHANUMERIC)
    )
}

/// One byte range, empty if it lies outside the file. HTTP lets a server ignore any other form.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.trim().strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(suffix.parse().ok()?)..size),
        (start, "") => Some(start.parse().ok()?..size),
        (start, last) => {
            let (start, last): (u64, u64) = (start.parse().ok()?, last.parse().ok()?);
            (start <= last).then_some(start..size.min(last.saturating_add(1)))
        }
    }
}
