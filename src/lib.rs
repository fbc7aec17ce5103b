//! quantd is a quantization service. As a library, it loads the service's results into candle: see
//! [`load`]. Turn off the default features to leave out the server.
#![cfg_attr(
    not(feature = "server"),
    expect(dead_code, unused_imports, reason = "the server drives most of the engine")
)]

#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "server")]
mod cli;
#[cfg(feature = "server")]
mod devices;
mod engine;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod load;
#[cfg(feature = "server")]
mod render;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod transfer;

#[cfg(feature = "server")]
#[doc(hidden)]
pub use cli::main as run_command_line;
pub use load::{LoadError, load};
