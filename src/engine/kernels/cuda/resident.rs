//! Chunks that stay on the card between two passes over a tensor, so that they are read only once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaSlice, CudaStream};

use crate::engine::base::lock;

/// This is enough for several writers that are each a few of a 7B model's largest matrices ahead.
const MAX_BYTES: usize = 3 << 30;

/// The memory that one job has for such chunks. It is used again and again, since allocating is slow.
#[derive(Default)]
pub struct ResidentPool {
    spares: Mutex<Vec<CudaSlice<u8>>>,
    allocated_bytes: AtomicUsize,
}

/// No stream may be using a chunk when it is dropped.
pub struct ResidentChunk {
    /// Only `drop` takes this.
    buffer: Option<CudaSlice<u8>>,
    memory: Arc<ResidentPool>,
}

impl ResidentPool {
    /// Returns `None` if the pool or the card is full.
    pub(super) fn take(
        self: &Arc<Self>,
        stream: &Arc<CudaStream>,
        bytes: usize,
    ) -> Option<ResidentChunk> {
        let spare = lock(&self.spares).extract_if(.., |spare| spare.len() >= bytes).next();
        let allocate = || {
            let bytes = bytes.next_power_of_two();
            let has_room =
                self.allocated_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes <= MAX_BYTES;
            has_room.then(|| stream.alloc_zeros(bytes).ok()).flatten()
        };
        Some(ResidentChunk { buffer: Some(spare.or_else(allocate)?), memory: self.clone() })
    }
}

impl ResidentChunk {
    pub(super) fn buffer(&mut self) -> &mut CudaSlice<u8> {
        self.buffer.as_mut().expect("it has not been dropped")
    }
}

impl Drop for ResidentChunk {
    fn drop(&mut self) {
        lock(&self.memory.spares).extend(self.buffer.take());
    }
}
