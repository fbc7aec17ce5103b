//! Checkpoints that are filled request by request.

use reqwest::Method;
use serde_json::json;

use crate::support::backend::Backend;
use crate::support::client::{assert_problem, body};
use crate::support::files::{sha256, small};
use crate::support::folders::{borrowed, sharded, tar_of};
use crate::support::requests::{open, put};
use crate::support::server::Server;

#[test]
fn parts_arrive_in_any_order_across_a_crash_and_are_checked() {
    let (mut server, file) = (Server::start(), small());
    let (checkpoint, parts) = (open(&server), file.chunks(10_001).collect::<Vec<_>>());
    let complete = |server: &Server, digest: &str| {
        server.post(
            &format!("/checkpoints/{checkpoint}/complete"),
            &json!({"sha256": {"m.safetensors": digest}}),
        )
    };
    body(put(&server, &checkpoint, "m.safetensors?part=4", parts[3]), 200);
    body(put(&server, &checkpoint, "m.safetensors?part=1", b"to be replaced"), 200);
    let checked = format!("m.safetensors?part=1&sha256={}", sha256(parts[0]).to_uppercase());
    assert_problem(
        put(&server, &checkpoint, &checked, parts[1]),
        422,
        "digest_mismatch",
        &[&sha256(parts[1])],
    );
    body(put(&server, &checkpoint, &checked, parts[0]), 200);

    server.crash_and_restart(&[]);
    let held = &server.read(&format!("/checkpoints/{checkpoint}"))["parts"];
    assert_eq!(
        json!([held[0]["sha256"], held[1]["part"], held[2]]),
        json!([sha256(parts[0]), 4, null])
    );
    assert_problem(complete(&server, &sha256(&file)), 422, "missing_parts", &["[2, 3]"]);
    assert_problem(
        server.post("/jobs", &json!({"checkpoint_id": checkpoint})),
        409,
        "checkpoint_open",
        &["complete"],
    );
    for number in [3, 2] {
        body(
            put(&server, &checkpoint, &format!("m.safetensors?part={number}"), parts[number - 1]),
            200,
        );
    }
    assert_problem(
        complete(&server, &sha256(b"other")),
        422,
        "digest_mismatch",
        &["m.safetensors"],
    );
    let completed = body(complete(&server, &sha256(&file)), 200);
    assert_eq!(
        completed["files"],
        json!([{"path": "m.safetensors", "bytes": file.len(), "sha256": sha256(&file)}])
    );
    assert_eq!(body(complete(&server, &sha256(&file)), 200), completed);
    assert_problem(complete(&server, &sha256(b"other")), 422, "digest_mismatch", &[]);
    assert_problem(
        put(&server, &checkpoint, "m.safetensors", b"x"),
        409,
        "checkpoint_complete",
        &[],
    );

    assert_eq!(server.stored_files(), 4);
    let across_parts = server
        .request(Method::GET, &format!("/checkpoints/{checkpoint}/files/m.safetensors"))
        .header("range", "bytes=9000-29999");
    assert_eq!(across_parts.send().unwrap().bytes().unwrap(), file[9000..30_000]);
    assert_eq!(
        server.run_on(&json!(checkpoint), &json!({}))["files"],
        server.run(&file, &json!({}))["files"]
    );
}

#[test]
fn only_what_is_missing_has_to_be_sent_again() {
    let (server, folder) = (Server::start(), sharded());
    let checkpoint = open(&server);
    let complete = || {
        server.request(Method::POST, &format!("/checkpoints/{checkpoint}/complete")).send().unwrap()
    };
    assert_problem(complete(), 422, "missing_input", &["PUT"]);
    for (path, bytes) in folder.iter().filter(|(path, _)| path != "a.safetensors") {
        body(put(&server, &checkpoint, path, bytes), 200);
    }
    assert_problem(complete(), 422, "missing_shards", &["a.safetensors"]);
    body(put(&server, &checkpoint, "a.safetensors", &folder[2].1), 200);
    body(put(&server, &checkpoint, "stray.txt", b"x"), 200);
    assert_eq!(server.delete(&format!("/checkpoints/{checkpoint}/files/stray.txt")).status(), 204);
    body(complete(), 200);
    assert_eq!(
        server.run_on(&json!(checkpoint), &json!({}))["files"],
        server.run_folder(&borrowed(&folder), &json!({}))["files"]
    );
}

#[test]
fn an_archive_sent_in_parts_is_unpacked_and_its_parts_freed() {
    let (server, archive) = (Server::start(), tar_of(&sharded()));
    let checkpoint = open(&server);
    for (number, part) in (1..).zip(archive.chunks(7000)) {
        body(put(&server, &checkpoint, &format!("m.tar?part={number}"), part), 200);
    }
    let completed = body(
        server.post(
            &format!("/checkpoints/{checkpoint}/complete"),
            &json!({"sha256": {"m.tar": sha256(&archive)}}),
        ),
        200,
    );
    assert_eq!(
        (completed["tensors"].as_array().unwrap().len(), server.stored_files()),
        (4, sharded().len())
    );
}

#[test]
fn work_that_would_fill_the_disk_is_refused_on_admission() {
    let mut server = Server::on(Backend::embedded(), &[]);
    let (stored, open) = (server.upload(&small()), open(&server));
    server.crash_and_restart(&["--min-free-bytes", &u64::MAX.to_string()]);
    assert_problem(
        put(&server, &open, "m", &small()),
        507,
        "disk_full",
        &[&small().len().to_string()],
    );
    assert_problem(
        server.post("/jobs", &json!({"checkpoint_id": stored})),
        507,
        "disk_full",
        &["0 are free"],
    );
    assert_eq!(
        server.get(&format!("/checkpoints/{stored}/files/model.safetensors")).bytes().unwrap(),
        small()
    );
}

#[test]
fn completing_while_a_part_is_sent_again_never_says_that_the_checkpoint_is_gone() {
    let (server, file) = (Server::start(), crate::support::files::slow());
    let (start, end) = file.split_at(file.len() - 100);
    for round in 0..10 {
        let checkpoint = open(&server);
        body(put(&server, &checkpoint, "m?part=1", start), 200);
        body(put(&server, &checkpoint, "m?part=2", end), 200);
        let complete = || server.post(&format!("/checkpoints/{checkpoint}/complete"), &json!({}));
        let status = std::thread::scope(|scope| {
            let completing = scope.spawn(complete);
            std::thread::sleep(std::time::Duration::from_millis(round));
            put(&server, &checkpoint, "m?part=2", end);
            completing.join().unwrap().status().as_u16()
        });
        assert!([200, 409].contains(&status), "{status}");
        assert_eq!(body(complete(), 200)["files"][0]["sha256"], sha256(&file));
    }
}
