//! The engine: read a checkpoint, plan what happens to each tensor, run the kernels, write and report.
//!
//! It knows no HTTP and no SQL. Bytes come from a [`io::Source`] and go to a [`io::Destination`].

pub mod base;
pub mod calibrate;
pub mod chat;
pub mod checkpoint;
pub mod compare;
pub mod containers;
pub mod data_set;
pub mod encode;
pub mod families;
pub mod inference;
pub mod io;
pub mod job;
pub mod kernels;
pub mod math;
pub mod model;
pub mod options;
pub mod plan;
pub mod ports;
pub mod recipe;
pub mod report;
pub mod rotation;
pub mod runtimes;
pub mod scheme;
pub mod spec;
pub mod targets;
pub mod tensor;
#[cfg(test)]
mod tests;

/// Within one version, the same input and options give the same output bytes on every device. A
/// calibrated result is the same on every device of one kind.
pub const VERSION: &str = "11";
