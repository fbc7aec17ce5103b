//! Carries out a plan.
//!
//! Each output file has a writer that hands chunks to the device's lanes a few ahead, and hashes and
//! writes the results in order.

mod arrival;
mod batch_cache;
pub mod cache_keys;
mod device;
mod files;
mod graph;
mod graph_quality;
mod peaks;
mod quality;
mod reorder;
mod smallest;
mod smoothing;
mod stages;
mod timer;
mod values;
mod work;
mod writer;

pub use batch_cache::is_sampled_text;
pub use device::Device;
pub use quality::Pair;
pub use work::{Outcome, Work};
