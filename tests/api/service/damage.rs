//! Stored bytes that have changed or gone.

use std::path::Path;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::backend::Backend;
use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{Model, sha256, small};
use crate::support::folders::copy_folder;
use crate::support::requests::{open, put};
use crate::support::server::Server;

/// Mostly integers, which are only copied, so that it is large and yet quick.
fn model(seed: u64, bytes: usize) -> Vec<u8> {
    let mut ids = vec![0; bytes];
    SmallRng::seed_from_u64(seed).fill(&mut ids[..]);
    Model::default().random("fc.weight", &[8, 256]).raw("ids", Dtype::U8, &[bytes], ids).file()
}

/// The code with which a job on this checkpoint is refused or fails.
fn failure(server: &Server, checkpoint: &str) -> Value {
    let request = json!({"checkpoint_id": checkpoint, "cache": false});
    let answer: Value = server.post("/jobs?wait=60", &request).json().unwrap();
    answer.get("error").unwrap_or(&answer)["code"].clone()
}

fn is_delivered(server: &Server, path: &str) -> bool {
    let answer = server.request(reqwest::Method::GET, path).send();
    answer.is_ok_and(|answer| answer.status() != 410 && answer.bytes().is_ok())
}

/// Whether `quantd verify` succeeds, and the lines that it prints.
fn verify(server: &Server) -> (bool, Vec<String>) {
    let output = server.backend.command(&["verify"]).output().unwrap();
    let lines = String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect();
    (output.status.success(), lines)
}

#[test]
fn a_flipped_byte_in_any_of_200_inputs_and_results_is_never_delivered() {
    let (server, mut random) = (Server::start(), SmallRng::seed_from_u64(17));
    for round in 0..100 {
        let file =
            model(round, random.random_range(1..if round % 10 == 0 { 6 << 20 } else { 300_000 }));
        let checkpoint = server.upload(&file);
        let job = server.run_on(&json!(checkpoint), &json!({}));
        let (path, result) = (format!("/jobs/{}", id(&job)), server.weights(&job));

        server.backend.flip(&result, random.random_range(0..result.len()));
        let route =
            format!("{path}/{}", ["archive", "files/model.safetensors"][round as usize % 2]);
        assert!(!is_delivered(&server, &route), "{round}");
        assert_problem(server.get(&route), 410, "damaged_data", &["model.safetensors"]);
        server.backend.flip(&file, random.random_range(0..file.len()));
        assert_eq!(failure(&server, &checkpoint), "damaged_data", "{round}");

        assert_eq!(server.delete(&path).status(), 204);
        assert_eq!(server.delete(&format!("/checkpoints/{checkpoint}")).status(), 204);
    }
}

#[test]
fn a_good_upload_gets_a_good_result_and_repairs_the_damaged_copy() {
    let (server, file) = (Server::start(), model(0, 300_000));
    let damaged = open(&server);
    for (index, part) in file.chunks(120_000).enumerate() {
        body(put(&server, &damaged, &format!("model.safetensors?part={}", index + 1), part), 200);
    }
    let path = format!("/checkpoints/{damaged}");
    body(server.post(&format!("{path}/complete"), &json!({})), 200);
    server.backend.flip(&file[120_000..240_000], 70_000);
    let failed = body(server.post("/jobs?wait=60", &json!({"checkpoint_id": damaged})), 202);
    assert_eq!(failed["error"]["code"], "damaged_data");
    assert_eq!(server.read(&path)["damaged_files"], json!(["model.safetensors"]));

    let job = server.run(&file, &json!({"cache": true}));
    assert_eq!((&job["cached"], server.read(&path).get("damaged_files")), (&json!(false), None));
    assert_eq!(server.run_on(&json!(damaged), &json!({}))["files"], job["files"]);
    assert_eq!(server.get(&format!("{path}/files/model.safetensors")).bytes().unwrap(), file);
}

#[test]
fn a_complete_checkpoint_takes_only_a_good_copy_of_a_damaged_file() {
    let server = Server::start();
    let checkpoint = server.upload(&small());
    let send = |bytes: &[u8]| put(&server, &checkpoint, "model.safetensors", bytes);
    assert_problem(send(&small()), 409, "checkpoint_complete", &[]);
    server.backend.damage(&small(), Some(small()[..100].to_vec()));
    assert_eq!(failure(&server, &checkpoint), "damaged_data");
    assert_problem(send(b"another"), 422, "digest_mismatch", &[]);
    body(send(&small()), 200);
    server.run_on(&json!(checkpoint), &json!({}));
    assert_eq!(server.stored_files(), 3);
}

#[test]
fn a_tenant_at_its_quota_can_still_repair_a_file() {
    let file = model(2, 300_000);
    let server = Server::on(Backend::chosen(), &["--max-stored-bytes", "400000"]);
    let checkpoint = server.upload(&file);
    let route = format!("/checkpoints/{checkpoint}/files/model.safetensors");
    server.backend.flip(&file, 200_000);
    assert!(!is_delivered(&server, &route));
    body(put(&server, &checkpoint, "model.safetensors", &file), 200);
    assert_eq!(server.get(&route).bytes().unwrap(), file);
}

#[test]
fn a_missing_result_or_a_damaged_report_leaves_the_cache() {
    let (server, cached) = (Server::start(), json!({"cache": true}));
    let first = server.run(&small(), &cached);
    server.backend.damage(&server.weights(&first), None);
    assert_problem(server.get(&format!("/jobs/{}/archive", id(&first))), 410, "damaged_data", &[]);

    let second = server.run(&small(), &cached);
    let route = format!("/jobs/{}/report", id(&second));
    server.backend.flip(&server.get(&route).bytes().unwrap(), 40);
    for format in ["json", "csv"] {
        assert_problem(
            server.get(&format!("{route}?format={format}")),
            410,
            "damaged_data",
            &["report"],
        );
    }
    let third = server.run(&small(), &cached);
    assert_eq!([&second["cached"], &third["cached"]], [false; 2]);
    assert_eq!(sha256(&server.weights(&third)), first["files"][0]["sha256"]);
}

#[test]
fn a_range_is_checked_and_one_beside_the_damage_is_still_right() {
    let (server, file) = (Server::start(), model(1, 400_000));
    let route = format!("/checkpoints/{}/files/model.safetensors", server.upload(&file));
    let get = |range: &str| {
        server.request(reqwest::Method::GET, &route).header("range", range).send().unwrap()
    };
    server.backend.flip(&file, 300_000);
    assert_eq!(get("bytes=65000-140000").bytes().unwrap(), file[65_000..=140_000]);
    assert_problem(get("bytes=299990-300010"), 410, "damaged_data", &[]);
}

#[test]
fn verify_finds_damage_that_nobody_has_read_and_clears_what_was_restored() {
    let server = Server::start();
    let job = server.run(&small(), &json!({}));
    assert!(verify(&server).0);
    let (checkpoint, mut flipped) = (job["checkpoint_id"].as_str().unwrap(), small());
    flipped[1000] ^= 1;
    server.backend.damage(&small(), Some(flipped.clone()));
    let finding = format!("damaged_file\tdefault\t{checkpoint}\tmodel.safetensors");
    assert_eq!(verify(&server), (false, vec![finding]));
    server.backend.damage(&flipped, Some(small()));
    assert!(verify(&server).0);
    assert_eq!(server.run_on(&job["checkpoint_id"], &json!({}))["files"], job["files"]);
}

#[test]
fn an_earlier_releases_input_is_checked_by_its_digest_and_its_results_are_named() {
    for is_met_by_a_job in [true, false] {
        let backend = Backend::embedded();
        copy_folder(Path::new("tests/fixtures/releases/schema-2/data"), &backend.data_dir());
        let weights = std::fs::read("tests/fixtures/models/qwen2/model.safetensors").unwrap();
        backend.flip(&weights, weights.len() - 999);
        let workers = if is_met_by_a_job { "1" } else { "0" };
        let server = Server::on(backend, &["--abandon-after", "36500d", "--workers", workers]);
        let jobs = server.read("/jobs")["items"].as_array().unwrap().clone();
        let (queued, old) = jobs.split_first().unwrap();
        if is_met_by_a_job {
            assert_eq!(
                server.wait(&format!("/jobs/{}", id(queued)))["error"]["code"],
                "damaged_data"
            );
        }
        let (is_whole, lines) = verify(&server);
        assert!(!is_whole && lines[0].starts_with("damaged_file") && lines.len() == 1, "{lines:?}");
        for job in old {
            assert!(server.log().contains(&id(job)), "the migration does not name the job");
            let job = succeeded(server.read(&format!("/jobs/{}", id(job))));
            assert_eq!(field_of_each(&job["warnings"], "code")[0], "input_damaged");
        }
    }
}
