//! One ONNX file as a source, in a directory and on a mock Hub on loopback.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, succeeded};
use crate::support::files::small;
use crate::support::hub::{mock, ranged};
use crate::support::onnx::perceptron;
use crate::support::requests::submit;
use crate::support::server::Server;

/// Returns the paths of the files that a job on the source has fetched.
fn fetched(server: &Server, source: &str) -> (Value, String) {
    let job = succeeded(body(submit(server, source), 202));
    let input = server.read(&format!("/checkpoints/{}", job["checkpoint_id"].as_str().unwrap()));
    (job, field_of_each(&input["files"], "path").join(" "))
}

#[test]
fn a_file_brings_the_data_that_it_names_and_only_from_its_own_folder() {
    let root = tempfile::tempdir().unwrap();
    let path = |relative: &str| format!("{}/{relative}", root.path().display());
    let (whole, data) = perceptron(None);
    for folder in ["m/parts", "other"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    for (name, bytes) in
        [("m/parts/w", &data), ("other/w", &data), ("m/model.safetensors", &small())]
    {
        fs::write(path(name), bytes).unwrap();
    }
    symlink(path("other/w"), path("m/file-link")).unwrap();
    symlink(path("other"), path("m/folder-link")).unwrap();
    symlink("parts/w", path("m/inner-link")).unwrap();
    let server = Server::with_flags(&["--source-root", &path("")]);
    let naming = |location: &str| {
        fs::write(path("m/model.onnx"), perceptron(Some(location)).0).unwrap();
        path("m/model.onnx")
    };

    let expected = server.run_folder(&[("model.onnx", &whole)], &json!({}));
    let (job, files) = fetched(&server, &naming("./parts/w"));
    assert_eq!((&job["files"], &files[..]), (&expected["files"], "model.onnx parts/w"));
    assert_eq!(fetched(&server, &naming("inner-link")).1, "inner-link model.onnx");
    for (location, code) in [
        ("../other/w", "invalid_header"),
        (&path("other/w"), "invalid_header"),
        ("file-link", "source_not_allowed"),
        ("folder-link/w", "source_not_allowed"),
        ("absent", "missing_shards"),
        ("parts", "missing_shards"),
    ] {
        assert_problem(submit(&server, &naming(location)), 422, code, &[]);
    }

    fs::remove_file(path("m/folder-link")).unwrap();
    for route in ["/jobs", "/plans"] {
        let both = server.post(route, &json!({"source": path("m/"), "runtime": "onnxruntime"}));
        assert_problem(both, 422, "invalid_option", &[&format!("`{}`", path("m/model.onnx"))]);
    }
}

#[test]
fn a_repository_gives_its_main_graph_or_the_one_that_is_named() {
    let (model, data) = perceptron(Some("model.onnx_data"));
    let files = [
        ("config.json", b"{}".to_vec()),
        ("onnx/model.onnx", model),
        ("onnx/model.onnx_data", data),
        ("onnx/model_fp16.onnx", b"never read".to_vec()),
        ("model.safetensors", small()),
    ];
    let (port, requests) = mock(move |path, head| {
        if let Some((_, wanted)) = path.split_once("/resolve/abc/") {
            return ranged(head, &files.iter().find(|file| file.0 == wanted).unwrap().1);
        }
        let listed = files.iter().take(if path.contains("/both/") { 5 } else { 4 });
        let siblings = listed.map(|(name, bytes)| json!({"rfilename": name, "size": bytes.len()}));
        let answer = json!({"sha": "abc", "siblings": Vec::from_iter(siblings)});
        ("200 OK".into(), answer.to_string().into())
    });
    let server = Server::with_flags(&["--hf-endpoint", &format!("http://127.0.0.1:{port}")]);
    let (whole, files) = fetched(&server, "org/graphs");
    assert_eq!(files, "config.json onnx/model.onnx onnx/model.onnx_data");

    let both =
        server.post("/jobs", &json!({"source": "hf://org/both@v1", "runtime": "onnxruntime"}));
    let advised = "hf://org/both/onnx/model.onnx@v1";
    assert_problem(both, 422, "invalid_option", &[advised]);
    let (job, files) = fetched(&server, advised);
    assert_eq!((&files[..], &job["files"][0]), ("model.onnx model.onnx_data", &whole["files"][0]));
    assert_eq!([&job["name"], &job["source"]], ["both", "hf://org/both@abc/onnx/model.onnx"]);
    assert_problem(submit(&server, "hf://org/both/m.onnx"), 422, "source_unavailable", &["m.onnx"]);
    assert!(requests.lock().unwrap().iter().all(|head| !head.contains("fp16")));
}
