//! Memory on the card.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use crate::engine::base::error::Result;
use crate::engine::base::lock;

/// Asking the driver for a buffer and giving it back takes as long as a small kernel. So a stream
/// keeps a few of each power of two up to this size.
const MAX_SPARE_BYTES: usize = 2 << 20;
const SPARES_OF_A_SIZE: usize = 8;

pub struct Allocator {
    stream: Arc<CudaStream>,
    /// The keys are the buffers' sizes.
    spares: Mutex<HashMap<usize, Vec<CudaSlice<u8>>>>,
}

/// A buffer may be longer than was asked for.
pub struct Buffer {
    /// Only `drop` takes this.
    bytes: Option<CudaSlice<u8>>,
    home: Arc<Allocator>,
}

impl Allocator {
    pub fn new(stream: Arc<CudaStream>) -> Arc<Self> {
        Arc::new(Self { stream, spares: Mutex::default() })
    }

    /// The buffer is not initialised.
    pub fn buffer(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let size = if bytes <= MAX_SPARE_BYTES { bytes.next_power_of_two() } else { bytes };
        let spare = lock(&self.spares).get_mut(&size).and_then(Vec::pop);
        // SAFETY: any bits are bytes.
        let bytes = spare.map_or_else(|| unsafe { self.stream.alloc(size) }, Ok)?;
        Ok(Buffer { bytes: Some(bytes), home: self.clone() })
    }

    pub fn drop_spares(&self) {
        lock(&self.spares).clear();
    }
}

impl Buffer {
    pub fn bytes(&self) -> &CudaSlice<u8> {
        self.bytes.as_ref().expect("the buffer is live")
    }

    pub fn bytes_mut(&mut self) -> &mut CudaSlice<u8> {
        self.bytes.as_mut().expect("the buffer is live")
    }

    pub fn address(&self) -> u64 {
        self.bytes().device_ptr(&self.home.stream).0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(bytes) = self.bytes.take().filter(|bytes| bytes.len() <= MAX_SPARE_BYTES) {
            let mut spares = lock(&self.home.spares);
            let alike = spares.entry(bytes.len()).or_default();
            if alike.len() < SPARES_OF_A_SIZE {
                alike.push(bytes);
            }
        }
    }
}

/// The types that products take.
#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    F32,
    Bf16,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

/// A row-major matrix of F32.
pub struct CudaMatrix {
    buffer: Buffer,
    pub(super) rows: usize,
    pub(super) cols: usize,
    /// This changes whenever the contents do, and no two matrices have the same.
    version: u64,
}

fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl CudaMatrix {
    pub(super) fn new(buffer: Buffer, rows: usize, cols: usize) -> Self {
        Self { buffer, rows, cols, version: new_version() }
    }

    pub(super) fn len(&self) -> usize {
        self.rows * self.cols
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub(super) fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// Whatever changes values that have been read goes through this.
    pub(super) fn buffer_mut(&mut self) -> &mut Buffer {
        self.version = new_version();
        &mut self.buffer
    }
}

pub struct CudaWeights {
    pub(super) buffer: Buffer,
    pub(super) element: Element,
    pub(super) rows: usize,
    pub(super) cols: usize,
}
