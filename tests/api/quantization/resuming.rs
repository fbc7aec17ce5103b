//! A calibration that is stopped goes on from its last finished layers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::backend::{Backend, quantd};
use crate::support::client::{body, id, succeeded};
use crate::support::files::Model;
use crate::support::process::eventually;
use crate::support::requests::stored_bytes;
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, merged};

const LAYERS: u64 = 24;

/// The Llama fixture, with its first layer over and over.
fn deep() -> Tiny {
    let mut tiny = Tiny::new("llama").with("config.json", json!({"num_hidden_layers": LAYERS}));
    let mut model = Model::default();
    for (name, tensor) in SafeTensors::deserialize(&tiny.0["model.safetensors"]).unwrap().tensors()
    {
        let copies = match name.strip_prefix("model.layers.0.") {
            Some(rest) => (0..LAYERS).map(|layer| format!("model.layers.{layer}.{rest}")).collect(),
            None if name.starts_with("model.layers.") => Vec::new(),
            None => vec![name],
        };
        for name in copies {
            model = model.raw(&name, tensor.dtype(), tensor.shape(), tensor.data().to_vec());
        }
    }
    tiny.0.insert("model.safetensors", model.file());
    tiny
}

fn options(changes: Value) -> Value {
    calibrated(merged(
        json!({"scheme": "nvfp4", "calibration": "builtin", "cache": false}),
        changes,
    ))
}

fn submit(server: &Server, checkpoint: &Value, options: &Value) -> String {
    let request = merged(options.clone(), json!({"checkpoint_id": checkpoint}));
    format!("/jobs/{}", id(&body(server.post("/jobs", &request), 202)))
}

/// How many layers were finished at each save of the running processes.
fn saves(server: &Server) -> Vec<u64> {
    let layers = |line: &str| line.split_once("saved the finished layers layers=")?.1.parse().ok();
    server.log().lines().filter_map(layers).collect()
}

fn wait_for_save(server: &Server, layers: u64) -> u64 {
    eventually("a save", || saves(server).pop().filter(|&saved| saved >= layers))
}

#[test]
fn a_job_that_is_killed_three_times_goes_on_and_gives_the_same_bytes() {
    let mut server = Server::start();
    let (checkpoint, options) = (deep().upload(&server), options(json!({})));
    let undisturbed = server.run_on(&checkpoint, &options);
    let after_one = stored_bytes(&server);
    let files = server.stored_files();

    server.crash_and_restart(&[]);
    let job = submit(&server, &checkpoint, &options);
    let mut saved = 0;
    for _ in 0..3 {
        saved = wait_for_save(&server, saved + 2);
        server.crash_and_restart(&[]);
    }
    let resumed = succeeded(server.wait(&job));
    assert_eq!(resumed["attempt"], 4);
    assert_eq!(resumed["files"], undisturbed["files"]);
    assert_eq!(resumed["summary"], undisturbed["summary"]);
    assert!(server.report(&resumed)["calibration"]["resumed_layers"].as_u64().unwrap() >= saved);
    // The result's files, and its report.
    server.wait_for_files(files + resumed["files"].as_array().unwrap().len() + 1);
    server.delete(&job);
    assert_eq!(stored_bytes(&server), after_one);
}

#[test]
fn damaged_saves_are_dropped_and_the_job_starts_again() {
    let mut server = Server::on(Backend::embedded(), &[]);
    let (checkpoint, options) = (deep().upload(&server), options(json!({})));
    let undisturbed = server.run_on(&checkpoint, &options);
    let folder = server.backend.data_dir().join("blobs");
    let blobs =
        || Vec::from_iter(std::fs::read_dir(&folder).unwrap().map(|blob| blob.unwrap().path()));
    let before = blobs();
    server.crash_and_restart(&[]);
    let job = submit(&server, &checkpoint, &options);
    wait_for_save(&server, 2);
    server.crash_and_restart(&["--workers", "0"]);
    for save in blobs().into_iter().filter(|blob| !before.contains(blob)) {
        let mut bytes = std::fs::read(&save).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(save, bytes).unwrap();
    }
    server.crash_and_restart(&[]);
    assert_eq!(succeeded(server.wait(&job))["files"], undisturbed["files"]);
    assert!(server.log().contains("stored bytes are damaged"));
}

#[test]
fn saved_layers_count_against_the_quota_and_go_with_a_cancelled_job() {
    let server = Server::start();
    let checkpoint = deep().upload(&server);
    let (bytes, files) = (stored_bytes(&server), server.stored_files());
    let job = submit(&server, &checkpoint, &options(json!({"calibration_tokens": 1024})));
    wait_for_save(&server, 1);
    assert!(stored_bytes(&server) > bytes);
    body(server.post(&format!("{job}/cancel"), &json!({})), 200);
    server.wait_for_files(files);
    server.delete(&job);
    assert_eq!(stored_bytes(&server), bytes);
}

#[test]
fn a_job_whose_quota_has_no_room_for_saves_still_succeeds() {
    let server = Server::on(Backend::embedded(), &[]);
    let (tiny, options) = (Tiny::new("llama"), options(json!({"calibration_tokens": 2048})));
    let checkpoint = tiny.upload(&server);
    let quota = (2 * stored_bytes(&server)).to_string();
    server.backend.keys(&["quota", "default", "--max-stored-bytes", &quota]);
    server.run_on(&checkpoint, &options);
    assert!(server.log().contains("cannot save the finished layers"));
}

/// `quantd quantize --resume`, in a folder that holds the model.
struct Local(TempDir);

impl Local {
    fn command(&self, output: &str) -> std::process::Command {
        let mut command = quantd();
        command.current_dir(self.0.path()).args(["quantize", "model", "--json", "-o", output]);
        command
            .args(["--device", "cpu", "--scheme", "int4", "--effort", "best", "--resume", "kept"]);
        command.args([
            "--calibration",
            "builtin",
            "--calibration-tokens",
            "256",
            "--sequence-length",
            "16",
        ]);
        command
    }

    fn finish(&self, output: &str) -> Value {
        let ended = self.command(output).output().unwrap();
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
        assert!(entries(&self.0.path().join("kept")).is_empty());
        serde_json::from_slice(&ended.stdout).unwrap()
    }

    /// Returns a file of finished layers.
    fn kill_after_a_layer(&self) -> PathBuf {
        let mut child = self.command("killed").stdout(Stdio::null()).spawn().unwrap();
        let saved = eventually("two saves", || {
            let files = entries(entries(&self.0.path().join("kept")).first()?);
            let is_layers = |file: &PathBuf| file.to_string_lossy().contains("/layers-");
            let mut layers = Vec::from_iter(files.into_iter().filter(is_layers));
            layers.sort_by_key(|file| file.metadata().unwrap().modified().unwrap());
            (layers.len() > 2).then(|| layers.remove(0))
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        saved
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_command_line_resumes_when_asked_and_starts_afresh_after_damage() {
    let local = Local(TempDir::new().unwrap());
    fs::create_dir(local.0.path().join("model")).unwrap();
    for (name, bytes) in deep().0 {
        fs::write(local.0.path().join("model").join(name), bytes).unwrap();
    }
    local.kill_after_a_layer();
    let resumed = local.finish("resumed");
    assert!(resumed["calibration"]["resumed_layers"].as_u64().unwrap() > 0);

    let damaged = local.kill_after_a_layer();
    let mut bytes = fs::read(&damaged).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(damaged, bytes).unwrap();
    let afresh = local.finish("afresh");
    assert_eq!(afresh["calibration"]["resumed_layers"], Value::Null);
    assert_eq!(resumed["files"], afresh["files"]);
}
