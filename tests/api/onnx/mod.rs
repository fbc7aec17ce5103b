//! ONNX models on their way through the service: samples, sources, reports and the command line.

mod command_line;
mod reports;
mod samples;
mod sources;
