//! `/batches`.

use std::fs;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{slow, small};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, merged, prose};

fn schemes(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"scheme": name})).collect()
}

#[test]
fn its_jobs_share_their_work_over_the_workers_and_give_what_separate_jobs_give() {
    let (server, model) = (Server::with_flags(&["--workers", "3"]), Tiny::new("qwen2"));
    let options = calibrated(json!({"evaluation_text": prose("evaluation", 8), "cache": false}));
    let names = ["q8_0", "q4_0", "int4"];
    let request = merged(options.clone(), json!({"jobs": schemes(&names)}));
    let batch = succeeded(body(model.send(&server, "/batches?wait=300", &request), 202));
    assert_eq!((&batch["passed"], &batch["progress"]), (&json!(true), &json!(1.0)));
    assert_eq!(
        field_of_each(&batch["jobs"], "name"),
        ["qwen2 (q8_0)", "qwen2 (q4_0)", "qwen2 (int4)"]
    );
    assert_eq!(field_of_each(&batch["comparison"]["rows"], "scheme"), names);

    let (jobs, rows) = (batch["jobs"].as_array().unwrap(), &batch["comparison"]["rows"]);
    let samples = |job| field_of_each(&server.report(job)["stages"], "stage").contains(&"sample");
    assert_eq!(Vec::from_iter(jobs.iter().map(samples)), [true, false, false]);
    for (index, scheme) in names.into_iter().enumerate().skip(1) {
        let alone = server
            .run_on(&model.upload(&server), &merged(options.clone(), json!({"scheme": scheme})));
        assert_eq!(jobs[index]["files"], alone["files"]);
        assert_eq!(rows[index]["model_quality"], alone["model_quality"]);
    }
    let table = server.get(&format!("/comparisons/{}?format=markdown", id(&batch))).text().unwrap();
    assert!(table.contains("KL divergence") && table.contains("q4_0"), "{table}");
}

#[test]
fn the_original_is_run_once_and_nothing_outlasts_the_batch() {
    let server = Server::start();
    let request = json!({"evaluation_text": prose("evaluation", 8), "jobs": schemes(&["int8", "int4", "int4"])});
    let batch =
        succeeded(body(Tiny::new("llama").send(&server, "/batches?wait=300", &request), 202));
    assert_eq!(server.log().matches("another job has run the original").count(), 1);
    assert_eq!(
        (&batch["jobs"][2]["name"], &batch["jobs"][2]["cached"]),
        (&json!("llama (int4-2)"), &json!(true))
    );
    let path = format!("/batches/{}", id(&batch));
    assert_eq!(server.delete(&path).status(), 204);
    assert_problem(server.get(&path), 404, "not_found", &["batch"]);
    server.wait_for_files(0);
}

#[test]
fn a_source_is_fetched_once_and_a_missed_limit_fails_only_the_verdict() {
    let home = tempfile::tempdir().unwrap();
    let source = home.path().join("weights.safetensors");
    fs::write(&source, small()).unwrap();
    let server =
        Server::with_flags(&["--source-root", home.path().to_str().unwrap(), "--workers", "2"]);
    let jobs = json!([{}, {"scheme": "int2", "name": "own"}, {"scheme": "int2", "limits": {}}]);
    let request = json!({"source": source, "limits": {"min_sqnr_db": 30}, "jobs": jobs});
    let batch = succeeded(body(server.post("/batches?wait=300", &request), 202));
    assert_eq!(server.read("/checkpoints")["items"].as_array().unwrap().len(), 4);
    assert_eq!(
        field_of_each(&batch["jobs"], "name"),
        ["weights.safetensors (int8)", "own", "weights.safetensors (int2-2)"]
    );
    let passed =
        batch["comparison"]["rows"].as_array().unwrap().iter().map(|row| row["passed"].as_bool());
    assert_eq!(Vec::from_iter(passed), [Some(true), Some(false), None]);
    assert_eq!(batch["passed"], false);
}

#[test]
fn if_one_job_is_refused_none_is_queued() {
    let server = Server::with_flags(&["--max-queued-jobs", "3"]);
    let send = |request: Value| server.post_form("/batches", &[("m", &small())], &request);
    for (request, code, words) in [
        (json!({}), "invalid_option", "`jobs`: is needed"),
        (json!({"jobs": []}), "invalid_option", "1 to 32 jobs, found 0"),
        (json!({"jobs": schemes(&["int8"; 33])}), "invalid_option", "found 33"),
        (json!({"jobs": ["int8"]}), "invalid_option", "jobs[0]"),
        (json!({"jobs": schemes(&["int8", "itn4"])}), "invalid_option", "`jobs[1]`: `scheme`"),
        (json!({"jobs": [{"checkpoint_id": "a"}]}), "invalid_option", "checkpoint_id"),
        (json!({"jobs": [{}, {"evaluate": true}]}), "unsupported_architecture", "`jobs[1]`"),
        (
            json!({"jobs": [{"destination": "/a"}, {"destination": "/a/"}]}),
            "invalid_option",
            "named twice",
        ),
    ] {
        assert_problem(send(request), 422, code, &[words]);
    }
    assert_problem(
        send(json!({"jobs": schemes(&["int8", "int4", "fp8", "f16"])})),
        429,
        "queue_quota",
        &[],
    );
    assert_eq!(server.read("/jobs")["items"], json!([]));
    server.wait_for_files(0);
    body(send(json!({"jobs": schemes(&["int8", "int4", "fp8"])})), 202);
}

#[test]
fn what_a_batch_shares_never_takes_the_room_of_its_results() {
    let server = Server::start();
    let (checkpoint, text) = (Tiny::new("qwen2").upload(&server), prose("quota", 24));
    let request = json!({"checkpoint_id": checkpoint, "evaluation_text": text, "cache": false,
        "jobs": schemes(&["int8", "fp8"])});
    // The first quota is too small for the original's activations, and the last has room for them too.
    for quota in (260_000..480_000).step_by(50_000) {
        server.backend.keys(&["quota", "default", "--max-stored-bytes", &quota.to_string()]);
        let batch = body(server.post("/batches?wait=300", &request), 202);
        assert_eq!(batch["passed"], true, "{quota}: {batch}");
        assert_eq!(server.delete(&format!("/batches/{}", id(&batch))).status(), 204);
    }
}

#[test]
fn an_option_in_the_wrong_place_is_told_its_place_and_a_size_may_have_a_unit() {
    let server = Server::start();
    let checkpoint = server.upload(&small());
    let send = |job: Value| {
        server.post("/batches?wait=300", &json!({"checkpoint_id": checkpoint, "jobs": [job]}))
    };
    for (job, words) in [
        (json!({"adapter_id": checkpoint}), "belongs to a batch as a whole"),
        (json!({"source": "hf://org/name"}), "belongs to a batch as a whole"),
        (json!({"max_bytes": 1000}), "goes in `limits`"),
        (json!({"max_kl_divergence": 0.1}), "goes in `limits`"),
        (json!({"limits": {"max_bytes": "95 apples"}}), "a size such as 95MB"),
    ] {
        assert_problem(send(job), 422, "invalid_option", &[words]);
    }
    for (size, bytes) in
        [("95MB", 95_000_000), (" 1.5 GiB", 3 << 29), ("2k", 2000), ("1e6", 1_000_000)]
    {
        let batch = body(send(json!({"limits": {"max_bytes": size}})), 202);
        assert_eq!(batch["jobs"][0]["options"]["limits"]["max_bytes"], bytes, "{size}");
    }
}

#[test]
fn a_null_leaves_the_common_limit_and_deleting_a_job_leaves_the_gate_as_it_is() {
    let server = Server::start();
    for (max_bytes, passed) in [(1, false), (1 << 30, true)] {
        let jobs = json!([{"limits": null, "effort": ""}, {"scheme": "f16", "limits": {}}]);
        let request = json!({"limits": {"max_bytes": max_bytes}, "jobs": jobs});
        let batch = body(server.post_form("/batches?wait=300", &[("m", &small())], &request), 202);
        assert_eq!(batch["passed"], passed, "{batch}");
        assert_eq!(server.delete(&format!("/jobs/{}", id(&batch["jobs"][0]))).status(), 204);
        assert_eq!(server.read(&format!("/batches/{}", id(&batch)))["passed"], passed);
    }
}

#[test]
fn a_batch_whose_publishing_failed_does_not_pass_once_that_job_is_deleted() {
    let (root, server) = crate::support::destinations::serve(&[]);
    fs::write(root.path().join("taken"), "mine").unwrap();
    let request = json!({"jobs": [{"destination": root.path()}, {"scheme": "f16"}]});
    let batch = body(server.post_form("/batches?wait=300", &[("m", &small())], &request), 202);
    assert_eq!(batch["passed"], false, "{batch}");
    assert_eq!(server.delete(&format!("/jobs/{}", id(&batch["jobs"][0]))).status(), 204);
    assert_eq!(server.read(&format!("/batches/{}", id(&batch)))["passed"], false);
}

#[test]
fn a_key_gives_one_batch_which_survives_a_crash_and_can_be_cancelled() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let checkpoint = server.upload(&slow());
    let post = |server: &Server, key: &str, names: &[&str]| {
        let request = json!({"checkpoint_id": checkpoint, "jobs": schemes(names)});
        server
            .request(Method::POST, "/batches")
            .header("idempotency-key", key)
            .json(&request)
            .send()
            .unwrap()
    };
    let [kept, dropped] = ["a", "b"].map(|key| body(post(&server, key, &["f16", "f32"]), 202));
    assert_eq!((&kept["state"], &kept["passed"]), (&json!("queued"), &Value::Null));
    assert_eq!(body(post(&server, "a", &["f16", "f32"]), 202)["id"], kept["id"]);
    assert_problem(post(&server, "a", &["f16"]), 422, "idempotency_key_reused", &[&id(&kept)]);

    let path = format!("/batches/{}", id(&dropped));
    assert_problem(server.delete(&path), 409, "job_not_finished", &["cancel"]);
    let cancelled = body(server.post(&format!("{path}/cancel"), &json!({})), 200);
    assert_eq!((&cancelled["state"], &cancelled["passed"]), (&json!("cancelled"), &json!(false)));
    assert_eq!(field_of_each(&cancelled["jobs"], "state"), ["cancelled"; 2]);

    server.crash_and_restart(&[]);
    assert_eq!(succeeded(server.wait(&format!("/batches/{}", id(&kept))))["passed"], true);
    assert_eq!(server.read(&path), cancelled);
}
