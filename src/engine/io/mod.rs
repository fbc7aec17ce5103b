//! Bytes in and out: random-access sources, strided views over them, and ordered output files.

pub mod archive;
mod hash;
mod layers;
mod pieces;
mod source;
mod span;
mod spool;
mod view;

pub use hash::FileHash;
pub use layers::{Fill, LayerStore, STATE};
pub use pieces::{Content, Destination, FileSink, Part, Piece, PieceWriter, WrittenFile};
pub use source::{Floats, Source, SourceExt, SourceFailure, SourceReader, open_file};
pub use span::{Span, Tiling};
pub use spool::Spool;
pub use view::{Axis, View};
