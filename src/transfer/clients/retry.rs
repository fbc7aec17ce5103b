//! When a request to the Hub or to Ollama is sent again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use reqwest::{Response, StatusCode};

use super::retry_after::{rest_of_window, retry_after};

/// A request gets three more tries, over about five seconds.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_factor(5.0)
    .with_max_delay(Duration::from_secs(4))
    .with_max_times(3);
/// This is three windows of the Hub's rate limit.
const MAX_WAIT: Duration = Duration::from_secs(900);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    pub message: String,
    /// This is `None` if the server did not answer.
    pub status: Option<StatusCode>,
    pub(super) recovery: Recovery,
}

impl RequestError {
    pub fn new(message: String) -> Self {
        Self { message, status: None, recovery: Recovery::None }
    }

    pub fn transient(message: String) -> Self {
        Self { message, status: None, recovery: Recovery::Retry }
    }

    /// Returns whether the work may succeed if it is done again later.
    pub fn is_transient(&self) -> bool {
        self.recovery != Recovery::None
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recovery {
    None,
    Retry,
    /// This request would fail again, as after another commit or with an expired URL, but a new attempt may
    /// not.
    StartOver,
    /// The server has a rate limit or asks for a pause, whose length it may give.
    Wait(Option<Duration>),
}

impl Recovery {
    pub fn of(response: &Response) -> Self {
        let (status, headers) = (response.status(), response.headers());
        match (status, retry_after(headers)) {
            (StatusCode::TOO_MANY_REQUESTS, asked) => {
                Self::Wait(rest_of_window(headers).max(asked))
            }
            (StatusCode::SERVICE_UNAVAILABLE, asked @ Some(_)) => Self::Wait(asked),
            (StatusCode::CONFLICT | StatusCode::PRECONDITION_FAILED, _) => Self::StartOver,
            _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => Self::Retry,
            _ => Self::None,
        }
    }
}

/// This counts down the tries at one request.
pub struct Retries {
    backoff: ExponentialBackoff,
    waited: Duration,
}

impl Default for Retries {
    fn default() -> Self {
        Self { backoff: BACKOFF.build(), waited: Duration::ZERO }
    }
}

impl Retries {
    /// Returns when it is time for the next try, or gives up with the `error`.
    pub async fn pause(&mut self, error: RequestError) -> Result<(), RequestError> {
        let delay = match error.recovery {
            Recovery::None | Recovery::StartOver => None,
            Recovery::Retry => self.backoff.next(),
            Recovery::Wait(asked) => {
                let delay = asked.unwrap_or(self.waited.min(Duration::from_secs(60)));
                // The Hub rounds down to whole seconds.
                let delay = delay.saturating_add(Duration::from_secs(1));
                self.waited = self.waited.saturating_add(delay);
                tracing::warn!("another server asks for a pause of {delay:?}");
                (self.waited <= MAX_WAIT).then_some(delay)
            }
        };
        tokio::time::sleep(delay.ok_or(error)?).await;
        Ok(())
    }
}
