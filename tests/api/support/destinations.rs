//! A server that publishes to a directory, and checks of what it left there.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use super::files::sha256;
use super::server::Server;

pub const MANIFEST: &str = "quantd-manifest.json";

pub fn serve(flags: &[&str]) -> (TempDir, Server) {
    let root = TempDir::new().unwrap();
    let server = Server::with_flags(
        &[&["--destination-root", root.path().to_str().unwrap()], flags].concat(),
    );
    (root, server)
}

pub fn names(folder: &Path) -> Vec<String> {
    let entries =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(entries);
    names.sort();
    names
}

/// The folder has the job's files, and all that its manifest lists.
#[track_caller]
pub fn assert_holds(folder: &Path, job: &Value) {
    let manifest: Value =
        serde_json::from_slice(&fs::read(folder.join(MANIFEST)).unwrap()).unwrap();
    let result = job["files"].as_array().unwrap().iter().filter(|file| file["path"] != "README.md");
    for file in result.chain(manifest["files"].as_array().unwrap()) {
        let found = fs::read(folder.join(file["path"].as_str().unwrap())).unwrap();
        assert_eq!(file["sha256"], sha256(&found), "{file}");
    }
}

pub fn state(job: &Value) -> &str {
    job["publications"][0]["state"].as_str().unwrap()
}
