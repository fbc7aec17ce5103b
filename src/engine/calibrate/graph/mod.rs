//! Calibrates an ONNX graph on its samples.
//!
//! The embedded runtime yields each matrix's inputs. What follows is the same as for a language model.

mod parts;
mod patches;
mod ranges;
mod sequential;
mod stops;
mod trials;
mod widening;

pub use ranges::measure_ranges;
pub use sequential::GraphPass;
pub use stops::Stops;
pub use trials::Trials;
pub use widening::widen;
