//! Migration 7, which brings the rows of schemas 1 to 3 up to date.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id};
use crate::support::files::{Model, small};
use crate::support::requests::{open, put, stored_bytes};
use crate::support::server::Server;

/// Leaves the database at schema 6, with every row as schema 3 would have written it.
fn make_rows_old(server: &Server) {
    let statements = "DELETE FROM _sqlx_migrations WHERE version = 7;
        DROP INDEX parts_to_backfill;
        DROP INDEX reports_to_backfill;
        UPDATE parts SET checksums = NULL, padding_bytes = 0;
        UPDATE checkpoints SET padding_bytes = 0;
        UPDATE tasks SET report_checksums = NULL, report_bytes = NULL, charged_bytes = 0;
        UPDATE tenants SET stored_bytes = (SELECT SUM(bytes) FROM parts)";
    server.backend.execute(statements.into());
}

fn migrate_side_by_side(server: &Server, processes: usize) {
    let start = |_| server.backend.command(&["migrate"]).spawn().unwrap();
    for mut process in Vec::from_iter((0..processes).map(start)) {
        assert!(process.wait().unwrap().success());
    }
}

fn kill_while_reading_blobs(server: &Server, after: Duration) {
    let mut process = server.backend.command(&["migrate"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("to give them checksums")));
    std::thread::sleep(after);
    process.kill().unwrap();
    process.wait().unwrap();
}

fn route(job: &Value, rest: &str) -> String {
    format!("/jobs/{}{rest}", id(job))
}

#[test]
fn old_rows_are_charged_exactly_once_despite_kills_and_races() {
    let mut server = Server::start();
    let jobs =
        [false, true].map(|cache| server.run(&small(), &json!({"cache": cache, "name": "é"})));
    assert_eq!(jobs[1]["cached"], true);
    let unfinished = open(&server);
    for part in 1..=40 {
        body(
            put(&server, &unfinished, &format!("model.safetensors?part={part}"), &[part; 300]),
            200,
        );
    }
    let (charged, weights, report) =
        (stored_bytes(&server), server.weights(&jobs[0]), server.report(&jobs[0]));
    server.stop("TERM");

    for milliseconds in [0, 10, 40, 160] {
        make_rows_old(&server);
        kill_while_reading_blobs(&server, Duration::from_millis(milliseconds));
        migrate_side_by_side(&server, 3);
        assert_eq!(stored_bytes(&server), charged, "killed after {milliseconds} ms");
    }
    if server.backend.cluster.is_some() {
        make_rows_old(&server);
        migrate_side_by_side(&server, 3);
        assert_eq!(stored_bytes(&server), charged);
    }
    // A server finishes what a migration has left, even for a tenant that is over its quota.
    make_rows_old(&server);
    kill_while_reading_blobs(&server, Duration::ZERO);
    server.backend.keys(&["quota", "default", "--max-stored-bytes", "1"]);
    server.crash_and_restart(&[]);
    assert_eq!(stored_bytes(&server), charged);
    assert!(server.backend.command(&["verify"]).status().unwrap().success());
    for job in &jobs {
        assert_eq!((&server.weights(job), &server.report(job)), (&weights, &report));
        assert_eq!(server.delete(&route(job, "")).status(), 204);
    }
    assert_eq!(server.delete(&format!("/checkpoints/{unfinished}")).status(), 204);
    assert_eq!(stored_bytes(&server), 0);
}

#[test]
fn damaged_old_blobs_are_never_served_and_no_warning_is_lost() {
    let mut server = Server::start();
    let file = |name: &str| Model::default().random(&format!("{name}.weight"), &[8, 256]).file();
    // The first scheme gives a job no warnings of its own, and the second gives it some.
    let run = |name, scheme| server.run(&file(name), &json!({"scheme": scheme, "cache": true}));
    let (marked, lost_input) = (run("a", "int8"), run("b", "int2"));
    let reusing = run("b", "int2");
    let [flipped_result, lost_report, cut_report] = ["c", "d", "e"].map(|name| run(name, "int8"));
    let report = |job| server.get(&route(job, "/report")).bytes().unwrap();
    server.backend.damage(&file("b"), None);
    server.backend.flip(&server.weights(&flipped_result), 500);
    server.backend.damage(&report(&lost_report), None);
    server.backend.damage(&report(&cut_report), Some(report(&cut_report)[..100].to_vec()));
    server.stop("TERM");
    make_rows_old(&server);
    server
        .backend
        .execute(format!("UPDATE tasks SET input_damaged = 1 WHERE id = '{}'", id(&marked)));
    migrate_side_by_side(&server, 1);
    server.crash_and_restart(&[]);

    for job in [&marked, &lost_input, &reusing] {
        let now = server.read(&route(job, ""));
        assert_eq!(field_of_each(&now["warnings"], "code")[0], "input_damaged");
        assert_eq!(
            now["warnings"].as_array().unwrap()[1..],
            job["warnings"].as_array().unwrap()[..]
        );
    }
    for job in [&flipped_result, &lost_report, &cut_report] {
        assert_eq!(server.read(&route(job, ""))["warnings"], job["warnings"]);
    }
    let weights = server.get(&route(&flipped_result, "/files/model.safetensors"));
    assert_problem(weights, 410, "damaged_data", &["model.safetensors"]);
    for job in [&lost_report, &cut_report] {
        for format in ["/report", "/report?format=text"] {
            assert_problem(server.get(&route(job, format)), 410, "damaged_data", &["report"]);
        }
    }
    for name in ["a", "c", "d", "e"] {
        assert_eq!(
            server.run(&file(name), &json!({"scheme": "int8", "cache": true}))["cached"],
            false
        );
    }
    let input = format!("/checkpoints/{}", lost_input["checkpoint_id"].as_str().unwrap());
    assert_eq!(server.read(&input)["damaged_files"], json!(["model.safetensors"]));
    server.upload(&file("b"));
    assert_eq!(server.get(&format!("{input}/files/model.safetensors")).bytes().unwrap(), file("b"));
}
