//! A whole service: one process, or in a cluster a replica and a worker.

use std::collections::BTreeMap;
use std::ops::Deref;

use super::backend::Backend;
use super::client::Client;
use super::process::{Process, eventually};

pub struct Server {
    /// The server first.
    processes: Vec<Process>,
    client: Client,
    pub backend: Backend,
}

/// With no root certificates, which a bare machine lacks.
pub fn http_builder() -> reqwest::blocking::ClientBuilder {
    reqwest::blocking::Client::builder().tls_certs_only([])
}

/// `flags` are pairs. They become variables, of which a server and a worker each take their own.
fn launch(backend: &Backend, flags: &[&str]) -> (Vec<Process>, Client) {
    let variable = |flag: &str| format!("QUANTD{}", flag[1..].to_uppercase().replace('-', "_"));
    let settings: BTreeMap<_, _> =
        flags.chunks(2).map(|pair| (variable(pair[0]), pair[1])).collect();
    let start = |arguments| Process::start(backend.command(arguments).envs(&settings));
    let processes = match (&backend.cluster, settings.get("QUANTD_WORKERS")) {
        (None, _) | (_, Some(&"0")) => vec![start(&["serve"][..])],
        _ => vec![start(&["serve", "--workers", "0"]), start(&["worker"])],
    };
    let client = Client::new(&processes[0].url);
    (processes, client)
}

impl Server {
    pub fn start() -> Self {
        Self::with_flags(&[])
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        Self::on(Backend::chosen(), flags)
    }

    pub fn on(backend: Backend, flags: &[&str]) -> Self {
        let (processes, client) = launch(&backend, flags);
        Self { processes, client, backend }
    }

    /// `kill -9`, and new processes on the same data.
    pub fn crash_and_restart(&mut self, flags: &[&str]) {
        self.processes.clear();
        (self.processes, self.client) = launch(&self.backend, flags);
    }

    /// Signals every process, and waits for each to end well.
    pub fn stop(&mut self, signal: &str) {
        self.processes.iter().for_each(|process| process.signal(signal));
        assert!(self.processes.iter_mut().all(|process| process.wait().success()));
    }

    pub fn log(&self) -> String {
        self.processes.iter().map(Process::log).collect()
    }

    /// The child processes of the process that serves requests.
    pub fn children(&self) -> usize {
        self.processes[0].children()
    }

    pub fn stored_files(&self) -> usize {
        self.backend.stored_files()
    }

    #[track_caller]
    pub fn wait_for_files(&self, count: usize) {
        eventually(&format!("{count} stored files"), || {
            (self.stored_files() == count).then_some(())
        });
    }

    /// A client with a new key of this tenant.
    pub fn tenant(&self, name: &str) -> Client {
        self.with_key(&self.backend.keys(&["create", "--tenant", name]))
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
