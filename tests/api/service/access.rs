//! API keys, tenants and quotas, and what a server without keys refuses.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::backend::{Backend, refusal};
use crate::support::client::{Client, assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{slow, small};
use crate::support::requests::{open, put, stored_bytes};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, prose};

const OPEN_ROUTES: [&str; 2] = ["/healthz", "/readyz"];

/// Every operation in the OpenAPI document, and whether it says that it needs a key.
fn operations(client: &Client) -> Vec<(Method, String, bool)> {
    let document = client.read("/openapi.json");
    let of_path = |(path, item): (&String, &Value)| -> Vec<_> {
        let operation = |(method, operation): (&String, &Value)| {
            (
                method.to_uppercase().parse().unwrap(),
                path.clone(),
                operation.get("security").is_some(),
            )
        };
        item.as_object().unwrap().iter().map(operation).collect()
    };
    document["paths"].as_object().unwrap().iter().flat_map(of_path).collect()
}

#[test]
fn every_route_refuses_no_key_and_hides_another_tenants_data() {
    let server = Server::start();
    let (owner, other) = (server.tenant("owner"), server.tenant("other"));
    let job = owner.run(&small(), &json!({"name": "private"}));
    let (checkpoint, open) =
        (owner.upload(&small()), id(&body(owner.post("/checkpoints", &json!({})), 201)));
    let comparison = id(&body(
        owner.post("/comparisons?wait=60", &json!({"rows": [{"job_id": job["id"]}]})),
        202,
    ));
    let request = json!({"checkpoint_id": checkpoint, "jobs": [{}]});
    let batch = body(owner.post("/batches?wait=60", &request), 202);
    let running = owner.submit(&slow(), &json!({"scheme": "nvfp4"}));
    owner.wait_until_running(&running, 1);
    let secret = owner.read("/webhooks/secret")["secret"].as_str().unwrap().to_owned();
    let ids = [
        id(&job),
        running["/jobs/".len()..].to_owned(),
        checkpoint.clone(),
        open,
        comparison,
        id(&batch),
    ];
    assert_eq!(owner.read("/workers")["items"][0]["job_id"], ids[1]);
    assert_eq!(other.read("/workers")["items"][0]["job_id"], Value::Null);

    let operations = operations(&server);
    assert!(operations.len() > 25);
    for ((method, template, is_guarded), id) in
        operations.iter().flat_map(|each| ids.iter().map(move |id| (each, id)))
    {
        let path = template.replace("{id}", id).replace("{path}", "model.safetensors");
        let call = |client: &Client| client.request(method.clone(), &path).send().unwrap();
        assert_eq!(*is_guarded, !OPEN_ROUTES.contains(&path.as_str()), "{path}");
        if *is_guarded {
            assert_problem(call(&server), 401, "missing_key", &["Bearer"]);
            assert_problem(call(&server.with_key("qd_0")), 401, "invalid_key", &[]);
        }
        if template.contains("{id}") {
            assert_problem(call(&other), 404, "not_found", &[]);
        } else {
            let text = call(&other).text().unwrap();
            assert!(
                !ids.iter().chain([&secret]).any(|private| text.contains(private)),
                "{path}: {text}"
            );
        }
    }
    for (path, request) in [
        ("/jobs", json!({"checkpoint_id": checkpoint})),
        ("/batches", request),
        ("/plans", json!({"checkpoint_id": job["output_checkpoint_id"]})),
        ("/comparisons", json!({"rows": [{"job_id": job["id"]}]})),
        ("/comparisons", json!({"rows": [{"original_id": checkpoint}]})),
    ] {
        assert_problem(other.post(path, &request), 404, "not_found", &[]);
    }
    assert_eq!(
        other.read(&format!("/jobs?checkpoint_id={}", job["checkpoint_id"].as_str().unwrap()))["items"],
        json!([])
    );
    assert_eq!(owner.wait(&running)["state"], "succeeded");
    assert_eq!(owner.read(&format!("/jobs/{}", id(&job))), job);
    assert_eq!(owner.read(&format!("/batches/{}", id(&batch))), batch);
    assert_eq!(owner.read("/webhooks/secret")["secret"], secret);
}

#[test]
fn the_first_key_closes_the_server_and_revoking_the_last_does_not_open_it() {
    let server = Server::start();
    let before = server.upload(&small());
    let key = server.backend.keys(&["create", "--name", "laptop"]);
    assert_eq!(server.get("/jobs").headers()["www-authenticate"], "Bearer");
    assert_eq!(
        field_of_each(&server.with_key(&key).read("/checkpoints")["items"], "id"),
        [&before]
    );

    let with_cookie = |method| {
        server.request(method, "/checkpoints").header("cookie", format!("a=b; quantd_key={key}"))
    };
    assert_eq!(
        [Method::GET, Method::POST].map(|method| with_cookie(method).send().unwrap().status()),
        [200, 401]
    );

    let listed = server.backend.keys(&["list"]);
    assert!(
        listed.ends_with("active\tlaptop")
            && !listed.contains(&key)
            && !server.log().contains(&key)
    );
    server.backend.keys(&["revoke", listed.split('\t').next().unwrap()]);
    assert_problem(server.with_key(&key).get("/jobs"), 401, "invalid_key", &["revoked"]);
    assert_problem(server.get("/jobs"), 401, "missing_key", &[]);
}

#[test]
fn only_the_hash_of_a_key_is_stored() {
    let backend = Backend::embedded();
    let key = backend.keys(&["create"]);
    let files = std::fs::read_dir(backend.data_dir()).unwrap();
    let stored: Vec<u8> =
        files.flat_map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    let stored = String::from_utf8_lossy(&stored);
    assert!(
        stored.contains(&crate::support::files::sha256(key.as_bytes()))
            && !stored.contains(&key[3..])
    );
}

#[test]
fn a_server_without_keys_stays_on_loopback_and_refuses_foreign_pages() {
    let server = Server::with_flags(&["--allowed-host", "quantd.internal"]);
    let get = |name, value: &str| {
        server.request(Method::GET, "/jobs").header(name, value).send().unwrap()
    };
    for host in ["localhost:1", "LOCALHOST", "[::1]:8080", "quantd.internal:80"] {
        assert_eq!(get("host", host).status(), 200, "{host}");
    }
    for host in ["evil.example", "localhost.evil.example", "192.0.2.1"] {
        assert_problem(get("host", host), 403, "foreign_host", &[host, "--allowed-host"]);
    }
    assert_eq!(
        [get("origin", &server.url).status(), get("origin", "https://quantd.internal").status()],
        [200; 2]
    );
    for origin in ["https://evil.example", "null", "http://127.0.0.1:1"] {
        assert_problem(get("origin", origin), 403, "foreign_origin", &[origin]);
    }
    let mut everywhere = Backend::chosen();
    assert!(
        refusal(&mut everywhere.command(&["serve", "--listen", "0.0.0.0:0"]))
            .contains("--allow-anonymous")
    );
    everywhere = Backend::chosen();
    assert_problem(
        Server::on(everywhere, &["--require-keys", "true"]).get("/jobs"),
        401,
        "missing_key",
        &[],
    );
}

#[test]
fn stored_bytes_count_against_a_quota_until_they_are_deleted() {
    let quota = (small().len() * 5 / 2).to_string();
    let server = Server::with_flags(&["--max-stored-bytes", &quota]);
    let (team, other) = (server.tenant("team"), server.tenant("other"));
    let [first, second] = [(); 2].map(|()| team.upload(&small()));
    let upload = || team.post_form("/checkpoints", &[("m", &small())], &json!({}));
    assert_problem(upload(), 413, "storage_quota", &[&quota]);
    let widen = json!({"checkpoint_id": first, "scheme": "f32"});
    assert_problem(team.post("/jobs", &widen), 413, "storage_quota", &[]);
    other.upload(&small());

    team.delete(&format!("/checkpoints/{second}"));
    let job = team.run_on(&json!(first), &widen);
    team.delete(&format!("/jobs/{}", id(&job)));
    let shown = server.backend.keys(&["quota", "Team", "--max-stored-bytes", "1"]);
    assert!(shown.starts_with(&format!("stored_bytes: {}\n", small().len())), "{shown}");
    assert_problem(upload(), 413, "storage_quota", &["quota of 1 "]);
    server.backend.keys(&["quota", "team", "--reset"]);
    assert_eq!(upload().status(), 201);
}

#[test]
fn queued_jobs_count_against_a_quota_and_a_result_over_quota_fails_its_job() {
    let quota = (small().len() * 5 / 2).to_string();
    let flags = ["--max-stored-bytes", &quota, "--max-queued-jobs", "2", "--workers", "0"];
    let mut server = Server::with_flags(&flags);
    let request =
        json!({"checkpoint_id": server.upload(&small()), "scheme": "f32", "cache": false});
    let jobs =
        [(); 2].map(|()| format!("/jobs/{}", id(&body(server.post("/jobs", &request), 202))));
    let refused = server.post("/jobs", &request);
    assert!(refused.headers().contains_key("retry-after"));
    assert_problem(refused, 429, "queue_quota", &["2 queued"]);

    server.crash_and_restart(&flags[..4]);
    let errors = jobs.map(|job| server.wait(&job)["error"]["code"].clone());
    assert_eq!(errors, [Value::Null, json!("storage_quota")]);
    assert_eq!(server.stored_files(), 3);
}

#[test]
fn texts_rows_reports_and_notes_count_against_the_quota_and_are_given_back() {
    let mut server = Server::with_flags(&["--max-stored-bytes", "1000000", "--workers", "0"]);
    let checkpoint = Tiny::new("llama").upload(&server);
    let before = stored_bytes(&server);
    let request =
        calibrated(json!({"checkpoint_id": checkpoint, "calibration": prose("ships", 30_000)}));
    let first = format!("/jobs/{}", id(&body(server.post("/jobs", &request), 202)));
    assert_problem(server.post("/jobs", &request), 413, "storage_quota", &[]);
    server.post(&format!("{first}/cancel"), &json!({}));
    assert!((1024..4096).contains(&(stored_bytes(&server) - before)));
    server.delete(&first);
    assert_eq!(stored_bytes(&server), before);

    server.crash_and_restart(&[]);
    let jobs = [(); 2].map(|()| succeeded(body(server.post("/jobs?wait=300", &request), 202)));
    let report = server.get(&format!("/jobs/{}/report", id(&jobs[1]))).bytes().unwrap().len();
    let files =
        jobs[0]["files"].as_array().unwrap().iter().map(|file| file["bytes"].as_u64().unwrap());
    assert!(stored_bytes(&server) > before + files.sum::<u64>() + report as u64);
    jobs.iter().for_each(|job| _ = server.delete(&format!("/jobs/{}", id(job))));
    assert!(stored_bytes(&server) > before, "the notes stay with the checkpoint");
    server.delete(&format!("/checkpoints/{}", checkpoint.as_str().unwrap()));
    assert_eq!(stored_bytes(&server), 0);
}

#[test]
fn empty_checkpoints_and_parts_count_as_a_kibibyte_each() {
    let server = Server::with_flags(&["--max-stored-bytes", "3000"]);
    let checkpoint = open(&server);
    body(put(&server, &checkpoint, "a", b""), 200);
    assert_problem(put(&server, &checkpoint, "b", b""), 413, "storage_quota", &[]);
    assert_problem(server.post("/checkpoints", &json!({})), 413, "storage_quota", &[]);
    server.delete(&format!("/checkpoints/{checkpoint}"));
    assert_eq!(stored_bytes(&server), 0);
}
