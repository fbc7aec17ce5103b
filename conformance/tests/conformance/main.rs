//! Run with `QUANTD_TEST_BINARY` set to a `quantd` binary.

mod burn;
mod burnpack;
#[expect(dead_code, reason = "shared with the API tests, which use the rest")]
#[path = "../../../tests/api/support/client.rs"]
mod client;
#[expect(dead_code, reason = "shared with the API tests, which use the rest")]
#[path = "../../../tests/api/support/files.rs"]
mod files;
#[expect(dead_code, reason = "shared with the API tests, which use the rest")]
#[path = "../../../tests/api/support/process.rs"]
mod process;
mod server;
#[cfg(feature = "unsloth")]
mod unsloth;
