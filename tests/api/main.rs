//! Drives the real `quantd` binary over HTTP on loopback.

mod access;
mod backend;
mod bad_input;
mod checkpoints;
mod client;
mod cluster;
mod command_line;
mod comparisons;
mod discovery;
mod durability;
mod files;
mod folders;
mod gates;
mod gpu;
mod jobs;
mod library;
mod notifications;
mod operations;
mod plans;
mod process;
mod results;
mod resumable;
mod reuse;
mod scheduling;
mod server;
mod sources;
