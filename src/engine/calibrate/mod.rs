//! Runs a text through the model, and uses its activations to round the weights and choose their types.
//!
//! `pipeline` takes a job through its stages, and `sequential` through each layer. They only gather
//! Hessians and shifts. What follows needs no model: `matrices` searches the scales, hands each slab
//! to a method of `rounding`, and leaves the result in `finished`. Last, `distillation` may tune the scales.

mod activations;
mod cache;
mod distillation;
mod draft;
mod estimated_loss;
mod experts;
mod finished;
mod first_tokens;
mod fisher;
pub mod graph;
mod hessian;
mod matrices;
mod passes;
mod pipeline;
mod regression;
mod resume;
mod rounding;
mod sensitivity;
mod sequential;
mod slab;
mod statistics;
mod stops;
mod streams;
mod token_weights;

pub use cache::CalibrationCache;
pub use estimated_loss::estimate_losses;
pub use finished::FinishedTensors;
pub use pipeline::Calibration;
pub use resume::TokensPerExpert;
