//! Where results go: publishing, and loading from Rust.

mod library;
mod protected;
mod publishing;
