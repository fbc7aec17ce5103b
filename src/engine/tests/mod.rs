//! Seeded property tests of the whole engine, from bytes in to bytes out.

mod auto;
mod blocks;
mod cases;
mod devices;
mod distillation;
mod families;
mod feedback;
mod gradients;
mod harness;
mod math;
mod minimums;
mod properties;
mod reference;
mod rotated_tensors;
mod rotation;
mod settings;
mod shards;
mod sinks;
mod ternary;
