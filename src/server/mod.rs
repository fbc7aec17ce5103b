//! The service around the engine. Calls go one way: `api`, `worker`, `upkeep`, `publisher` and `webhooks` to
//! `service`, that to `node`, and that to `store`, `queue` and `crate::transfer`.

mod admission;
pub mod api;
pub mod config;
pub mod error;
mod listen;
mod metrics;
pub mod node;
mod publisher;
mod queue;
pub mod secrets;
pub mod serve;
pub mod service;
pub mod store;
mod upkeep;
mod webhook_hosts;
mod webhooks;
mod worker;
