//! The life of a job.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id};
use crate::support::files::{sha256, slow, small};
use crate::support::process::eventually;
use crate::support::server::Server;

#[test]
fn one_call_returns_a_finished_job_whose_file_matches_its_digest() {
    let server = Server::start();
    let response = server.post_form(
        "/jobs?wait=60",
        &[("mön modèle.safetensors", &small())],
        &json!({"name": "<b>é</b>"}),
    );
    let (location, request_id) =
        (response.headers()["location"].clone(), response.headers()["x-request-id"].clone());
    let job = body(response, 202);
    assert_eq!(server.read(location.to_str().unwrap()), job);
    assert_eq!(
        json!([
            job["state"],
            job["name"],
            job["progress"],
            job["attempt"],
            job["device"],
            job["error"]
        ]),
        json!(["succeeded", "<b>é</b>", 1.0, 1, "cpu", null])
    );
    assert_eq!(
        json!([job["options"]["scheme"], job["options"]["effort"]]),
        json!(["int8", "search"])
    );
    assert_eq!(job["finished_at"].as_str().unwrap().len(), "2026-01-01T00:00:00.000Z".len());
    let file = server.download(&job, "model.safetensors");
    assert_eq!(
        job["files"],
        json!([{"path": "model.safetensors", "bytes": file.len(), "sha256": sha256(&file)}])
    );
    assert_eq!(job["summary"]["output_bytes"], file.len());
    assert_eq!(job["summary"]["original_bytes"], small().len());
    let links_both =
        |line: &str| line.contains(request_id.to_str().unwrap()) && line.contains(&id(&job));
    assert!(server.log().lines().any(links_both));
}

#[test]
fn options_ignore_case_and_hyphens_in_forms_and_json() {
    let server = Server::start();
    let form = server.run(
        &small(),
        &json!({"Scheme": " INT4\r\n", "Group-Size": "32", "SYMMETRIC": "False", "effort": ""}),
    );
    let request = format!(
        "\u{feff}{{\r\n\"checkpoint_id\": {}, \"scheme\": \"int4\", \"group_size\": 32, \"symmetric\": false, \"cache\": false}}",
        form["checkpoint_id"]
    );
    let json =
        body(server.request(Method::POST, "/jobs?wait=60").body(request).send().unwrap(), 202);
    assert_eq!((&form["files"], &form["options"]), (&json["files"], &json["options"]));
}

#[test]
fn downloads_honour_ranges_and_validators() {
    let server = Server::start();
    let job = server.run(&small(), &json!({}));
    let (path, file) =
        (format!("/jobs/{}/files/model.safetensors", id(&job)), server.weights(&job));
    let (size, etag) = (file.len(), format!("\"{}\"", sha256(&file)));
    let get = |headers: &[(&str, &str)]| {
        headers
            .iter()
            .fold(server.request(Method::GET, &path), |request, (k, v)| request.header(*k, *v))
            .send()
            .unwrap()
    };
    for (range, expected) in [
        ("bytes=8-99", 8..100),
        ("bytes=-10", size - 10..size),
        ("bytes=50-", 50..size),
        ("bytes=9-99999999", 9..size),
        ("bytes=-99999999", 0..size),
    ] {
        let response = get(&[("range", range), ("if-range", &etag)]);
        assert_eq!(response.status(), 206);
        assert_eq!(
            response.headers()["content-range"],
            format!("bytes {}-{}/{size}", expected.start, expected.end - 1)
        );
        assert_eq!(response.bytes().unwrap(), file[expected]);
    }
    let weak = format!("W/{etag}");
    for stale in ["\"stale\"", "unquoted", &weak, "Thu, 01 Jan 2026 00:00:00 GMT"] {
        assert_eq!(get(&[("range", "bytes=0-1"), ("if-range", stale)]).bytes().unwrap(), file);
    }
    for ignored in ["bytes=0-1,4-5", "bytes=5-1", "bytes=a-b", "rows=0-1"] {
        assert_eq!(get(&[("range", ignored)]).bytes().unwrap(), file, "{ignored}");
    }
    for (tags, status) in
        [(&*etag, 304), (&format!("\"stale\", {weak}"), 304), ("*", 304), ("\"stale\"", 200)]
    {
        let response = get(&[("if-none-match", tags)]);
        assert_eq!(response.status(), status, "{tags}");
        assert_eq!(response.headers()["etag"], etag);
    }
    let outside = get(&[("range", &format!("bytes={size}-"))]);
    assert_eq!(outside.headers()["content-range"], format!("bytes */{size}"));
    assert_problem(outside, 416, "range_not_satisfiable", &[]);
    assert_eq!(
        server.request(Method::HEAD, &path).send().unwrap().headers()["content-length"],
        size.to_string()
    );
    assert_problem(
        server.get(&format!("/jobs/{}/files/..%2Fquantd.db", id(&job))),
        404,
        "not_found",
        &["model.safetensors"],
    );
}

#[test]
fn lists_filter_and_page_newest_first() {
    let server = Server::with_flags(&["--workers", "0"]);
    let checkpoint = server.upload(&small());
    let submit = |name| {
        id(&body(server.post("/jobs", &json!({"checkpoint_id": checkpoint, "name": name})), 202))
    };
    let ids = ["a", "b' OR 1=1 --", "c"].map(submit);
    server.post(&format!("/jobs/{}/cancel", ids[0]), &json!({}));

    let first = server.read("/jobs?limit=2");
    assert_eq!(field_of_each(&first["items"], "id"), [&ids[2], &ids[1]]);
    let second =
        server.read(&format!("/jobs?limit=2&cursor={}", first["next_cursor"].as_str().unwrap()));
    assert_eq!(
        (field_of_each(&second["items"], "name"), &second["next_cursor"]),
        (vec!["a"], &Value::Null)
    );
    assert_eq!(field_of_each(&server.read("/jobs?state=cancelled")["items"], "name"), ["a"]);
    assert_eq!(field_of_each(&server.read("/jobs?name=b' OR 1=1 --")["items"], "id"), [&ids[1]]);
    assert_eq!(server.read("/jobs?checkpoint_id=other")["items"], json!([]));
    assert_eq!(server.read(&format!("/jobs/{}?wait=0.05", ids[2]))["state"], "queued");
    for query in ["limit=0", "cursor=x", "state=done", "colour=red"] {
        assert_problem(server.get(&format!("/jobs?{query}")), 422, "invalid_option", &[]);
    }
}

#[test]
fn cancelling_a_running_job_frees_the_worker_and_leaves_no_output() {
    let server = Server::start();
    let job = body(server.post_form("/jobs", &[("m", &slow())], &json!({"scheme": "nvfp4"})), 202);
    let path = format!("/jobs/{}", id(&job));
    let progress = eventually("progress", || {
        server.read(&path)["progress"].as_f64().filter(|&progress| progress > 0.0)
    });
    assert!(progress < 1.0);
    assert_eq!(server.read("/workers")["items"][0]["job_id"], job["id"]);
    assert_problem(server.delete(&path), 409, "job_not_finished", &["cancel"]);
    assert_problem(
        server.get(&format!("{path}/files/model.safetensors")),
        409,
        "job_not_finished",
        &[],
    );

    assert_eq!(body(server.post(&format!("{path}/cancel"), &json!({})), 200)["state"], "cancelled");
    let next = server.run(&small(), &json!({}));
    assert_eq!(server.read(&path)["state"], "cancelled");
    assert_problem(server.get(&format!("{path}/report")), 409, "no_result", &["cancelled"]);
    assert_eq!(body(server.post(&format!("/jobs/{}/cancel", id(&next)), &json!({})), 200), next);
    assert_eq!(server.delete(&format!("/jobs/{}", id(&next))).status(), 204);
    server.wait_for_files(1);
}

#[test]
fn deleting_a_job_spares_what_another_job_uses() {
    let server = Server::start();
    let first = server.run(&small(), &json!({}));
    let second = server.run_on(&first["output_checkpoint_id"], &json!({"scheme": "f32"}));
    let shared = format!("/checkpoints/{}", first["output_checkpoint_id"].as_str().unwrap());
    assert_problem(server.delete(&shared), 409, "checkpoint_in_use", &[&id(&first)]);

    assert_eq!(server.delete(&format!("/jobs/{}", id(&first))).status(), 204);
    assert_problem(server.get(&format!("/jobs/{}", id(&first))), 404, "not_found", &[]);
    assert_eq!(server.get(&format!("{shared}/files/model.safetensors")).status(), 200);
    assert_eq!(server.delete(&format!("/jobs/{}", id(&second))).status(), 204);
    assert_eq!((server.stored_files(), &server.read("/checkpoints")["items"]), (0, &json!([])));
}

#[test]
fn a_pool_runs_each_job_once() {
    let server = Server::with_flags(&["--workers", "3"]);
    let checkpoint = json!(server.upload(&small()));
    let jobs: Vec<Value> = std::thread::scope(|scope| {
        let clients: Vec<_> =
            (0..12).map(|_| scope.spawn(|| server.run_on(&checkpoint, &json!({})))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert!(jobs.iter().all(|job| job["attempt"] == 1 && job["files"] == jobs[0]["files"]));
    assert_eq!(field_of_each(&server.read("/workers")["items"], "state"), ["idle"; 3]);
}
