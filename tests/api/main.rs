//! Drives the real `quantd` binary over HTTP on loopback.

mod bad_input;
mod checkpoints;
mod comparisons;
mod discovery;
mod durability;
mod files;
mod folders;
mod gates;
mod gpu;
mod jobs;
mod library;
mod plans;
mod results;
mod resumable;
mod server;
mod sources;
