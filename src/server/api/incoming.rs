//! Watches a request's body: for a sender that is too slow, and for a handler that gives up on it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::header;
use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use tokio::time::Sleep;

/// This much has to arrive within the timeout. If one byte were enough, a trickle could go on forever.
const LEAST_BYTES: usize = 1024;
const DRAIN_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the request's body paused for too long, or came too slowly")]
pub struct TooSlow;

pub fn watch(request: Request, idle_timeout: Duration) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let awaiting_continue = request.headers().contains_key(header::EXPECT);
    request.map(|body| {
        let stream = Some(body.into_data_stream());
        Body::from_stream(Incoming {
            stream,
            awaiting_continue,
            idle_timeout,
            deadline: None,
            arrived: 0,
        })
    })
}

struct Incoming {
    /// This is `None` once the body has ended.
    stream: Option<BodyDataStream>,
    /// The client sends nothing until the body is first read.
    awaiting_continue: bool,
    idle_timeout: Duration,
    /// The deadline is set when the server first has to wait, so that its own slowness is not held against
    /// the client.
    deadline: Option<Pin<Box<Sleep>>>,
    arrived: usize,
}

impl Stream for Incoming {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.awaiting_continue = false;
        let idle_timeout = self.idle_timeout;
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let next = match stream.poll_next_unpin(context) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                let deadline =
                    self.deadline.get_or_insert_with(|| Box::pin(tokio::time::sleep(idle_timeout)));
                ready!(deadline.poll_unpin(context));
                Some(Err(axum::Error::new(TooSlow)))
            }
        };
        match &next {
            Some(Ok(bytes)) if self.arrived + bytes.len() < LEAST_BYTES => {
                self.arrived += bytes.len()
            }
            Some(Ok(_)) => (self.arrived, self.deadline) = (0, None),
            _ => self.stream = None,
        }
        Poll::Ready(next)
    }
}

/// Many clients read no answer until they have sent everything, and closing on them would turn a
/// clear refusal into a broken pipe. So an abandoned body is read for a while, and thrown away.
impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(stream) = self.stream.take().filter(|_| !self.awaiting_continue) {
            tokio::spawn(tokio::time::timeout(DRAIN_TIME, stream.try_for_each(async |_| Ok(()))));
        }
    }
}
