//! How samples reach a job, and what they may not reach.

use std::fs;

use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::blocking::multipart::{Form, Part};
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::small;
use crate::support::folders::tar_of;
use crate::support::onnx::{perceptron, samples};
use crate::support::requests::{open, put};
use crate::support::server::Server;

fn post(
    server: &Server,
    route: &str,
    files: &[(&str, &[u8])],
    seed: u64,
    options: Value,
) -> Response {
    let samples = samples(seed);
    let fields = [("file", files), ("samples", &[("mine.npz", &samples[..])][..])];
    server.post_fields(route, &fields, &options)
}

fn run(server: &Server, files: &[(&str, &[u8])], seed: u64, options: Value) -> Value {
    succeeded(body(post(server, "/jobs?wait=300", files, seed, options), 202))
}

fn upload_model(server: &Server) -> String {
    let model = perceptron(None).0;
    id(&body(server.post_form("/checkpoints", &[("model.onnx", &model)], &json!({})), 201))
}

#[test]
fn samples_go_with_every_kind_of_input_and_stay_out_of_it() {
    let (root, model) = (tempfile::tempdir().unwrap(), perceptron(None).0);
    let archive = tar_of(&vec![("model.onnx".into(), model.clone())]);
    let [plain, packed] = [("model.onnx", &model), ("model.tar", &archive)].map(|(name, bytes)| {
        fs::write(root.path().join(name), bytes).unwrap();
        root.path().join(name)
    });
    let server = Server::with_flags(&["--source-root", root.path().to_str().unwrap()]);
    let stored = upload_model(&server);
    let first = run(&server, &[("model.onnx", &model)], 1, json!({}));
    let quality = &first["output_quality"];
    assert_eq!(first["options"]["format"], "onnx");
    assert_eq!(field_of_each(&first["files"], "path"), ["model.onnx"]);
    assert_eq!(field_of_each(&quality["outputs"], "name"), ["scores"]);
    assert!((0.001..0.05).contains(&quality["relative_error"].as_f64().unwrap()), "{quality}");
    assert_eq!(&server.report(&first)["output_quality"], quality);

    for job in [
        run(&server, &[("model.tar", &archive)], 1, json!({"cache": false})),
        run(&server, &[], 1, json!({"cache": false, "checkpoint_id": stored})),
        run(&server, &[], 1, json!({"cache": false, "source": plain})),
        run(&server, &[], 1, json!({"cache": false, "source": packed})),
    ] {
        assert_eq!((&job["files"], &job["output_quality"]), (&first["files"], quality));
        assert!(job["options"].get("samples_id").or(job["options"].get("unstated")).is_none());
        let without = server.run_on(&job["checkpoint_id"], &json!({}));
        assert!(without.get("output_quality").is_none(), "{without}");
    }
    // An archive at a source is planned only by the worker, which has to know that this was asked for.
    let stated = json!({"source": packed, "format": "safetensors"});
    let refused = body(server.post("/jobs?wait=300", &stated), 202);
    assert_eq!(refused["error"]["code"], "invalid_option", "{refused}");
}

#[test]
fn samples_can_be_stored_and_named_by_their_id() {
    let server = Server::start();
    let stored = upload_model(&server);
    let sent = run(&server, &[], 1, json!({"checkpoint_id": stored}));
    let in_parts = open(&server);
    assert!(put(&server, &in_parts, "model.samples", &samples(1)).status().is_success());
    body(server.post(&format!("/checkpoints/{in_parts}/complete"), &json!({})), 200);
    let whole = id(&body(post(&server, "/checkpoints", &[], 1, json!({})), 201));
    for samples_id in [&whole, &in_parts, sent["samples_id"].as_str().unwrap()] {
        let listed = server.read(&format!("/checkpoints/{samples_id}"));
        assert_eq!(field_of_each(&listed["files"], "path"), ["model.samples"]);
        let request = json!({"checkpoint_id": stored, "samples_id": samples_id});
        let job = succeeded(body(server.post("/jobs?wait=300", &request), 202));
        assert_eq!(
            (&job["cached"], &job["output_quality"]),
            (&json!(true), &sent["output_quality"])
        );
    }

    let refuse = |request: Value, words: &[&str]| {
        assert_problem(server.post("/jobs", &request), 422, "invalid_option", words);
    };
    refuse(json!({"checkpoint_id": whole}), &["only samples"]);
    refuse(json!({"checkpoint_id": stored, "samples_id": stored}), &["has no samples"]);
    let both = json!({"checkpoint_id": stored, "samples_id": whole});
    assert_problem(post(&server, "/jobs", &[], 1, both), 422, "invalid_option", &["combined"]);
    let (stranger, model) = (server.tenant("other"), perceptron(None).0);
    let theirs = stranger.post_form("/jobs", &[("m.onnx", &model)], &json!({"samples_id": whole}));
    assert_problem(theirs, 404, "not_found", &[]);
}

#[test]
fn a_result_is_reused_only_for_the_same_samples() {
    let server = Server::start();
    let stored = upload_model(&server);
    for options in
        [json!({}), json!({"effort": "fast"}), json!({"runtime": "onnxruntime", "scheme": "int4"})]
    {
        let mut request = options.clone();
        request["checkpoint_id"] = json!(stored);
        let without = || succeeded(body(server.post("/jobs?wait=300", &request), 202));
        let with = |seed| run(&server, &[], seed, request.clone());
        let jobs = [without(), with(1), with(3), with(1), without()];
        let cached = jobs.each_ref().map(|job| job["cached"] == true);
        assert_eq!(cached, [false, false, false, true, true], "{options}");
        assert_ne!(jobs[1]["output_quality"], jobs[2]["output_quality"]);
        assert_eq!(jobs[1]["output_quality"], jobs[3]["output_quality"]);
        assert!(jobs[4].get("output_quality").is_none());
    }
}

#[test]
fn an_idempotency_key_covers_the_samples() {
    let server = Server::with_flags(&["--workers", "0"]);
    let stored = upload_model(&server);
    let send = |seed| {
        let part = Part::bytes(samples(seed)).file_name("samples.npz");
        let form = Form::new().text("checkpoint_id", stored.clone()).part("samples", part);
        let request = server.request(Method::POST, "/jobs").header("idempotency-key", "k");
        request.multipart(form).send().unwrap()
    };
    assert_eq!(id(&body(send(1), 202)), id(&body(send(1), 202)));
    assert!(send(3).status().is_client_error());
}

#[test]
fn samples_outlast_a_kill_and_go_with_their_last_job() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let stored = upload_model(&server);
    let request = json!({"checkpoint_id": stored, "jobs": [{}, {"scheme": "int4"}]});
    let batch = format!("/batches/{}", id(&body(post(&server, "/batches", &[], 1, request), 202)));
    server.crash_and_restart(&[]);
    let jobs = succeeded(server.wait(&batch))["jobs"].take();
    assert_eq!(jobs[0]["samples_id"], jobs[1]["samples_id"]);
    let error = |job: &Value| job["output_quality"]["relative_error"].as_f64().unwrap();
    assert!(error(&jobs[0]) < error(&jobs[1]), "{jobs}");
    assert_eq!(server.delete(&batch).status(), 204);
    server.wait_for_files(1);
}

#[test]
fn mistakes_with_samples_are_named() {
    let (server, model) = (Server::start(), perceptron(None).0);
    let files = [("model.onnx", &model[..])];
    let as_text = server.post_form("/jobs", &files, &json!({"samples": "samples.npz"}));
    assert_problem(as_text, 422, "invalid_option", &["-F samples=@"]);
    let nameless = Form::new().part("samples", Part::bytes(samples(2)));
    let nameless = server.request(Method::POST, "/jobs").multipart(nameless).send().unwrap();
    assert_problem(nameless, 422, "invalid_option", &["-F samples=@"]);
    let in_one_job = json!({"jobs": [{"samples_id": "a"}]});
    assert_problem(
        server.post_form("/batches", &files, &in_one_job),
        422,
        "invalid_option",
        &["whole"],
    );
    let not_onnx = post(&server, "/jobs", &[("m.safetensors", &small())], 1, json!({}));
    assert_problem(not_onnx, 422, "invalid_option", &["ONNX"]);
    let junk = [("file", &files[..]), ("samples", &[("s.npz", &b"no arrays"[..])])];
    assert_problem(server.post_fields("/jobs", &junk, &json!({})), 422, "invalid_samples", &[]);

    let gated = json!({"limits": {"max_output_error": 0.1}});
    assert_eq!(body(server.post_form("/plans", &files, &gated), 200)["runnable"], false);
    assert_eq!(body(post(&server, "/plans", &files, 1, gated), 200)["runnable"], true);
    server.wait_for_files(0);
}
