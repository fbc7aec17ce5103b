//! The SHA-256 of a file, which often sets the pace of an upload or a job.
//!
//! AWS-LC has vector code for CPUs without SHA instructions, and `sha2` has none. The server links
//! it for TLS anyway; the library alone does without.

#[cfg(feature = "server")]
use aws_lc_rs::digest::{Context, SHA256};
#[cfg(not(feature = "server"))]
use sha2::{Digest, Sha256 as Context};

pub struct FileHash(Context);

impl Default for FileHash {
    fn default() -> Self {
        #[cfg(feature = "server")]
        return Self(Context::new(&SHA256));
        #[cfg(not(feature = "server"))]
        return Self(Context::new());
    }
}

impl FileHash {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn into_hex(self) -> String {
        #[cfg(feature = "server")]
        return hex::encode(self.0.finish());
        #[cfg(not(feature = "server"))]
        return hex::encode(self.0.finalize());
    }
}
