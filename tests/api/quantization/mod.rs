//! What jobs compute, for each format, family and effort.

mod budgets;
mod calibration;
mod compressed;
mod defaults;
mod families;
mod gguf;
mod gpu;
mod results;
mod resuming;
mod runtimes;
