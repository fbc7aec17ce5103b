//! What the service acknowledged survives its death, and nothing else does.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::files::{sha256, slow, small};
use crate::server::{Server, body, eventually, id, quantd, succeeded};

fn submit_slow(server: &Server) -> String {
    format!(
        "/jobs/{}",
        id(&body(server.post_form("/jobs", &[("m", &slow())], &json!({"scheme": "nvfp4"})), 202))
    )
}

fn wait_until_running(server: &Server, path: &str, attempt: u64) {
    let is_running = |job: Value| job["state"] == "running" && job["attempt"] == attempt;
    eventually("the job to run", || is_running(server.read(path)).then_some(()));
}

/// Sends the start of a large upload, and leaves the connection open.
fn begin_upload(server: &Server) -> TcpStream {
    let before = server.stored_files();
    let mut connection = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head = "POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n\
                Content-Length: 99000000\r\n\r\n--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"m\"\r\n\r\n";
    connection.write_all(&[head.as_bytes(), &vec![0; 12 << 20]].concat()).unwrap();
    eventually("a partial file", || (server.stored_files() > before).then_some(()));
    connection
}

#[test]
fn after_a_kill_accepted_jobs_finish_and_no_partial_file_remains() {
    let mut server = Server::start();
    let finished = server.run(&small(), &json!({}));
    let _upload = begin_upload(&server);
    let running = submit_slow(&server);
    let queued = id(&body(server.post_form("/jobs", &[("m", &small())], &json!({})), 202));
    wait_until_running(&server, &running, 1);
    server.crash_and_restart(&[]);

    let resumed = succeeded(server.read(&format!("{running}?wait=300")));
    assert_eq!(resumed["attempt"], 2);
    assert_eq!(resumed["files"][0]["sha256"], sha256(&server.weights(&resumed)));
    assert_eq!(server.read(&format!("/jobs/{queued}?wait=300"))["files"], finished["files"]);
    assert_eq!(server.read(&format!("/jobs/{}", id(&finished))), finished);
    assert_eq!(server.stored_files(), 3 * 3, "an input, a result and a report for each job");
}

#[test]
fn a_job_that_is_running_at_three_crashes_fails_but_clean_stops_do_not_count() {
    let mut server = Server::start();
    let job = submit_slow(&server);
    wait_until_running(&server, &job, 1);
    assert!(server.terminate().success());
    for attempt in 2..=4 {
        server.crash_and_restart(&[]);
        wait_until_running(&server, &job, attempt);
    }
    server.crash_and_restart(&[]);
    assert_eq!(server.read(&job)["error"]["code"], "worker_crashed");
}

#[test]
fn an_abandoned_upload_is_removed_at_once() {
    let server = Server::start();
    drop(begin_upload(&server));
    eventually("the partial file to go", || (server.stored_files() == 0).then_some(()));
}

#[test]
fn a_data_directory_is_never_shared_or_swept_without_its_database() {
    let mut server = Server::start();
    server.upload(&small());
    let directory = server.data_dir();
    let refusal = || {
        let output = quantd()
            .args(["serve", "--device", "cpu", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(&directory)
            .output()
            .unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal().contains("another quantd is using it"));
    server.terminate();
    std::fs::remove_file(directory.join("quantd.db")).unwrap();
    assert!(refusal().contains("`quantd.db` is missing"));
    assert_eq!(server.stored_files(), 1);
}
