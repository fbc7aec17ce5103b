//! Requests that tests of several subjects make.

use reqwest::Method;
use reqwest::blocking::Response;
use serde_json::{Value, json};

use super::client::{Client, body, id};
use super::server::Server;

pub fn open(server: &Server) -> String {
    id(&body(server.request(Method::POST, "/checkpoints").send().unwrap(), 201))
}

pub fn put(server: &Server, checkpoint: &str, path: &str, bytes: &[u8]) -> Response {
    server
        .request(Method::PUT, &format!("/checkpoints/{checkpoint}/files/{path}"))
        .body(bytes.to_vec())
        .send()
        .unwrap()
}

pub fn submit(server: &Server, source: &str) -> Response {
    server.post("/jobs?wait=60", &json!({"source": source, "cache": false}))
}

/// Each event's name and data, until the stream ends.
pub fn events(client: &Client, job: &str) -> Vec<(String, Value)> {
    let response = client.get(&format!("{job}/events"));
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let parse = |event: &str| {
        let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
        Some((field("event: ")?.to_owned(), serde_json::from_str(field("data: ")?).unwrap()))
    };
    response.text().unwrap().split("\n\n").filter_map(parse).collect()
}

pub fn stored_bytes(server: &Server) -> u64 {
    let shown = server.backend.keys(&["quota", "default"]);
    shown.lines().next().unwrap().trim_start_matches("stored_bytes: ").parse().unwrap()
}
