//! The service around the engine. Calls go one way: `api`, `worker`, `upkeep` and `webhooks` to
//! `service`, that to `node`, and that to `store` and `queue`.

mod api;
pub mod cli;
mod config;
mod error;
mod html;
mod listen;
mod metrics;
mod node;
mod queue;
mod relay;
mod rendering;
mod secrets;
mod serve;
mod service;
mod sources;
mod store;
mod upkeep;
mod webhooks;
mod worker;
