//! The service around the engine. Calls go one way: `api` and `worker` to `service`, and that to
//! `store`.

mod api;
pub mod cli;
mod config;
mod error;
mod listen;
mod serve;
mod service;
mod sources;
mod store;
mod worker;
