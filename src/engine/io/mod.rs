//! Bytes in and out: random-access sources, strided views over them, and ordered output files.

pub mod archive;
mod hash;
mod layers;
mod pieces;
mod scratch;
mod source;
mod span;
mod spool;
mod transposed;
mod view;
mod window;

pub use hash::FileHash;
pub use layers::{Fill, LayerStore, STATE, read_item, write_item};
pub use pieces::{Content, Destination, FileSink, Part, Piece, PieceWriter, WrittenFile};
pub use scratch::Scratch;
pub use source::{Floats, Source, SourceExt, SourceFailure, SourceReader, open_file};
pub use span::{Span, Tiling};
pub use spool::Spool;
pub use transposed::BandCache;
pub use view::{Axis, View};
pub use window::window;
