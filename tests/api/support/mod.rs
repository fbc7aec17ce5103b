//! Helpers that the tests share. No test module imports from another.

pub mod backend;
pub mod client;
pub mod destinations;
pub mod files;
pub mod folders;
pub mod gate;
pub mod home;
pub mod hub;
pub mod llama;
pub mod onnx;
pub mod process;
pub mod quality;
pub mod requests;
pub mod server;
pub mod tiny;
