//! A scheme as data. A [`Layout`] is all that decoding needs; a [`Method`] says how to pick scales.

mod blocks;
mod codebooks;
mod layout;
mod method;
mod scale;
mod value;

pub use blocks::{BlockShape, BlockType, E2M1_MAGNITUDES, Group, Levels, UNEVEN_LEVELS};
pub use codebooks::{Codebook, VECTOR};
pub use layout::{Layout, Packing};
pub use method::{CANDIDATES, Method, ScaleRule, Threshold};
pub use scale::{GlobalScale, ScaleGrid, ScaleType};
pub use value::{FloatType, Minifloat, ValueType};
