//! Many requests at once, each inside every limit.

use std::io::Write;
use std::net::TcpStream;

use flate2::write::GzEncoder;
use serde_json::json;

use crate::support::backend::Backend;
use crate::support::client::{assert_problem, body, field_of_each};
use crate::support::destinations::{assert_holds, serve};
use crate::support::files::{Model, small};
use crate::support::folders::tar_of;
use crate::support::process::eventually;
use crate::support::server::Server;

const LEAST_MEMORY: [&str; 2] = ["--max-memory-bytes", "16777216"];

#[test]
fn seven_hundred_archives_at_once_are_all_answered() {
    let server = Server::on(Backend::embedded(), &[]);
    let model = Model::default().random("w", &[8, 64]).file();
    let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(&tar_of(&vec![("model.safetensors".into(), model)])).unwrap();
    let archive = packer.finish().unwrap();
    let upload =
        || server.post_form("/checkpoints", &[("m.tar.gz", &archive)], &json!({})).status();
    let statuses = std::thread::scope(|scope| {
        let uploads = Vec::from_iter((0..700).map(|_| scope.spawn(upload)));
        Vec::from_iter(uploads.into_iter().map(|upload| upload.join().unwrap().as_u16()))
    });
    assert!(statuses.iter().all(|status| [201, 503].contains(status)), "{statuses:?}");
    assert_eq!([upload(), server.get("/healthz").status()], [201, 200]);
}

#[test]
fn a_tenants_stalled_uploads_use_up_only_its_own_share() {
    let server = Server::with_flags(&LEAST_MEMORY);
    let (key, other) = (server.backend.keys(&["create"]), server.tenant("other"));
    let mut stalled = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head = format!(
        "POST /jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n\
         Content-Length: 4000000\r\n\r\n{{"
    );
    stalled.write_all(head.as_bytes()).unwrap();
    let upload = || server.with_key(&key).post_form("/checkpoints", &[("m", &small())], &json!({}));
    let refused =
        eventually("a refusal", || Some(upload()).filter(|answer| answer.status() != 201));
    assert!(refused.headers().contains_key("retry-after"));
    assert_problem(refused, 503, "overloaded", &["--max-memory-bytes"]);
    other.run(&small(), &json!({}));
    drop(stalled);
    body(upload(), 201);
}

#[test]
fn publishing_waits_for_memory_without_using_up_its_attempts() {
    let (root, server) = serve(&LEAST_MEMORY);
    let place = root.path().join("model");
    std::fs::create_dir(&place).unwrap();
    let held = std::fs::File::open(&place).unwrap();
    held.lock().unwrap();
    let path = server.submit(&small(), &json!({"destination": place}));
    let attempts = || server.read(&path)["publications"][0]["attempts"].as_u64().unwrap();
    eventually("an attempt", || (attempts() > 0).then_some(()));

    let mut stalled = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head = "POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000000\r\n\r\n{";
    stalled.write_all(head.as_bytes()).unwrap();
    let upload = || server.post_form("/checkpoints", &[("m", &small())], &json!({})).status();
    eventually("a refusal", || (upload() == 503).then_some(()));
    let before = attempts();
    assert_eq!((upload().as_u16(), attempts()), (503, before));
    drop((held, stalled));
    assert_holds(&place, &server.wait(&path));
}

#[test]
fn reports_that_each_need_more_than_the_budget_take_turns_and_arrive_whole() {
    let server = Server::with_flags(&LEAST_MEMORY);
    let tensor = |model: Model, index| model.random(&format!("layers.{index}.bias"), &[2]);
    let job = server.run(&(0..2500).fold(Model::default(), tensor).file(), &json!({}));
    let route = format!("/jobs/{}/report?format=csv", job["id"].as_str().unwrap());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(server.get(&route).text().unwrap().lines().count(), 2501));
        }
    });
    assert_eq!(server.report(&job)["tensors"].as_array().unwrap().len(), 2500);
}

#[test]
fn a_form_with_a_wrong_boundary_is_refused_after_a_mebibyte() {
    let server = Server::start();
    let request = server.request(reqwest::Method::POST, "/jobs");
    let request = request.header("content-type", "multipart/form-data; boundary=other");
    let refused = request.body(vec![b'a'; 2 << 20]).send().unwrap();
    assert_problem(refused, 400, "invalid_request", &["no part boundary"]);
}

#[test]
fn a_page_of_very_large_jobs_ends_early_and_the_cursor_leaves_none_out() {
    let server = Server::with_flags(&["--workers", "0"]);
    let name = "w".repeat(1000);
    let checkpoint = server.upload(&Model::default().random(&name, &[8, 64]).file());
    let rules = vec![json!({"match": name, "scheme": "int8"}); 1000];
    let request = json!({"checkpoint_id": checkpoint, "rules": rules});
    (0..7).for_each(|_| _ = body(server.post("/jobs", &request), 202));
    let first = server.read("/jobs");
    let second = server.read(&format!("/jobs?cursor={}", first["next_cursor"].as_str().unwrap()));
    assert_eq!([&first, &second].map(|page| field_of_each(&page["items"], "id").len()), [5, 2]);
    assert!(second["next_cursor"].is_null());
}
