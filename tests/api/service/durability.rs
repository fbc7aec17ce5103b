//! What the service acknowledged survives its death, and nothing else does.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::backend::{Backend, refusal};
use crate::support::client::{id, succeeded};
use crate::support::files::{sha256, slow, small};
use crate::support::server::Server;

/// Sends one file and the start of a large one, and leaves the connection open.
fn begin_upload(server: &Server) -> TcpStream {
    let before = server.stored_files();
    let mut connection = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let part = |name| {
        format!(
            "\r\n--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n"
        )
    };
    let head = "POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n\
                Content-Length: 99000000\r\n\r\n";
    let start = format!("{head}{}{{}}{}", part("config.json"), part("m"));
    connection.write_all(&[start.as_bytes(), &vec![0; 20 << 20]].concat()).unwrap();
    // A bucket does not list the parts of an unfinished object.
    server.wait_for_files(before + if server.backend.cluster.is_some() { 1 } else { 2 });
    connection
}

#[test]
fn after_a_kill_accepted_jobs_finish_and_no_partial_file_remains() {
    let mut server = Server::start();
    let finished = server.run(&small(), &json!({}));
    let _upload = begin_upload(&server);
    let running = server.submit(&slow(), &json!({"scheme": "nvfp4"}));
    let queued = server.submit(&small(), &json!({"cache": false}));
    server.wait_until_running(&running, 1);
    server.crash_and_restart(&[]);

    let resumed = succeeded(server.wait(&running));
    assert_eq!(resumed["attempt"], 2);
    assert_eq!(resumed["files"][0]["sha256"], sha256(&server.weights(&resumed)));
    assert_eq!(server.wait(&queued)["files"], finished["files"]);
    assert_eq!(server.read(&format!("/jobs/{}", id(&finished))), finished);
    // An input, a result and a report for each job.
    server.wait_for_files(3 * 3);
}

#[test]
fn a_job_that_is_running_at_three_crashes_fails_but_clean_stops_do_not_count() {
    let mut server = Server::start();
    let job = server.submit(&slow(), &json!({"scheme": "nvfp4"}));
    server.wait_until_running(&job, 1);
    server.stop("INT");
    for attempt in 2..=4 {
        server.crash_and_restart(&[]);
        server.wait_until_running(&job, attempt);
    }
    server.crash_and_restart(&[]);
    assert_eq!(server.wait(&job)["error"]["code"], "worker_crashed");
}

#[test]
fn an_abandoned_upload_is_removed_at_once() {
    let server = Server::start();
    drop(begin_upload(&server));
    server.wait_for_files(0);
}

#[test]
fn a_data_directory_is_never_shared_or_swept_without_its_database() {
    let mut server = Server::on(Backend::embedded(), &[]);
    server.upload(&small());
    assert!(
        refusal(&mut server.backend.command(&["serve"])).contains("another quantd is using it")
    );
    server.stop("TERM");
    let database = server.backend.data_dir().join("quantd.db");
    std::fs::remove_file(&database).unwrap();
    assert!(refusal(&mut server.backend.command(&["serve"])).contains("`quantd.db` is missing"));
    std::fs::write(&database, "").unwrap();
    assert!(refusal(&mut server.backend.command(&["serve"])).contains("do not belong together"));
    assert_eq!(server.stored_files(), 1);
}
