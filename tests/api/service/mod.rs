//! The service as an operator sees it: access, limits, storage, clusters and upgrades.

mod access;
mod admission;
mod backfill;
mod cluster;
mod damage;
mod discovery;
mod durability;
mod operations;
mod releases;
