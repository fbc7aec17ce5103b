//! How long another server asks to be left alone.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// `Retry-After` is a number of seconds, or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let time = DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(time.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    })
}

/// `RateLimit: "api";r=0;t=42` says that the window has 42 seconds left.
pub fn rest_of_window(headers: &HeaderMap) -> Option<Duration> {
    let parameters = headers.get("ratelimit")?.to_str().ok()?.split([';', ',']);
    let seconds = parameters.filter_map(|part| part.trim().strip_prefix("t=")?.parse().ok());
    seconds.max().map(Duration::from_secs)
}
