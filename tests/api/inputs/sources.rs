//! Checkpoints that the server fetches, from directories and a mock Hub on loopback.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{sha256, small};
use crate::support::folders::{borrowed, sharded, tar_of};
use crate::support::hub::{mock, ranged};
use crate::support::requests::submit;
use crate::support::server::Server;

#[test]
fn only_paths_under_a_root_are_read() {
    let home = tempfile::tempdir().unwrap();
    let path = |relative: &str| format!("{}/{relative}", home.path().display());
    for folder in ["root/model/docs", "root/leaky", "root-2"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    sharded()
        .iter()
        .for_each(|(name, bytes)| fs::write(path(&format!("root/model/{name}")), bytes).unwrap());
    fs::write(path("root/model.tar"), tar_of(&sharded())).unwrap();
    fs::write(path("root-2/secret.safetensors"), small()).unwrap();
    symlink(path("root/model"), path("root/latest")).unwrap();
    symlink(path("root-2/secret.safetensors"), path("root/leaky/model.safetensors")).unwrap();

    let server = Server::with_flags(&["--source-root", &path("root")]);
    let expected = &server.run_folder(&borrowed(&sharded()), &json!({}))["files"];
    for source in
        [path("root/model"), format!("file://{}", path("root/latest/")), path("root/model.tar")]
    {
        assert_eq!(&succeeded(body(submit(&server, &source), 202))["files"], expected, "{source}");
    }
    for source in [
        path("root-2"),
        path("root/../root-2"),
        path("root/leaky"),
        path("absent"),
        "root".into(),
        server.url.clone(),
        "hf://a/b".into(),
    ] {
        assert_problem(submit(&server, &source), 422, "source_not_allowed", &[]);
    }
    assert_problem(submit(&server, &path("root/absent")), 422, "source_unavailable", &["absent"]);
}

fn listing(digest: &str) -> Value {
    json!({"sha": "abc123", "siblings": [
        {"rfilename": "model.safetensors", "size": small().len(), "lfs": {"sha256": digest}},
        {"rfilename": "onnx/model.onnx", "size": 5},
    ]})
}

#[test]
fn a_hub_model_is_pinned_checked_and_fetched_only_from_allowed_hosts() {
    let (storage_port, storage_requests) = mock(|_, head| ranged(head, &small()));
    let (hub_port, hub_requests) = mock(move |path, _| match path.split('?').next().unwrap() {
        "/api/models/org/name/revision/v1" => {
            ("200 OK".into(), listing(&sha256(&small())).to_string().into())
        }
        "/api/models/org/name/revision/main" => {
            ("200 OK".into(), listing(&sha256(b"other")).to_string().into())
        }
        "/org/name/resolve/abc123/model.safetensors" => {
            (format!("302 Found\r\nlocation: http://localhost:{storage_port}/blob"), Vec::new())
        }
        _ => ("404 Not Found".into(), Vec::new()),
    });
    let endpoint = format!("http://127.0.0.1:{hub_port}");
    let flags = [
        "--hf-endpoint",
        &endpoint,
        "--hf-token",
        "hunter2",
        "--hf-redirect-domain",
        "localhost",
        "--workers",
        "0",
    ];
    let mut server = Server::with_flags(&flags[..4]);
    assert_problem(
        submit(&server, "hf://org/name@v1"),
        422,
        "source_unavailable",
        &["localhost", "--hf-redirect-domain"],
    );
    assert!(storage_requests.lock().unwrap().is_empty());

    server.crash_and_restart(&flags);
    let queued = body(server.post("/jobs", &json!({"source": "hf://org/name@v1"})), 202);
    assert_eq!(
        json!([queued["source"], queued["checkpoint_id"]]),
        json!(["hf://org/name@abc123", null])
    );
    server.crash_and_restart(&flags[..6]);
    let job = succeeded(server.read(&format!("/jobs/{}?wait=60", id(&queued))));
    assert_eq!(job["files"], server.run(&small(), &json!({}))["files"]);
    assert_eq!(job["files"], server.run_on(&job["checkpoint_id"], &json!({}))["files"]);
    assert_eq!(field_of_each(&job["warnings"], "code"), ["ignored_files"]);

    assert_eq!(body(submit(&server, "hf://org/name"), 202)["error"]["code"], "digest_mismatch");
    assert_problem(submit(&server, "hf://org/absent"), 422, "source_unavailable", &["404"]);
    assert_problem(
        submit(&server, "hf://org/../../other"),
        422,
        "invalid_option",
        &["hf://org/name@revision"],
    );
    assert!(
        hub_requests
            .lock()
            .unwrap()
            .iter()
            .all(|head| head.contains("bearer hunter2") && !head.contains("onnx"))
    );
    assert!(
        storage_requests.lock().unwrap().iter().all(|head| !head.contains("hunter2"))
            && !server.log().contains("hunter2")
    );
}

#[test]
fn a_mirror_that_lists_no_sizes_is_asked_for_its_tree() {
    let (port, _) = mock(|path, head| {
        let answer = match path.split('?').next().unwrap().rsplit('/').next().unwrap() {
            "main" => json!({"sha": "abc", "siblings": [{"rfilename": "model.safetensors"}]}),
            "more" => json!({"sha": "abc", "siblings": [{"rfilename": "unlisted.safetensors"}]}),
            "abc" => json!([
                {"path": "model.safetensors", "size": small().len(), "lfs": {"oid": sha256(&small())}},
            ]),
            _ => return ranged(head, &small()),
        };
        ("200 OK".into(), answer.to_string().into())
    });
    let server = Server::with_flags(&["--hf-endpoint", &format!("http://127.0.0.1:{port}")]);
    let job = succeeded(body(submit(&server, "hf://org/name"), 202));
    assert_eq!(job["files"], server.run(&small(), &json!({}))["files"]);
    assert_problem(submit(&server, "hf://org/name@more"), 422, "source_unavailable", &["unlisted"]);
}
