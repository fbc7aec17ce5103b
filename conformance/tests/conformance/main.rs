//! Run with `QUANTD_TEST_BINARY` set to a `quantd` binary.

mod burn;
mod burnpack;
#[expect(dead_code, reason = "shared with the API tests, which use the rest")]
#[path = "../../../tests/api/files.rs"]
mod files;
#[expect(dead_code, reason = "shared with the API tests, which use the rest")]
#[path = "../../../tests/api/server.rs"]
mod server;
mod unsloth;
