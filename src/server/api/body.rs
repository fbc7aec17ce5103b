//! A request's body as a stream.

use std::error::Error as _;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::header;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use tower_http::timeout::TimeoutError;

use crate::engine::options::Fields;
use crate::server::error::{Error, Refusal, Result};

/// The limit for a JSON body, and for all the options of a form together.
pub const MAX_OPTIONS_BYTES: usize = 1 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(30);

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
    if error.source().is_some_and(<dyn std::error::Error>::is::<TimeoutError>) {
        Refusal::RequestTimeout.because("the request's body paused for too long")
    } else {
        Refusal::InvalidRequest.because(format!("the request's body was cut off: {error}"))
    }
}

/// Many clients read no answer until they have sent everything, and closing on them would turn a
/// clear refusal into a broken pipe. So an abandoned body is read for a while, and thrown away.
pub fn drain_if_abandoned(request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let awaiting_continue = request.headers().contains_key(header::EXPECT);
    request.map(|body| {
        Body::from_stream(Draining { stream: Some(body.into_data_stream()), awaiting_continue })
    })
}

struct Draining {
    /// `None` once it has ended.
    stream: Option<BodyDataStream>,
    /// The client sends nothing until the body is first read.
    awaiting_continue: bool,
}

impl Stream for Draining {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.awaiting_continue = false;
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let next = ready!(stream.poll_next_unpin(context));
        if !matches!(next, Some(Ok(_))) {
            self.stream = None;
        }
        Poll::Ready(next)
    }
}

impl Drop for Draining {
    fn drop(&mut self) {
        if let Some(stream) = self.stream.take().filter(|_| !self.awaiting_continue) {
            tokio::spawn(tokio::time::timeout(DRAIN_TIME, stream.try_for_each(async |_| Ok(()))));
        }
    }
}
