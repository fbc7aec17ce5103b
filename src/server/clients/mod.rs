//! The clients of the Hub and of Ollama. Sources and destinations share them, and so one retry policy.

mod http;
mod hub;
mod retry;

pub use http::{Client, RequestError, with_body};
pub use hub::HubClient;
pub use retry::Retries;
