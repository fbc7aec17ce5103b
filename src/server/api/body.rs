//! A request's body as a stream.

use std::error::Error as _;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::header;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};

use super::incoming::TooSlow;
use crate::engine::options::Fields;
use crate::server::error::{Error, Refusal, Result};

/// This limits a JSON body, and all the options of a form together, texts included.
pub(super) const MAX_OPTIONS_BYTES: usize = 4 << 20;

pub struct RequestBody {
    pub content_type: String,
    pub length: Option<u64>,
    stream: BodyDataStream,
}

impl<S: Send + Sync> FromRequest<S> for RequestBody {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        Ok(Self {
            content_type: text(header::CONTENT_TYPE).unwrap_or_default().to_owned(),
            length: text(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()),
            stream: request.into_body().into_data_stream(),
        })
    }
}

impl RequestBody {
    pub fn is_type(&self, media_type: &str) -> bool {
        self.content_type
            .split(';')
            .next()
            .is_some_and(|given| given.trim().eq_ignore_ascii_case(media_type))
    }

    /// Reads a JSON object. `curl -d` labels it a form unless told otherwise, so that label passes.
    pub async fn json_fields(mut self) -> Result<Fields> {
        let accepted = ["application/json", "application/x-www-form-urlencoded", ""];
        if !accepted.iter().any(|media_type| self.is_type(media_type)) {
            let message = "send options as application/json, or files as multipart/form-data (curl -F file=@model.safetensors)";
            return Err(Refusal::UnsupportedMediaType.because(message));
        }
        let mut json = Vec::new();
        while let Some(bytes) = self.try_next().await? {
            json.extend_from_slice(&bytes);
            if json.len() > MAX_OPTIONS_BYTES {
                return Err(Refusal::TooLarge.because(format!(
                    "a JSON body may have {MAX_OPTIONS_BYTES} bytes; send files as multipart/form-data (curl -F file=@model.safetensors)"
                )));
            }
        }
        Ok(if json.is_empty() { Fields::new([]) } else { Fields::from_json(&json) }?)
    }
}

impl Stream for RequestBody {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.stream.poll_next_unpin(context).map_err(interrupted)
    }
}

fn interrupted(error: axum::Error) -> Error {
    if std::iter::successors(error.source(), |&cause| cause.source())
        .any(|cause| cause.is::<TooSlow>())
    {
        Refusal::RequestTimeout.because(TooSlow.to_string())
    } else {
        Refusal::InvalidRequest.because(format!("the request's body was cut off: {error}"))
    }
}
