//! Several replicas and workers on PostgreSQL, NATS and S3.

use reqwest::Method;
use safetensors::Dtype;
use serde_json::json;

use crate::support::backend::{Backend, refusal};
use crate::support::client::{Client, body, id, succeeded};
use crate::support::files::{Model, gaussian, sha256, slow, small};
use crate::support::process::{Process, eventually};
use crate::support::requests::events;
use crate::support::server::Server;

fn replica(backend: &Backend) -> (Process, Client) {
    let process = Process::start(&mut backend.command(&["serve", "--workers", "0"]));
    let client = Client::new(&process.url);
    (process, client)
}

fn worker(backend: &Backend) -> Process {
    Process::start(&mut backend.command(&["worker"]))
}

#[test]
#[ignore = "needs PostgreSQL, NATS and S3"]
fn any_replica_serves_any_part_wait_stream_or_cancel() {
    let backend = Backend::cluster();
    let ((_a, a), (_b, b), _worker) = (replica(&backend), replica(&backend), worker(&backend));
    let (file, open) = (slow(), id(&body(a.post("/checkpoints", &json!({})), 201)));
    for (index, part) in file.chunks(file.len() / 3).enumerate() {
        let path = format!("/checkpoints/{open}/files/m?part={}", index + 1);
        body(
            [&a, &b][index % 2].request(Method::PUT, &path).body(part.to_vec()).send().unwrap(),
            200,
        );
    }
    body(
        b.post(&format!("/checkpoints/{open}/complete"), &json!({"sha256": {"m": sha256(&file)}})),
        200,
    );
    let submit = || {
        format!(
            "/jobs/{}",
            id(&body(a.post("/jobs", &json!({"checkpoint_id": open, "scheme": "nvfp4"})), 202))
        )
    };

    let cancelled = submit();
    b.wait_until_running(&cancelled, 1);
    b.post(&format!("{cancelled}/cancel"), &json!({}));
    assert_eq!(a.wait(&cancelled)["state"], "cancelled");
    let job = submit();
    assert_eq!(events(&b, &job).pop().unwrap().1, succeeded(a.wait(&job)));
    assert_eq!(backend.stored_files(), file.chunks(file.len() / 3).count() + 2);
    assert!(!backend.data_dir().exists(), "no process needs a data directory");
}

#[test]
#[ignore = "needs PostgreSQL, NATS and S3"]
fn a_worker_that_was_frozen_past_its_lease_cannot_publish() {
    let backend = Backend::cluster();
    let ((_replica, client), frozen) = (replica(&backend), worker(&backend));
    let path = client.submit(&slow(), &json!({"scheme": "nvfp4"}));
    client.wait_until_running(&path, 1);
    frozen.signal("STOP");
    let _other = worker(&backend);
    let job = succeeded(client.wait(&path));
    let workers = || client.read("/workers")["items"].as_array().unwrap().len();
    assert_eq!((&job["attempt"], workers()), (&json!(2), 1));

    frozen.signal("CONT");
    let has_ended =
        || ["job stopped", "job superseded"].iter().any(|end| frozen.log().contains(end));
    eventually("the stale attempt to end", || (has_ended() && workers() == 2).then_some(()));
    eventually("its files to go", || (backend.stored_files() == 3).then_some(()));
    assert_eq!(
        (client.read(&path), json!(sha256(&client.weights(&job)))),
        (job.clone(), job["files"][0]["sha256"].clone())
    );
}

#[test]
#[ignore = "needs PostgreSQL, NATS and S3"]
fn files_of_many_blocks_and_parts_come_out_as_from_a_local_disk() {
    let values = gaussian("large", 4099).repeat(1100);
    let model = ["b", "a"].iter().fold(Model::default(), |model, name| {
        model.floats(name, Dtype::F32, &[1100, 4099], &values)
    });
    let (file, options) = (model.file(), json!({"scheme": "f32"}));
    let [local, remote] = [Backend::embedded(), Backend::cluster()].map(|backend| {
        let server = Server::on(backend, &[]);
        sha256(&server.weights(&server.run(&file, &options)))
    });
    assert_eq!(local, remote);
}

#[test]
#[ignore = "needs PostgreSQL, NATS and S3"]
fn one_process_can_take_postgresql_or_s3_alone_and_a_cluster_needs_no_queue() {
    for left_out in [&["DATABASE", "QUEUE"][..], &["STORE", "QUEUE"], &["QUEUE"]] {
        let backend = Backend::cluster();
        let mut command = backend.command(&["serve"]);
        left_out.iter().for_each(|name| _ = command.env_remove(format!("QUANTD_{name}_URL")));
        let process = Process::start(&mut command);
        let job = Client::new(&process.url).run(&small(), &json!({}));
        drop(process);
        let process = Process::start(&mut command);
        assert_eq!(job["files"][0]["sha256"], sha256(&Client::new(&process.url).weights(&job)));
    }
}

#[test]
#[ignore = "needs PostgreSQL, NATS and S3"]
fn another_databases_store_or_stream_is_refused() {
    let server = Server::on(Backend::cluster(), &[]);
    server.upload(&small());
    let taken = server.backend.command(&[]);
    for (name, words) in
        [("QUANTD_STORE_URL", "do not belong together"), ("QUANTD_QUEUE_URL", "another database")]
    {
        let (_, url) = taken.get_envs().find(|(key, _)| *key == name).unwrap();
        assert!(
            refusal(Backend::cluster().command(&["worker"]).env(name, url.unwrap()))
                .contains(words)
        );
    }
    assert_eq!(server.stored_files(), 1);
}
