//! Claims memory for a request's body, and keeps a slow client from holding that of its answer.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use headers::{ContentLength, HeaderMapExt};

use super::App;
use super::body::MAX_OPTIONS_BYTES;
use crate::server::admission::CONNECTION_BYTES;
use crate::server::error::Result;
use crate::server::service::Service;

/// Options are held as bytes, as text and as values.
const OPTION_COPIES: u64 = 3;
const SPOOL_READ_BYTES: u64 = 64 << 10;

pub async fn admit(Extension(service): App, request: Request, next: Next) -> Result<Response> {
    let length = match request.headers().typed_get() {
        Some(ContentLength(length)) => length,
        None if request.body().is_end_stream() => 0,
        None => u64::MAX,
    };
    let options = OPTION_COPIES * length.min(MAX_OPTIONS_BYTES as u64);
    service.claim_transfer(options + service.node.blobs.writing_memory(length)).await?;
    let response = next.run(request).await;
    match response.body().size_hint().exact() {
        Some(length) if length <= CONNECTION_BYTES => Ok(response),
        Some(length) => spooled(service, response, length).await,
        None => Ok(response.map(|body| holding(service, body.into_data_stream()))),
    }
}

/// Returns a body that keeps the request's claims until it is dropped.
fn holding<E: Into<axum::BoxError>>(
    service: Arc<Service>,
    pieces: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
) -> Body {
    Body::from_stream(pieces.inspect(move |_| _ = &service))
}

/// Sends a large answer from a temporary file. On a full disk, it keeps its memory and its claim.
async fn spooled(service: Arc<Service>, response: Response, length: u64) -> Result<Response> {
    let (mut head, body) = response.into_parts();
    head.headers.typed_insert(ContentLength(length));
    let bytes = to_bytes(body, usize::MAX).await.map_err(io::Error::other)?;
    let spool = async {
        service.check_disk(length)?;
        write_spool(service.node.blobs.scratch(), bytes.clone()).await
    };
    let body = match spool.await {
        Ok(file) => {
            service.ticket.iter().for_each(|ticket| ticket.release_parsing());
            holding(service, read_spool(Arc::new(file), length))
        }
        Err(_) => {
            let starts = (0..bytes.len()).step_by(SPOOL_READ_BYTES as usize);
            let piece = move |start: usize| {
                io::Result::Ok(
                    bytes.slice(start..bytes.len().min(start + SPOOL_READ_BYTES as usize)),
                )
            };
            holding(service, stream::iter(starts.map(piece)))
        }
    };
    Ok(Response::from_parts(head, body))
}

async fn write_spool(folder: PathBuf, bytes: Bytes) -> Result<File> {
    let write = move || {
        let mut file = tempfile::tempfile_in(folder)?;
        file.write_all(&bytes).map(|()| file)
    };
    Ok(tokio::task::spawn_blocking(write).await??)
}

fn read_spool(file: Arc<File>, length: u64) -> impl Stream<Item = io::Result<Bytes>> {
    stream::iter((0..length).step_by(SPOOL_READ_BYTES as usize)).then(move |start| {
        let file = file.clone();
        let read = move || {
            let mut piece = vec![0; SPOOL_READ_BYTES.min(length - start) as usize];
            file.read_exact_at(&mut piece, start).map(|()| piece.into())
        };
        async { tokio::task::spawn_blocking(read).await? }
    })
}
