//! A folder in which the command line runs.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use super::backend::quantd;
use super::files::{sha256, small};
use super::folders::sharded;

/// A folder with `m.safetensors`, and a sharded model in `my model`.
pub struct Home(pub TempDir);

impl Home {
    pub fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        sharded().iter().for_each(|(name, bytes)| home.write(&format!("my model/{name}"), bytes));
        home.write("m.safetensors", &small());
        home
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    pub fn entries(&self) -> usize {
        self.0.path().read_dir().unwrap().count()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = quantd();
        command.args(arguments).current_dir(self.0.path()).env("CUDA_VISIBLE_DEVICES", "");
        command.env_remove("QUANTD_SERVER").env("HF_ENDPOINT", "http://127.0.0.1:1");
        command
    }

    /// What it prints, with its errors if it is meant to fail.
    #[track_caller]
    pub fn run(&self, arguments: &[&str], code: i32) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(status.code(), Some(code), "{stdout}{stderr}");
        if code == 0 { stdout } else { stdout + &stderr }
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat(), 0)).unwrap()
    }

    pub fn assert_holds(&self, folder: &str, files: &Value) {
        for file in files.as_array().unwrap() {
            assert_eq!(
                file["sha256"],
                sha256(&self.read(&format!("{folder}/{}", file["path"].as_str().unwrap())))
            );
        }
    }
}
