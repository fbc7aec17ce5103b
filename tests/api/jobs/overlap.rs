//! Jobs that start before their upload ends, and files that are fetched before their job ends.

use std::fs;
use std::process::{Child, Command, Stdio};

use reqwest::Method;
use reqwest::blocking::Response;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::client::{Client, assert_problem, body, id, succeeded};
use crate::support::files::{Model, sha256, small};
use crate::support::folders::{Folder, borrowed};
use crate::support::gate::Gate;
use crate::support::home::Home;
use crate::support::process::eventually;
use crate::support::server::Server;
use crate::support::tiny::{Tiny, merged};

const SHARDS: usize = 4;
/// A first part holds a header, and no whole tensor.
const FIRST_BYTES: usize = 4096;
/// With this, only the event that a test is about can end an early attempt.
const PATIENT: [&str; 2] = ["--stall-timeout", "1h"];

/// Integers are only copied, so the table makes a large file at little cost.
fn shard(index: usize, rows: usize, fill: u8) -> Vec<u8> {
    let model = Model::default().random(&format!("fc{index}.weight"), &[32, 256]);
    model.raw(&format!("table{index}"), Dtype::U8, &[rows, 1000], vec![fill; rows * 1000]).file()
}

/// The last shard is the smallest, and so the last that a job would write.
fn folder() -> Folder {
    let path = |index: usize| format!("model-0000{}-of-0000{SHARDS}.safetensors", index + 1);
    (0..SHARDS).map(|index| (path(index), shard(index, 1200 - index, 7))).collect()
}

/// NVFP4 reads each tensor twice, the first time for its global scale.
fn options() -> Value {
    json!({"scheme": "nvfp4", "effort": "fast"})
}

/// An open checkpoint, which has the first part of each file.
struct Upload {
    client: Client,
    id: String,
    files: Folder,
}

impl Upload {
    fn begin(client: &Client, files: Folder) -> Self {
        let id = id(&body(client.post("/checkpoints", &json!({})), 201));
        let upload = Self { client: client.clone(), id, files };
        for (path, bytes) in &upload.files {
            upload.put(path, 1, &bytes[..FIRST_BYTES.min(bytes.len())]);
        }
        upload
    }

    fn put(&self, path: &str, part: u32, bytes: &[u8]) {
        let route = format!("/checkpoints/{}/files/{path}?part={part}", self.id);
        body(self.client.request(Method::PUT, &route).body(bytes.to_vec()).send().unwrap(), 200);
    }

    fn send_rest(&self, files: impl IntoIterator<Item = usize>) {
        for (path, bytes) in files.into_iter().map(|index| &self.files[index]) {
            self.put(path, 2, &bytes[FIRST_BYTES..]);
        }
    }

    fn complete(&self, digests: Value) -> Response {
        self.client.post(&format!("/checkpoints/{}/complete", self.id), &json!({"sha256": digests}))
    }

    fn lengths(&self) -> Value {
        Value::from_iter(self.files.iter().map(|(path, bytes)| (path.clone(), bytes.len())))
    }

    fn submit(&self, changes: Value) -> Response {
        let request = json!({"checkpoint_id": self.id, "lengths": self.lengths()});
        self.client.post("/jobs", &merged(merged(request, options()), changes))
    }

    /// Returns the path of a job that has finished the last shard, and waits for the others.
    fn start_job(&self) -> String {
        let job = format!("/jobs/{}", id(&body(self.submit(json!({})), 202)));
        self.send_rest([SHARDS - 1]);
        self.wait_for_finished(&job, 1);
        job
    }

    fn wait_for_finished(&self, job: &str, count: usize) -> Value {
        eventually("files to be finished", || {
            let items = self.client.read(&format!("{job}/finished-files"))["items"].take();
            (items.as_array().unwrap().len() == count).then_some(items)
        })
    }

    fn wait_until_handed_back(&self, job: &str) {
        let is_back = |job: Value| job["state"] == "queued" && job["attempt"] == 1;
        eventually("the job to be queued again", || is_back(self.client.read(job)).then_some(()));
    }

    /// Completes the checkpoint. The job has to give at this attempt what it would after a whole upload.
    #[track_caller]
    fn assert_ends_as_usual(&self, job: &str, attempt: u64) -> Value {
        body(self.complete(json!({})), 200);
        let job = succeeded(self.client.wait(job));
        let usual = self.client.run_folder(&borrowed(&self.files), &options());
        assert_eq!((&job["files"], &job["attempt"]), (&usual["files"], &json!(attempt)));
        assert_eq!(self.client.report(&job)["tensors"], self.client.report(&usual)["tensors"]);
        job
    }
}

#[test]
fn a_file_is_made_and_fetched_while_the_other_shards_are_still_on_their_way() {
    let server = Server::with_flags(&PATIENT);
    let upload = Upload::begin(&server, folder());
    let job = upload.start_job();
    let first = server.read(&format!("{job}/finished-files?wait=300"))["items"][0].take();
    let fetch = |route: &str, path: &str| server.get(&format!("{job}/{route}/{path}"));
    let (path, other) = (&upload.files[SHARDS - 1].0, &upload.files[0].0);
    assert_eq!(sha256(&fetch("finished-files", path).bytes().unwrap()), first["sha256"]);
    assert_problem(fetch("finished-files", other), 409, "job_not_finished", &[]);
    assert_problem(fetch("files", path), 409, "job_not_finished", &[]);

    // A part after a gap has no place in its file yet.
    let (middle, end) = upload.files[0].1[FIRST_BYTES..].split_at(600_000);
    upload.put(other, 3, end);
    upload.send_rest([1]);
    let listed = server.read(&format!("{job}/finished-files?known=1&wait=300"));
    assert_eq!(listed["items"][0]["path"], upload.files[1].0);
    upload.put(other, 2, middle);
    upload.send_rest([2]);
    let all = upload.wait_for_finished(&job, SHARDS);
    assert_eq!(server.read(&job)["state"], "running");

    let done = upload.assert_ends_as_usual(&job, 1);
    assert_eq!(done["files"].as_array().unwrap()[..SHARDS], all.as_array().unwrap()[..]);
    assert_eq!(sha256(&fetch("finished-files", path).bytes().unwrap()), first["sha256"]);
    assert_eq!(server.read(&format!("{job}/finished-files?wait=300"))["items"], json!([]));
    assert_eq!(body(upload.submit(json!({})), 202)["cached"], true);
}

#[test]
fn an_early_job_reuses_a_stored_result_once_its_files_are_known() {
    let server = Server::with_flags(&PATIENT);
    let earlier = server.run_folder(&borrowed(&folder()), &options());
    let upload = Upload::begin(&server, folder());
    let before = server.stored_files();
    let job = upload.start_job();
    upload.send_rest(0..SHARDS - 1);
    body(upload.complete(json!({})), 200);
    let job = succeeded(server.wait(&job));
    assert_eq!(job["output_checkpoint_id"], earlier["output_checkpoint_id"]);
    server.wait_for_files(before + SHARDS);
}

#[test]
fn a_part_that_is_replaced_after_it_was_read_leaves_no_trace_in_the_result() {
    let server = Server::with_flags(&PATIENT);
    let mut upload = Upload::begin(&server, folder());
    let job = upload.start_job();
    upload.send_rest(0..SHARDS - 1);
    let stale = upload.wait_for_finished(&job, SHARDS);

    upload.files[0].1 = shard(0, 1200, 8);
    let digests = json!({&upload.files[0].0: sha256(&upload.files[0].1)});
    assert_problem(upload.complete(digests), 422, "digest_mismatch", &[]);
    assert_eq!(server.read(&job)["state"], "running");
    upload.send_rest([0]);
    assert_ne!(upload.assert_ends_as_usual(&job, 2)["files"][0], stale[0]);
}

#[test]
fn only_the_complete_checkpoint_can_fail_a_job() {
    let server = Server::with_flags(&PATIENT);
    for is_mended in [true, false] {
        let upload = Upload::begin(&server, folder());
        let job = format!("/jobs/{}", id(&body(upload.submit(json!({"cache": false})), 202)));
        let (path, bytes) = &upload.files[0];
        upload.put(path, 2, &vec![0xff; bytes.len() - FIRST_BYTES]);
        upload.wait_until_handed_back(&job);
        upload.send_rest(usize::from(!is_mended)..SHARDS);
        if is_mended {
            upload.assert_ends_as_usual(&job, 2);
        } else {
            body(upload.complete(json!({})), 200);
            assert_eq!(server.wait(&job)["error"]["code"], "non_finite_weights");
        }
    }
}

#[test]
fn a_checkpoint_that_ends_with_other_files_than_were_declared_fails_the_job() {
    let server = Server::with_flags(&PATIENT);
    let upload = Upload::begin(&server, folder());
    let job = upload.start_job();
    upload.send_rest(0..SHARDS - 1);
    upload.put("notes.txt", 1, b"late");
    body(upload.complete(json!({})), 200);
    let error = server.wait(&job)["error"].take();
    assert!(
        error["code"] == "invalid_option" && error.to_string().contains("notes.txt"),
        "{error}"
    );
    assert_problem(upload.submit(json!({})), 422, "invalid_option", &["lengths", "notes.txt"]);
}

#[test]
fn a_stalled_upload_frees_the_worker_and_an_abandoned_one_fails_the_job() {
    let mut server = Server::with_flags(&["--stall-timeout", "1s"]);
    let upload = Upload::begin(&server, folder());
    let job = format!("/jobs/{}", id(&body(upload.submit(json!({})), 202)));
    upload.wait_until_handed_back(&job);
    server.run(&small(), &json!({}));
    assert_eq!(server.read(&job)["attempt"], 1);

    server.crash_and_restart(&["--abandon-after", "1s"]);
    let error = server.wait(&job)["error"].take();
    assert!(error["code"] == "missing_input" && error.to_string().contains(&upload.id), "{error}");
    assert_problem(server.get(&format!("/checkpoints/{}", upload.id)), 404, "not_found", &[]);
}

#[test]
fn an_early_job_gives_way_to_another_tenant_and_shows_it_nothing() {
    let server = Server::with_flags(&PATIENT);
    let (owner, other) = (server.tenant("owner"), server.tenant("other"));
    let upload = Upload::begin(&owner, folder());
    let job = upload.start_job();
    let file = format!("{job}/finished-files/{}", upload.files[SHARDS - 1].0);
    assert_problem(other.get(&file), 404, "not_found", &[]);
    let request = json!({"checkpoint_id": upload.id, "lengths": upload.lengths()});
    assert_problem(other.post("/jobs", &request), 404, "not_found", &[]);

    other.run(&small(), &json!({}));
    assert_problem(owner.get(&file), 409, "job_not_finished", &["queued"]);
    upload.send_rest(0..SHARDS - 1);
    upload.assert_ends_as_usual(&job, 2);
}

#[test]
fn cancelling_a_job_that_waits_for_bytes_removes_what_it_has_written() {
    let server = Server::with_flags(&PATIENT);
    let upload = Upload::begin(&server, folder());
    let job = upload.start_job();
    assert_eq!(body(server.post(&format!("{job}/cancel"), &json!({})), 200)["state"], "cancelled");
    server.wait_for_files(SHARDS + 1);
    assert_eq!(server.read(&format!("{job}/finished-files"))["items"], json!([]));
    assert_eq!(server.delete(&format!("/checkpoints/{}", upload.id)).status(), 204);
}

#[test]
fn an_early_job_survives_a_crash() {
    let mut server = Server::with_flags(&PATIENT);
    let mut upload = Upload::begin(&server, folder());
    let job = upload.start_job();
    server.crash_and_restart(&PATIENT);
    upload.client = Client::new(&server.url);
    upload.wait_until_handed_back(&job);
    assert_eq!(server.read(&format!("{job}/finished-files"))["items"], json!([]));
    upload.send_rest(0..SHARDS - 1);
    upload.assert_ends_as_usual(&job, 2);
}

#[test]
fn an_open_checkpoint_has_the_plan_of_the_complete_one() {
    let server = Server::start();
    let upload = Upload::begin(&server, folder());
    let request = merged(options(), json!({"checkpoint_id": upload.id}));
    let early =
        server.post("/plans", &merged(request.clone(), json!({"lengths": upload.lengths()})));
    upload.send_rest(0..SHARDS);
    body(upload.complete(json!({})), 200);
    assert_eq!(body(early, 200), body(server.post("/plans", &request), 200));
}

#[test]
fn what_cannot_start_early_is_refused_at_once() {
    let server = Server::start();
    let upload = Upload::begin(&server, folder());
    let (first, size) = (&upload.files[0].0, upload.files[0].1.len());
    let with =
        |path: &str, size: u64| json!({"lengths": merged(upload.lengths(), json!({path: size}))});
    for (changes, status, code, word) in [
        (json!({"lengths": {}}), 422, "invalid_option", "no size"),
        (json!({"lengths": [1]}), 422, "invalid_option", "JSON object"),
        (with(first, 5), 422, "invalid_option", "5 bytes"),
        (with(first, size as u64 - 1), 422, "truncated_file", first),
        (with(first, 1 << 52), 413, "too_large", "limit"),
        (with("more.safetensors", 9), 409, "checkpoint_open", "the first part"),
        (with("config.json", 9), 409, "checkpoint_open", "all of `config.json`"),
        (json!({"target_bytes": 1 << 30}), 409, "checkpoint_open", "fits a size"),
        (json!({"adapter_id": upload.id}), 409, "checkpoint_open", "adapter"),
        (json!({"checkpoint_id": null, "source": "/m"}), 422, "invalid_option", "checkpoint_id"),
    ] {
        assert_problem(upload.submit(changes), status, code, &[word]);
    }

    let files = Tiny::new("qwen2").0.into_iter().map(|(path, bytes)| (path.to_owned(), bytes));
    let tiny = Upload::begin(&server, files.collect());
    tiny.files.iter().for_each(|(path, bytes)| tiny.put(path, 1, bytes));
    let evaluated = tiny.submit(json!({"scheme": "int8", "evaluate": true}));
    assert_problem(evaluated, 409, "checkpoint_open", &["runs the model"]);
    assert_eq!(server.read("/jobs")["items"], json!([]));
}

#[test]
fn the_bytes_that_are_still_to_come_count_against_the_quota() {
    let input: usize = folder().iter().map(|(_, bytes)| bytes.len()).sum();
    let server = Server::with_flags(&["--max-stored-bytes", &(input * 3 / 2).to_string()]);
    assert_problem(Upload::begin(&server, folder()).submit(json!({})), 413, "storage_quota", &[]);
}

/// Starts the command line on a model of several parts, with a gate before the requests that have the
/// `marker`.
fn quantize(home: &Home, server: &Server, marker: &'static str, output: &str) -> (Child, Gate) {
    home.write("large/model-00001-of-00002.safetensors", &shard(0, 34_000, 7));
    home.write("large/model-00002-of-00002.safetensors", &shard(1, 1100, 7));
    let gate = Gate::before(&server.url, marker);
    let mut command = home.command(&["quantize", "large", "-o", output, "--server", &gate.url]);
    (command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), gate)
}

fn press_ctrl_c(child: &Child) {
    let kill = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Starts the command line on a model whose upload cannot be completed until the gate is opened. Returns
/// once it has fetched both files of the result.
fn quantize_behind_gate(home: &Home, server: &Server) -> (Child, Gate, Value) {
    let (child, gate) = quantize(home, server, "/complete ", "out");
    let job = eventually("the job", || server.read("/jobs")["items"].get(0).cloned());
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    eventually("both files to be fetched", || {
        let copies = entries(home.0.path().to_owned()).flat_map(entries).flat_map(entries);
        let sizes = Vec::from_iter(copies.filter_map(|copy| Some(copy.metadata().ok()?.len())));
        let listed = server.read(&format!("/jobs/{}/finished-files", id(&job)));
        let is_here =
            |index: usize| sizes.iter().any(|&size| listed["items"][index]["bytes"] == size);
        (is_here(0) && is_here(1)).then_some(())
    });
    (child, gate, job)
}

#[test]
fn the_command_line_keeps_the_early_files_that_the_result_has_and_no_others() {
    let (home, server) = (Home::new(), Server::with_flags(&PATIENT));
    let (mut child, gate, job) = quantize_behind_gate(&home, &server);
    let id_of_input = job["checkpoint_id"].as_str().unwrap().to_owned();
    let upload = Upload { client: server.clone(), id: id_of_input, files: Vec::new() };
    upload.put("model-00002-of-00002.safetensors", 1, &shard(1, 1100, 8));
    gate.open();
    assert!(child.wait().unwrap().success());

    home.assert_holds("out", &server.read(&format!("/jobs/{}", id(&job)))["files"]);
    let second = home.read("out/model-00002-of-00002.safetensors");
    assert_eq!(SafeTensors::deserialize(&second).unwrap().tensor("table1").unwrap().data()[0], 8);
    assert!(!server.log().contains(&format!("{}/files/model-00001", id(&job))));
    assert_eq!(home.entries(), 4, "nothing temporary is left");
}

#[test]
fn ctrl_c_during_the_upload_cancels_the_early_job() {
    let (home, server) = (Home::new(), Server::with_flags(&PATIENT));
    let (mut child, _gate, job) = quantize_behind_gate(&home, &server);
    press_ctrl_c(&child);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(server.read(&format!("/jobs/{}", id(&job)))["state"], "cancelled");
    assert_eq!(home.entries(), 3, "nothing temporary is left");
}

#[test]
fn ctrl_c_cancels_an_early_job_whose_answer_is_still_on_its_way() {
    let (home, server) = (Home::new(), Server::with_flags(&["--workers", "0"]));
    let (mut child, gate) = quantize(&home, &server, "POST /jobs ", "out");
    gate.wait_for_request();
    press_ctrl_c(&child);
    gate.open();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(server.read("/jobs")["items"][0]["state"], "cancelled");
}

#[test]
fn a_command_that_is_killed_during_its_upload_leaves_no_job_that_could_publish() {
    let home = Home::new();
    let root = home.0.path().to_str().unwrap();
    let server = Server::with_flags(&["--destination-root", root]);
    let (mut child, gate) = quantize(&home, &server, "/complete ", &format!("file://{root}/out"));
    gate.wait_for_request();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(server.read("/jobs")["items"], json!([]));
}
