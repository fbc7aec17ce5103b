//! Stored checkpoints.

use serde_json::json;

use crate::support::client::{assert_problem, body, field_of_each, id, tensor};
use crate::support::files::{sha256, small};
use crate::support::server::Server;

#[test]
fn an_upload_can_be_inspected_and_outlives_its_jobs() {
    let server = Server::start();
    let created = body(
        server.post_form(
            "/checkpoints",
            &[("a b#é.safetensors", &small())],
            &json!({"name": "base"}),
        ),
        201,
    );
    let path = format!("/checkpoints/{}", id(&created));
    assert_eq!(server.read(&path), created);
    assert_eq!(
        created["files"],
        json!([{"path": "a b#é.safetensors", "bytes": small().len(), "sha256": sha256(&small())}])
    );
    assert_eq!(
        tensor(&created, "fc.weight"),
        &json!({"name": "fc.weight", "shape": [32, 256], "dtype": "F32", "bytes": 32768, "scheme": null})
    );

    let job = server.run_on(&created["id"], &json!({"scheme": "int4"}));
    let result =
        server.read(&format!("/checkpoints/{}", job["output_checkpoint_id"].as_str().unwrap()));
    assert_eq!(tensor(&result, "fc.weight")["scheme"], "int4");
    server.delete(&format!("/jobs/{}", id(&job)));
    assert_eq!(field_of_each(&server.read("/checkpoints")["items"], "name"), ["base"]);
    assert_eq!(server.get(&format!("{path}/files/a b%23é.safetensors")).bytes().unwrap(), small());
    assert_eq!(server.delete(&path).status(), 204);
    assert_problem(server.delete(&path), 404, "not_found", &[]);
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn the_input_of_an_unfinished_job_cannot_be_deleted() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let checkpoint = server.upload(&small());
    let job = body(server.post("/jobs", &json!({"checkpoint_id": checkpoint})), 202);
    assert_problem(
        server.delete(&format!("/checkpoints/{checkpoint}")),
        409,
        "checkpoint_in_use",
        &[&id(&job), "queued"],
    );
    server.crash_and_restart(&[]);
    let job = server.read(&format!("/jobs/{}?wait=60", id(&job)));
    assert_eq!(server.delete(&format!("/checkpoints/{checkpoint}")).status(), 204);
    assert_eq!(job["files"][0]["sha256"], sha256(&server.weights(&job)));
}
