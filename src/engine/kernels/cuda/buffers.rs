//! Memory on the card, paired with page-locked memory that it can be copied to at full speed.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, PinnedHostSlice};

use crate::engine::base::error::Result;

const INITIAL_BYTES: usize = 4096;

/// Copies are queued on the lane's stream. The host side may be touched only when that is idle.
pub struct Mirrored {
    host: PinnedHostSlice<u8>,
    pub device: CudaSlice<u8>,
}

impl Mirrored {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        Self::with_capacity(stream, INITIAL_BYTES)
    }

    fn with_capacity(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // The default, write-combined memory, is very slow for the host to read.
        // SAFETY: the memory is zeroed just below, before anything can read it.
        let mut host = unsafe { stream.context().alloc_pinned_with_flags::<u8>(bytes, 0) }?;
        // SAFETY: the allocation is `bytes` long.
        unsafe { host.as_mut_ptr()?.write_bytes(0, bytes) };
        Ok(Self { host, device: stream.alloc_zeros(bytes)? })
    }

    /// Makes room for `bytes`. If that means growing, the contents are lost.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.device.len() {
            *self = Self::with_capacity(self.device.stream(), bytes.next_power_of_two())?;
        }
        Ok(())
    }

    pub fn host<T: Pod>(&self, count: usize) -> Result<&[T]> {
        Ok(bytemuck::cast_slice(&self.host.as_slice()?[..count * size_of::<T>()]))
    }

    pub fn host_mut(&mut self, bytes: usize) -> Result<&mut [u8]> {
        self.reserve(bytes)?;
        Ok(&mut self.host.as_mut_slice()?[..bytes])
    }

    pub fn upload(&mut self, bytes: usize) -> Result<()> {
        let stream = self.device.stream().clone();
        Ok(stream.memcpy_htod(&self.host.as_slice()?[..bytes], &mut self.device)?)
    }

    pub fn upload_from<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.host_mut(size_of_val(values))?.copy_from_slice(bytemuck::cast_slice(values));
        if values.is_empty() { Ok(()) } else { self.upload(size_of_val(values)) }
    }

    pub fn download(&mut self, bytes: usize) -> Result<()> {
        if bytes > 0 {
            let host = &mut self.host.as_mut_slice()?[..bytes];
            self.device.stream().memcpy_dtoh(&self.device.slice(..bytes), host)?;
        }
        Ok(())
    }

    pub fn clear(&mut self, bytes: usize) -> Result<()> {
        let stream = self.device.stream().clone();
        Ok(stream.memset_zeros(&mut self.device.slice_mut(..bytes))?)
    }
}
