//! What a job reads: uploads, folders, adapters, remote sources and texts.

mod adapters;
mod bad_input;
mod checkpoints;
mod containment;
mod folders;
mod hub;
mod resumable;
mod sources;
mod texts;
