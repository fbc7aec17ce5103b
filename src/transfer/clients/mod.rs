//! The clients of the Hub, of Ollama and of S3. Sources and destinations share them, and so one retry policy.

mod dns;
mod http;
mod hub;
mod retry;
mod retry_after;
mod s3;

pub use dns::NoMetadata;
pub use http::{Client, with_body, with_time_for};
pub use hub::HubClient;
pub use retry::{RequestError, Retries};
pub use retry_after::retry_after;
pub use s3::{s3_builder, s3_refusal};
