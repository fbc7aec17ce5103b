//! The tiny models in `tests/fixtures/models`, and options for jobs that run them.

use std::collections::BTreeMap;

use reqwest::blocking::Response;
use serde_json::{Value, json};

use super::client::body;
use super::files::sha256;
use super::server::Server;

/// A folder of `tests/fixtures/models`, whose tokens are bytes.
pub struct Tiny(pub BTreeMap<&'static str, Vec<u8>>);

impl Tiny {
    pub fn new(family: &str) -> Self {
        let read =
            |folder, name| std::fs::read(format!("tests/fixtures/models/{folder}/{name}")).unwrap();
        let files =
            [(family, "config.json"), (family, "model.safetensors"), (".", "tokenizer.json")];
        Self(files.into_iter().map(|(folder, name)| (name, read(folder, name))).collect())
    }

    pub fn with(mut self, file: &'static str, changes: Value) -> Self {
        let document = serde_json::from_slice(&self.0[file]).unwrap();
        self.0.insert(file, merged(document, changes).to_string().into());
        self
    }

    pub fn send(&self, server: &Server, route: &str, options: &Value) -> Response {
        let files: Vec<_> = self.0.iter().map(|(name, bytes)| (*name, &bytes[..])).collect();
        server.post_form(route, &files, options)
    }

    pub fn upload(&self, server: &Server) -> Value {
        body(self.send(server, "/checkpoints", &json!({})), 201)["id"].clone()
    }
}

pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

pub fn prose(topic: &str, lines: usize) -> String {
    (0..lines)
        .map(|line| {
            format!("{} {topic} {}\n", &sha256(topic.as_bytes())[line % 50..][..6], line * 37)
        })
        .collect()
}

pub fn calibrated(options: Value) -> Value {
    merged(json!({"effort": "calibrated", "calibration_tokens": 256}), options)
}

pub fn divergence(job: &Value) -> f64 {
    job["model_quality"]["kl_divergence"].as_f64().unwrap()
}
