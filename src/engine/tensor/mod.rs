//! One tensor of a checkpoint, and where its bytes are.

mod band_cache;
pub mod burn;
mod codes;
mod decoded;
mod floats;
mod lazy;
mod low_rank;
mod rotated;
mod stored_codes;
mod transform;

use std::sync::Arc;

use safetensors::Dtype;

pub use self::band_cache::ComputedBands;
pub use self::codes::{Codes, Coding, GroupScale};
use self::decoded::BlockDecoder;
pub use self::decoded::Decoder;
pub use self::floats::{FloatReader, Narrowing};
pub use self::low_rank::{LowRank, Magnitudes};
pub use self::rotated::{AxisChange, MatrixChange, Rotation, can_rotate};
pub use self::transform::{Function, Transform};
use super::base::error::{Fault, Result};
use super::base::{Reason, names};
use super::io::{Source, View};
use super::scheme::{BlockType, FloatType, Layout};

pub const MAX_TENSORS: usize = 500_000;
const MAX_NAME_BYTES: usize = 1024;
const MAX_RANK: usize = 64;
/// Leaves room to count bits and padding in 64 bits.
const MAX_ELEMENTS: u64 = 1 << 48;

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    /// The tensor's name in its file, if that differs.
    pub stored_name: Option<Box<str>>,
    pub shape: Vec<u64>,
    /// For a quantized tensor, the float type that it was made from, or F32 if that is not known.
    pub dtype: Dtype,
    pub storage: Storage,
    /// The scheme of the codes behind [`Storage::Decoded`], where users are to be shown it.
    pub decoded_from: Option<Box<str>>,
    /// The position of its file among the checkpoint's weight files.
    pub file: usize,
    pub stored_bytes: u64,
    /// Why it is no part of the weights, such as being optimizer state.
    pub unwanted: Option<Reason>,
    /// The tensor whose storage it shares, and whose `stored_bytes` count for both.
    pub tied_to: Option<String>,
    pub burn: burn::Identity,
}

#[derive(Clone)]
pub enum Storage {
    Plain(View),
    Quantized(Arc<Quantized>),
    /// The bytes of GGUF's blocks.
    Blocks(BlockType, View),
    /// The F32 values of quantized tensors that have been transformed.
    Decoded(View),
    /// Such values, with their codes, since the transforms have left the groups whole.
    Rearranged(View, Arc<Codes>),
}

pub struct Quantized {
    pub layout: Layout,
    /// The name of its scheme, for people.
    pub scheme: String,
    /// The stored bytes, which are contiguous.
    pub codes: View,
    /// These read as `[lines, blocks per line]`. Zero points are coded like the weights.
    pub scales: View,
    pub zero_points: Option<View>,
    pub minimums: Option<View>,
    /// This has one F32 for the tensor, or one for each entry of its first axis.
    pub global: Option<View>,
}

/// Returns the number of elements.
pub fn check_name_and_shape(name: &str, shape: &[u64]) -> Result<u64> {
    let over = |what: String| {
        Fault::LimitExceeded.because(format!("tensor `{}` has {what}", names::excerpt(name)))
    };
    if name.len() > MAX_NAME_BYTES {
        return Err(over(format!("a name of {} bytes; the limit is {MAX_NAME_BYTES}", name.len())));
    }
    if shape.len() > MAX_RANK {
        return Err(over(format!("{} dimensions; the limit is {MAX_RANK}", shape.len())));
    }
    // Zero extents are skipped so that no partial product of an empty shape can overflow either.
    match shape.iter().try_fold(1u64, |product, &len| product.checked_mul(len.max(1))) {
        Some(..=MAX_ELEMENTS) => Ok(shape.iter().product()),
        _ => Err(over(format!("the shape {shape:?}; the limit is 2^48 elements"))),
    }
}

impl Tensor {
    /// A row-major tensor at `offset`. Its shape has passed [`check_name_and_shape`].
    pub fn plain(
        name: String,
        shape: Vec<u64>,
        dtype: Dtype,
        source: &Arc<dyn Source>,
        offset: u64,
    ) -> Self {
        let stored_bytes = shape.iter().product::<u64>() * dtype.bitsize() as u64 / 8;
        let view = match dtype.bitsize() as u32 {
            ..8 => View::contiguous(source.clone(), offset, 8, &[stored_bytes]),
            bits => View::contiguous(source.clone(), offset, bits, &shape),
        };
        Self::new(name, shape, dtype, Storage::Plain(view), stored_bytes)
    }

    /// A nameless tensor of the F32 values that fill `source`.
    pub fn of_floats(shape: Vec<u64>, source: impl Source + 'static) -> Self {
        let source: Arc<dyn Source> = Arc::new(source);
        Self::plain(String::new(), shape, Dtype::F32, &source, 0)
    }

    pub fn new(
        name: String,
        shape: Vec<u64>,
        dtype: Dtype,
        storage: Storage,
        stored_bytes: u64,
    ) -> Self {
        let burn = burn::Identity::default();
        Self {
            name,
            stored_name: None,
            shape,
            dtype,
            storage,
            decoded_from: None,
            file: 0,
            stored_bytes,
            unwanted: None,
            tied_to: None,
            burn,
        }
    }

    /// Returns false if reading it is known to wait for an upload. This only guides the order of work.
    pub fn has_arrived(&self) -> bool {
        let view = match &self.storage {
            Storage::Plain(view) => view,
            Storage::Quantized(quantized) => &quantized.codes,
            _ => return true,
        };
        view.source.has_arrived(view.offset + self.stored_bytes)
    }

    /// Renames the tensor, and likewise the tensor that it is tied to.
    pub fn rename(&mut self, change: impl Fn(&str) -> String) {
        self.tied_to = self.tied_to.as_deref().map(&change);
        let name = change(&self.name);
        self.stored_name.get_or_insert(std::mem::replace(&mut self.name, name).into());
    }

    pub fn name_in_file(&self) -> &str {
        self.stored_name.as_deref().unwrap_or(&self.name)
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// Returns the size that it would have as a row-major tensor of `dtype`.
    pub fn plain_bytes(&self) -> u64 {
        self.elements() * self.dtype.bitsize() as u64 / 8
    }

    pub fn is_float(&self) -> bool {
        FloatType::for_reading(self.dtype).is_some()
    }

    pub fn plain_view(&self) -> Option<&View> {
        match &self.storage {
            Storage::Plain(view) => Some(view),
            _ => None,
        }
    }

    pub fn quantized(&self) -> Option<&Arc<Quantized>> {
        match &self.storage {
            Storage::Quantized(quantized) => Some(quantized),
            _ => None,
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.plain_view().is_none()
    }

    /// True if the source tensor had codes of under 8 bits. Its size tells that even after a transform.
    pub fn has_narrow_codes(&self) -> bool {
        self.is_quantized() && (1..self.elements()).contains(&self.stored_bytes)
    }

    /// Returns the codes behind a quantized tensor's values, where a result could copy them.
    pub fn codes(&self) -> Option<Arc<Codes>> {
        match &self.storage {
            Storage::Quantized(stored) => Codes::of_layout(stored, &self.shape).map(Arc::new),
            Storage::Blocks(BlockType::Mxfp4, bytes) if !self.shape.is_empty() => {
                Some(Arc::new(Codes::of_mxfp4_blocks(bytes, &self.shape)))
            }
            Storage::Rearranged(_, codes) => Some(codes.clone()),
            Storage::Plain(_) | Storage::Blocks(..) | Storage::Decoded(_) => None,
        }
    }

    pub fn scheme(&self) -> Option<String> {
        match &self.storage {
            Storage::Plain(_) => None,
            Storage::Decoded(_) | Storage::Rearranged(..) => {
                self.decoded_from.as_deref().map(String::from)
            }
            Storage::Quantized(quantized) => Some(quantized.scheme.clone()),
            Storage::Blocks(kind, _) => Some(kind.to_string()),
        }
    }

    /// Returns the values and their type. A quantized tensor is decoded to F32 as it is read.
    pub fn values(&self) -> Result<(View, Dtype)> {
        Ok(match &self.storage {
            Storage::Plain(view) => (view.clone(), self.dtype),
            Storage::Decoded(view) | Storage::Rearranged(view, _) => (view.clone(), Dtype::F32),
            Storage::Quantized(quantized) => {
                let decoder = Arc::new(Decoder::new(quantized.clone()));
                (View::contiguous(decoder, 0, 32, &self.shape), Dtype::F32)
            }
            Storage::Blocks(kind, bytes) => {
                let decoder = Arc::new(BlockDecoder { kind: *kind, bytes: bytes.clone() });
                (View::contiguous(decoder, 0, 32, &self.shape), Dtype::F32)
            }
        })
    }
}
