//! A lone quantd on the CPU, with a data directory of its own.

use std::ops::Deref;
use std::process::Command;

use tempfile::TempDir;

use crate::client::Client;
use crate::process::Process;

pub struct Server {
    client: Client,
    _process: Process,
    _data: TempDir,
}

pub fn http_builder() -> reqwest::blocking::ClientBuilder {
    reqwest::blocking::Client::builder()
}

impl Server {
    pub fn start() -> Self {
        let binary = std::env::var("QUANTD_TEST_BINARY").expect("set QUANTD_TEST_BINARY");
        let data = TempDir::new().unwrap();
        let flags = ["serve", "--listen", "127.0.0.1:0", "--device", "cpu", "--data-dir"];
        let process = Process::start(Command::new(binary).args(flags).arg(data.path()));
        Self { client: Client::new(&process.url), _process: process, _data: data }
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
