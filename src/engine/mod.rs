//! The engine: read a checkpoint, plan each tensor's fate, run the kernels, write and report.
//!
//! It knows no HTTP and no SQL. Bytes come from a [`io::Source`] and go to a [`io::Destination`].

pub mod archive;
pub mod checkpoint;
pub mod compare;
pub mod error;
pub mod formats;
pub mod io;
pub mod json;
pub mod kernels;
pub mod model;
pub mod names;
pub mod options;
pub mod plan;
pub mod report;
pub mod run;
pub mod scheme;
#[cfg(test)]
mod tests;

/// Within one version, the same input and options give the same output bytes on every device. A
/// calibrated result is the same on every device of one kind.
pub const VERSION: &str = "1";

/// For data that no panic can leave half changed.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
