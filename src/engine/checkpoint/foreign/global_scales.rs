//! The ways in which tools store NVFP4's global scale.

use std::io;
use std::sync::Arc;

use crate::engine::io::{Source, View};
use crate::engine::scheme::GlobalScale;
use crate::engine::tensor::{FloatReader, Tensor};

#[derive(Clone, Copy)]
pub enum StoredGlobal<'a> {
    /// compressed-tensors divides each block's scale by it.
    Divisor(&'a Tensor),
    /// ModelOpt and Quark multiply by it.
    Factor(&'a Tensor),
    /// Inkling multiplies by each expert's largest magnitude, over one denominator.
    Ratio(&'a Tensor, &'a Tensor),
}

impl<'a> StoredGlobal<'a> {
    /// `find` looks for the weight's name with a suffix.
    pub fn of(find: impl Fn(&str) -> Option<&'a Tensor>) -> Option<Self> {
        let ratio = || Some(Self::Ratio(find("_amax")?, find("_outer_scale_denominator")?));
        let factor = || find("_scale_2").map(Self::Factor);
        find("_global_scale").map(Self::Divisor).or_else(factor).or_else(ratio)
    }

    pub fn tensors(self) -> [Option<&'a Tensor>; 2] {
        match self {
            Self::Divisor(tensor) | Self::Factor(tensor) => [Some(tensor), None],
            Self::Ratio(peaks, denominator) => [Some(peaks), Some(denominator)],
        }
    }

    pub fn mode(self) -> GlobalScale {
        match self {
            Self::Divisor(_) => GlobalScale::Divide,
            Self::Factor(_) | Self::Ratio(..) => GlobalScale::Multiply,
        }
    }

    /// The view has one F32, or one for each matrix of a stack of this `shape`.
    pub fn view(self, shape: &[u64]) -> Option<View> {
        let [scales, denominator] = self.tensors();
        let count = scales?.elements();
        let fits = count == 1 || matches!(shape, &[matrices, _, _] if matrices == count);
        (fits && denominator.is_none_or(|it| it.elements() == 1)).then_some(())?;
        let source = Quotients {
            scales: FloatReader::new(scales?).ok()?,
            denominator: denominator.map(FloatReader::new).transpose().ok()?,
        };
        Some(View::contiguous(Arc::new(source), 0, 32, &[count]))
    }
}

/// Floats of any type as F32, divided by the denominator if there is one.
struct Quotients {
    scales: FloatReader,
    denominator: Option<FloatReader>,
}

impl Source for Quotients {
    fn size(&self) -> u64 {
        4 * self.scales.view.elements()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut buffers = Default::default();
        let denominator = match &self.denominator {
            Some(reader) => reader.read_f32(0..1, &mut buffers).map_err(io::Error::other)?[0],
            None => 1.0,
        };
        let range = offset / 4..(offset + buffer.len() as u64) / 4;
        let scales = self.scales.read_f32(range, &mut buffers).map_err(io::Error::other)?;
        for (slot, scale) in buffer.as_chunks_mut().0.iter_mut().zip(scales) {
            *slot = (scale / denominator).to_le_bytes();
        }
        Ok(())
    }
}
