//! Moves models in and out, for the command line and the server alike: it fetches them from sources,
//! and publishes results to destinations.

pub mod blocking_sink;
pub mod clients;
pub mod config;
pub mod digests;
pub mod disk;
pub mod error;
pub mod fetch;
pub mod hashing;
pub mod paths;
mod per_tenant;
pub mod publish;
pub mod sources;
pub mod storage_path;
pub mod texts;
