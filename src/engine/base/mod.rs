//! What every other folder needs: errors, names, JSON, warnings, progress and memory.

pub mod contained;
pub mod conversation;
pub mod error;
pub mod json;
pub mod memory;
pub mod names;
mod progress;
mod reason;
mod schedule;
pub mod supervisor;
pub mod text;
mod warning;

pub use progress::Progress;
pub use reason::Reason;
pub use schedule::{Forecast, Stage};
pub use warning::{MAX_NAMED_TENSORS, Warning};

/// Ignores poisoning, and so suits only data that no panic can leave half changed.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
