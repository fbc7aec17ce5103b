//! Bad files and bad options get a 4xx that names the cause, and leave nothing stored.

use reqwest::Method;
use serde_json::json;

use crate::support::client::assert_problem;
use crate::support::files::{small, with_header};
use crate::support::server::Server;

fn entry(name: &str, start: u64, end: u64) -> String {
    format!(r#""{name}":{{"dtype":"F32","shape":[2,2],"data_offsets":[{start},{end}]}}"#)
}

#[test]
fn bad_files_are_refused_by_name_on_every_route() {
    let pointer = "version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n";
    let two = |first, second, bytes| with_header(&format!("{{{first},{second}}}"), bytes);
    let one = |json: &str| with_header(&format!(r#"{{"a":{json}}}"#), 16);
    let cases: Vec<(Vec<u8>, &str, &str)> = vec![
        (small()[..small().len() - 100].to_vec(), "truncated_file", "100 are missing"),
        (small()[..20].to_vec(), "truncated_file", "has 20 bytes"),
        (vec![16, 0, 0], "truncated_file", "has 3 bytes"),
        (vec![], "empty_file", "empty"),
        (pointer.into(), "git_lfs_pointer", "git lfs pull"),
        (format!("\u{feff}{pointer}").into(), "git_lfs_pointer", "git lfs pull"),
        ("\n <!DOCTYPE html><html>Sign in</html>".into(), "html_page", "HTML"),
        (
            r#"{"error":"Invalid username or password."}"#.into(),
            "unknown_format",
            "Invalid username",
        ),
        (b"GGUF\x01\0\0\0\0\0\0\0".to_vec(), "invalid_header", "version is 1"),
        (two(entry("a", 0, 16), entry("a", 16, 32), 32), "duplicate_tensor", "`a`"),
        (two(entry("a", 0, 16), entry("b", 8, 24), 24), "invalid_offsets", "overlapping"),
        (two(entry("a", 0, 16), entry("b", 20, 36), 36), "invalid_offsets", "gap of 4"),
        (two(entry("a", 0, 16), entry("b", 16, 32), 40), "invalid_offsets", "8 bytes follow"),
        (two(entry("a", 0, 16), entry("b", 16, 4), 32), "invalid_offsets", "`b`"),
        ([&100_000_001u64.to_le_bytes()[..], b"{}"].concat(), "header_too_large", "100000000"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "header_too_large", "100000000"),
        (with_header("{\"a\":", 0), "invalid_header", "EOF"),
        (one(r#"{"dtype":"F31","shape":[4],"data_offsets":[0,16]}"#), "invalid_header", "F31"),
        (
            one(r#"{"dtype":"F32","shape":[4294967296,4294967296,0],"data_offsets":[0,0]}"#),
            "limit_exceeded",
            "2^48",
        ),
        (with_header("{}", 0), "no_weights", "no tensors"),
        (
            with_header(r#"{"__metadata__":{"quantd.version":"9"}}"#, 0),
            "unsupported_layout",
            "version 9",
        ),
        (b"NRUB\x01\0\xff\0\0\0".to_vec(), "truncated_file", "255 are missing"),
    ];
    let server = Server::start();
    for (file, code, word) in cases {
        for route in ["/jobs", "/checkpoints", "/plans"] {
            let response = server.post_form(route, &[("bäd.safetensors", &file)], &json!({}));
            assert_problem(response, 422, code, &["bäd.safetensors", word]);
        }
    }
    assert_eq!(server.stored_files(), 0);
    assert_eq!(
        json!([server.read("/jobs")["items"], server.read("/checkpoints")["items"]]),
        json!([[], []])
    );
}

#[test]
fn bad_options_name_the_nearest_valid_one() {
    let cases = [
        (json!({"scheme": "itn4"}), "did you mean `int4`"),
        (json!({"shceme": "int4"}), "did you mean `scheme`"),
        (json!({"limits": {"max_byte": 1}}), "did you mean `max_bytes`"),
        (json!({"limits": "{max_bytes: 1}"}), "JSON is not valid"),
        (json!({"scheme": "int4", "Scheme": "int8"}), "given twice"),
        (json!({"scheme": "int4", "group_size": 12}), "multiple of 8"),
        (json!({"scheme": "int4", "group_size": -8}), "whole number"),
        (json!({"symmetric": "maybe"}), "true or false"),
        (json!({"threshold": "absmax"}), "applies to ternary"),
        (json!({"scheme": "ternary", "threshold": "manual"}), "needs it"),
        (
            json!({"scheme": "ternary", "threshold": "percentile", "threshold_value": 101}),
            "0 to 100",
        ),
        (json!({"scheme": "ternary", "threshold": "manual", "threshold_value": "NaN"}), "a number"),
        (json!({"rules": [{"match": "[", "scheme": "keep"}]}), "rules[0].match"),
        (json!({"rules": [{"match": "*", "scheme": "kep"}]}), "did you mean `keep`"),
        (
            json!({"scheme": "custom", "custom": {"value": "q4s", "store": "packed_native"}}),
            "no native packing",
        ),
        (json!({"scheme": "custom", "custom": {"block": [0]}}), "extents from 1"),
        (
            json!({"scheme": "custom", "custom": {"block": [16], "global_scale": true}}),
            "f16 or ue4m3",
        ),
        (json!({"format": "burnpack", "symmetric": false}), "zero points"),
        (json!({"name": "n".repeat(257)}), "256 characters"),
        (json!({"checkpoint_id": "x"}), "cannot be combined"),
    ];
    let server = Server::start();
    for (options, words) in cases {
        assert_problem(
            server.post_form("/jobs", &[("m", &small())], &options),
            422,
            "invalid_option",
            &[words],
        );
    }
    assert_problem(
        server.post_form("/jobs?scheme=int4", &[("m", &small())], &json!({})),
        422,
        "invalid_option",
        &["query", "scheme"],
    );
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn malformed_requests_are_problems_too() {
    let server = Server::start();
    let post = |content_type: &str, body: Vec<u8>| {
        server
            .request(Method::POST, "/jobs")
            .header("content-type", content_type)
            .body(body)
            .send()
            .unwrap()
    };
    let form = "multipart/form-data; boundary=b";
    let cut_off =
        b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"m\"\r\n\r\nabc".to_vec();
    assert_problem(post(form, cut_off), 400, "invalid_request", &["multipart"]);
    assert_problem(post(form, vec![b'x'; 40 << 20]), 400, "invalid_request", &["boundary"]);
    assert_problem(post("multipart/form-data", vec![]), 400, "invalid_request", &["boundary"]);
    assert_problem(
        post("application/octet-stream", small()),
        415,
        "unsupported_media_type",
        &["curl -F"],
    );
    assert_problem(post("application/json", b"[".repeat(1000)), 422, "invalid_json", &[]);
    assert_problem(post("application/json", vec![b' '; 5 << 20]), 413, "too_large", &["4194304"]);
    assert_problem(server.post("/jobs", &json!({})), 422, "missing_input", &["file=@"]);
    assert_problem(
        server.post("/jobs", &json!({"checkpoint_id": "nope"})),
        404,
        "not_found",
        &["nope"],
    );
    assert_problem(
        server.post_form("/jobs", &[("../m", &small())], &json!({})),
        422,
        "invalid_path",
        &[".."],
    );
    assert_problem(
        server.post_form("/jobs", &[("m", &small()), ("M", &small())], &json!({})),
        422,
        "invalid_path",
        &["collide"],
    );
    assert_problem(server.get("/jobs/%ff"), 400, "invalid_request", &[]);
    assert_problem(server.get("/nowhere"), 404, "not_found", &["/docs"]);
    assert_problem(server.delete("/schemes"), 405, "method_not_allowed", &["DELETE"]);
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn an_upload_over_the_limit_is_refused_whether_or_not_its_length_is_known() {
    let server = Server::with_flags(&["--max-upload-bytes", "20000"]);
    assert_problem(
        server.post_form("/jobs", &[("m", &vec![0; 8 << 20])], &json!({})),
        413,
        "too_large",
        &["20000"],
    );
    let streamed =
        reqwest::blocking::multipart::Part::reader(std::io::Cursor::new(small())).file_name("m");
    let form = reqwest::blocking::multipart::Form::new().part("file", streamed);
    assert_problem(
        server.request(Method::POST, "/checkpoints").multipart(form).send().unwrap(),
        413,
        "too_large",
        &["20000"],
    );
    assert_eq!(server.stored_files(), 0);
}
