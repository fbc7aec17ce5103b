//! Lets whoever started a thread count the memory that its parsers are about to take, and stop them.
//! It belongs to the thread, so that it need not be handed to every reader of a file.

use std::cell::{Cell, OnceCell};

use super::error::Result;

/// A byte of a header may take this many once it is parsed.
const PARSED_BYTES: u64 = 8;

type Supervisor = Box<dyn Fn(u64) -> Result<()>>;

thread_local! {
    static SUPERVISOR: OnceCell<Supervisor> = const { OnceCell::new() };
    static IS_STREAMING: Cell<bool> = const { Cell::new(false) };
    static LARGEST_CHILD: Cell<u64> = const { Cell::new(0) };
}

/// `grant` is asked for each claim that this thread makes. It may wait, or fail.
pub fn install(grant: impl Fn(u64) -> Result<()> + 'static) {
    SUPERVISOR.with(|supervisor| _ = supervisor.set(Box::new(grant)));
}

pub fn claim(bytes: u64) -> Result<()> {
    SUPERVISOR.with(|supervisor| supervisor.get().map_or(Ok(()), |grant| grant(bytes)))
}

/// A thread runs its child processes one after another, so they share one claim.
pub fn claim_for_child(bytes: u64) -> Result<()> {
    let claimed = LARGEST_CHILD.replace(LARGEST_CHILD.get().max(bytes));
    claim(bytes.saturating_sub(claimed))
}

/// Fails if the work is no longer wanted.
pub fn check() -> Result<()> {
    claim(0)
}

/// Claims what the bytes that are about to be read will take once they are parsed.
pub fn claim_for_read(bytes: usize) -> std::io::Result<()> {
    let kept = if IS_STREAMING.get() { 0 } else { bytes as u64 * PARSED_BYTES };
    claim(kept).map_err(std::io::Error::other)
}

/// Runs work that keeps nothing of what it reads, so its reads claim no memory.
pub fn streaming<T>(work: impl FnOnce() -> T) -> T {
    let was_streaming = IS_STREAMING.replace(true);
    let outcome = work();
    IS_STREAMING.set(was_streaming);
    outcome
}
