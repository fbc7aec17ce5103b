//! The Hub's rate limits, pages and revisions, against a mock on loopback.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, succeeded};
use crate::support::files::{Model, sha256, small};
use crate::support::hub::{mock, ranged};
use crate::support::requests::submit;
use crate::support::server::Server;

fn json_answer(answer: Value) -> (String, Vec<u8>) {
    ("200 OK".into(), answer.to_string().into())
}

fn revision(file: &[u8]) -> (String, Vec<u8>) {
    let lfs = json!({"sha256": sha256(file)});
    json_answer(
        json!({"sha": "abc", "siblings": [{"rfilename": "m.safetensors", "size": file.len(), "lfs": lfs}]}),
    )
}

fn server_of(port: u16) -> Server {
    Server::with_flags(&["--hf-endpoint", &format!("http://127.0.0.1:{port}")])
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    let window_end = Mutex::new(None);
    let (port, requests) = mock(move |path, head| {
        if path.starts_with("/api") {
            return revision(&small());
        }
        let end =
            *window_end.lock().unwrap().get_or_insert(Instant::now() + Duration::from_secs(7));
        let Some(left) = end.checked_duration_since(Instant::now()) else {
            return ranged(head, &small());
        };
        let limit = format!("ratelimit: \"resolvers\";r=0;t={}", left.as_secs());
        (format!("429 Too Many Requests\r\n{limit}"), Vec::new())
    });
    succeeded(body(submit(&server_of(port), "hf://org/name"), 202));
    assert!(requests.lock().unwrap().len() <= 6, "{requests:?}");
}

#[test]
fn a_file_takes_few_requests_whatever_its_size_even_if_one_is_cut_short() {
    let ids = Vec::from_iter((0..251).cycle().take(100 << 20));
    let file =
        Model::default().raw("ids", Dtype::U8, &[ids.len()], ids).random("w", &[8, 64]).file();
    let (listing, is_cut) = (revision(&file), Mutex::new(false));
    let (port, requests) = mock(move |path, head| {
        if path.starts_with("/api") {
            return listing.clone();
        }
        let (status, mut bytes) = ranged(head, &file);
        if bytes.len() > 50 << 20 && !std::mem::replace(&mut *is_cut.lock().unwrap(), true) {
            bytes.truncate(20 << 20);
        }
        (status, bytes)
    });
    succeeded(body(submit(&server_of(port), "hf://org/name"), 202));
    let resolved =
        requests.lock().unwrap().iter().filter(|head| head.contains("/resolve/")).count();
    assert_eq!(resolved, 5, "its start on submit and in the worker, and then three for all of it");
}

#[test]
fn a_tree_is_read_to_its_last_page_and_only_from_the_endpoint() {
    let (port, _) = mock(|path, head| match path.trim_start_matches("/api/models/org/name/") {
        "revision/main?blobs=true" => {
            json_answer(json!({"sha": "abc", "siblings": [{"rfilename": "m.safetensors"}]}))
        }
        "tree/abc?recursive=true" => {
            let link =
                "link: <http://127.0.0.1:1/tree/abc?recursive=true&cursor=two>; rel=\"next\"";
            (format!("200 OK\r\n{link}"), br#"[{"path": "docs"}]"#.into())
        }
        "tree/abc?recursive=true&cursor=two" => {
            json_answer(json!([{"path": "m.safetensors", "size": small().len()}]))
        }
        _ => ranged(head, &small()),
    });
    succeeded(body(submit(&server_of(port), "hf://org/name"), 202));
}

#[test]
fn revisions_are_taken_as_the_hub_writes_them_and_its_reason_is_passed_on() {
    let (port, _) =
        mock(|path, head| match path.trim_start_matches("/api/models/org/name/revision/") {
            "refs%2fpr%2f1?blobs=true" | "v1.0+int8?blobs=true" => revision(&small()),
            "/org/name/resolve/abc/m.safetensors" => ranged(head, &small()),
            _ => (
                "403 Forbidden\r\nx-error-message: Access to this model is restricted".into(),
                Vec::new(),
            ),
        });
    let server = server_of(port);
    for revision in ["refs/pr/1", "refs%2Fpr%2F1", "v1.0+int8"] {
        succeeded(body(submit(&server, &format!("hf://org/name@{revision}")), 202));
    }
    assert_problem(
        submit(&server, "hf://org/gated"),
        422,
        "source_unavailable",
        &["is restricted"],
    );
    assert_problem(submit(&server, "hf://org/name@%2E%2E"), 422, "invalid_option", &[]);
}
