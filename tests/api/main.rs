//! Drives the real `quantd` binary over HTTP on loopback.

mod command_line;
mod inputs;
mod jobs;
mod onnx;
mod outputs;
mod quantization;
mod service;
mod structure;
mod support;
