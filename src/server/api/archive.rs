//! Streams a checkpoint's files as one tar.

use std::io;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{StreamExt, stream};

use super::download::{attachment, refuse_damaged, started};
use crate::server::error::Result;
use crate::server::service::Service;
use crate::server::store::StoredFile;

const BLOCK_BYTES: u64 = 512;

/// Returns the blocks before a file's content. They hold no time or owner, so the archive's bytes follow
/// from the files alone.
fn header_blocks(file: &StoredFile) -> io::Result<Bytes> {
    let mut header = tar::Header::new_gnu();
    header.set_size(file.bytes());
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut header, &file.path, io::empty())?;
    Ok(std::mem::take(builder.get_mut()).into())
}

fn zeros(count: u64) -> stream::Once<std::future::Ready<io::Result<Bytes>>> {
    stream::once(std::future::ready(Ok(vec![0; count as usize].into())))
}

pub async fn respond(service: &Service, id: &str, files: &[StoredFile]) -> Result<Response> {
    refuse_damaged(files)?;
    let (mut members, mut length) = (Vec::new(), 2 * BLOCK_BYTES);
    for file in files {
        let (header, size) = (header_blocks(file)?, file.bytes());
        let padded = size.next_multiple_of(BLOCK_BYTES);
        length += header.len() as u64 + padded;
        members.push(
            stream::iter([Ok(header)])
                .chain(service.reader.stream(file, 0..size))
                .chain(zeros(padded - size)),
        );
    }
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
        (header::CONTENT_DISPOSITION, attachment(&format!("{id}.tar"))),
    ];
    let body =
        started(service, length, stream::iter(members).flatten().chain(zeros(2 * BLOCK_BYTES)))
            .await?;
    Ok((headers, body).into_response())
}
