//! Small files that would take a whole process's memory, stack or time.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::client::{assert_problem, body};
use crate::support::files::small;
use crate::support::process::eventually;
use crate::support::server::Server;
use crate::support::tiny::Tiny;

/// It takes the square of a word's length in time, or more.
fn slow_word_pieces() -> Tiny {
    let model = json!({"type": "WordPiece", "unk_token": "?", "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 1_000_000_000, "vocab": {"?": 0, "a": 1, "##a": 2}});
    Tiny::new("llama").with("tokenizer.json", json!({"pre_tokenizer": null, "model": model}))
}

#[test]
fn json_of_too_many_nodes_is_refused_before_it_is_parsed() {
    let server = Server::start();
    let objects = |count: usize| format!(r#"{{"rules": [{}0]}}"#, r#"{"a":0},"#.repeat(count));
    let config = objects(101_000);
    let files = [("model.safetensors", &small()[..]), ("config.json", config.as_bytes())];
    let refused = server.post_form("/checkpoints", &files, &json!({}));
    assert_problem(refused, 422, "limit_exceeded", &["config.json", "6000000", "5 times"]);
    let refused = server.request(reqwest::Method::POST, "/jobs").body(objects(10_000)).send();
    assert_problem(refused.unwrap(), 422, "limit_exceeded", &["100000"]);
}

#[test]
fn a_tokenizer_that_overflows_its_stack_fails_only_its_request() {
    let server = Server::start();
    let pieces = json!([["?", 0.0], ["a".repeat(100_000), -1.0]]);
    let model = json!({"type": "Unigram", "unk_id": 0, "vocab": pieces});
    let hostile = Tiny::new("llama").with("tokenizer.json", json!({"model": model}));
    let plan = body(hostile.send(&server, "/plans", &json!({"evaluate": true})), 200);
    assert!(plan["blockers"].to_string().contains("it crashes"), "{}", plan["blockers"]);
    let plan = body(Tiny::new("llama").send(&server, "/plans", &json!({"evaluate": true})), 200);
    assert_eq!(plan["blockers"], json!([]));
}

#[test]
fn a_tokenizer_that_runs_away_is_stopped_at_its_deadline() {
    let options = json!({"evaluate": true, "evaluation_text": "a".repeat(60_000)});
    let refused = slow_word_pieces().send(&Server::start(), "/jobs", &options);
    assert_problem(refused, 422, "unsupported_tokenizer", &["more than 5 s"]);
}

#[test]
fn a_plan_stops_when_its_client_leaves() {
    let (server, mut model) = (Server::start(), slow_word_pieces());
    // Spaces earn it a deadline of 21 s.
    model.0.get_mut("tokenizer.json").unwrap().extend(vec![b' '; 8 << 20]);
    let request = json!({"checkpoint_id": model.upload(&server), "evaluate": true,
        "evaluation_text": "a".repeat(60_000)});
    let request = request.to_string();
    let mut client = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head =
        format!("POST /plans HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}", request.len());
    write!(client, "{head}\r\n\r\n{request}").unwrap();
    eventually("the tokenizer to start", || (server.children() == 1).then_some(()));
    drop(client);
    eventually("the tokenizer to end", || (server.children() == 0).then_some(()));
    eventually("the reason to be logged", || {
        server.log().contains("no longer wanted").then_some(())
    });
}
