//! The service around the engine. Calls go one way: `api`, `worker`, `upkeep`, `publisher` and `webhooks` to
//! `service`, that to `node`, and that to `store`, `queue`, `sources` and `publish`.

mod admission;
pub mod api;
mod clients;
pub mod config;
pub mod error;
mod listen;
mod metrics;
pub mod node;
mod per_tenant;
pub mod publish;
mod publisher;
mod queue;
pub mod relay;
mod retry_after;
pub mod secrets;
pub mod serve;
pub mod service;
pub mod site;
pub mod sources;
pub mod store;
pub mod texts;
mod upkeep;
mod webhook_hosts;
mod webhooks;
pub mod worker;
