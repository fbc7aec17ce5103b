//! Holds the shape of the source code.

mod imports;
mod names;
mod sources;
