//! Retention, metrics, logs, timeouts and settings.

use std::io::{Read, Write};
use std::net::TcpStream;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::backend::{Backend, quantd, refusal};
use crate::support::client::{assert_problem, body, field_of_each, id};
use crate::support::files::{Model, small};
use crate::support::process::{PATIENCE, eventually};
use crate::support::server::Server;

#[test]
fn abandoned_uploads_go_by_themselves_and_all_else_only_with_retention() {
    let mut server = Server::start();
    let job = server.run(&small(), &json!({}));
    let (unused, needed) = (server.upload(&small()), server.upload(&small()));
    let open = format!("/checkpoints/{}", id(&body(server.post("/checkpoints", &json!({})), 201)));
    server
        .request(reqwest::Method::PUT, &format!("{open}/files/m?part=1"))
        .body(small())
        .send()
        .unwrap();
    assert_eq!(server.stored_files(), 6);

    server.crash_and_restart(&["--workers", "0", "--abandon-after", "1s"]);
    let queued =
        body(server.post("/jobs", &json!({"checkpoint_id": needed, "scheme": "int4"})), 202);
    server.wait_for_files(5);
    assert_problem(server.get(&open), 404, "not_found", &[]);
    assert_eq!(
        [
            server.get(&format!("/jobs/{}", id(&job))).status(),
            server.get(&format!("/checkpoints/{unused}")).status()
        ],
        [200; 2]
    );

    server.crash_and_restart(&["--workers", "0", "--retention", "1s"]);
    server.wait_for_files(1);
    assert_eq!(field_of_each(&server.read("/jobs")["items"], "id"), [id(&queued)]);
    assert_eq!(field_of_each(&server.read("/checkpoints")["items"], "id"), [needed]);
}

#[test]
fn metrics_count_by_route_and_logs_can_be_json() {
    let server = Server::with_flags(&["--workers", "0", "--log-format", "json"]);
    let job = server.submit(&small(), &json!({"device": "cpu"}));
    server.get(&job);
    let metrics = server.get("/metrics").text().unwrap();
    for line in [
        r#"quantd_http_requests_total{method="GET",route="/jobs/{id}",status="200"} 1"#,
        r#"quantd_jobs{state="queued",device="cpu"} 1"#,
        &format!("quantd_uploaded_bytes_total {}", small().len()),
        "quantd_workers 0",
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
    let lines: Vec<Value> =
        server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let accepted = lines.iter().find(|line| line["message"] == "job accepted").unwrap();
    assert!(
        job.ends_with(accepted["job.id"].as_str().unwrap())
            && accepted["span"]["request.id"].is_string()
    );
}

#[test]
fn a_clients_request_id_is_answered_and_logged_but_a_long_one_is_cut_in_the_log() {
    let server = Server::start();
    let long = "7".repeat(2000);
    for (path, id) in [("/jobs", "nightly-42"), ("/absent", "nightly-43"), ("/jobs", &long)] {
        let request = server.request(reqwest::Method::GET, path).header("x-request-id", id);
        assert_eq!(request.send().unwrap().headers()["x-request-id"], id);
        assert!(server.log().contains(&id[..10]));
    }
    assert!(!server.log().contains(&long));
}

#[test]
fn idle_trickling_and_unread_connections_are_closed() {
    let server = Server::with_flags(&["--idle-timeout", "2s"]);
    let large = Model::default().raw("ids", Dtype::U8, &[24 << 20], vec![0; 24 << 20]).file();
    let checkpoint = server.upload(&large);
    let send = |text: &str| {
        let mut connection = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection.write_all(text.as_bytes()).map(|()| connection).unwrap()
    };
    let rest = |mut connection: TcpStream| {
        let mut answer = Vec::new();
        let ended = connection.read_to_end(&mut answer).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
        answer
    };
    let mut unread =
        send(&format!("GET /checkpoints/{checkpoint}/archive HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    let idle =
        ["", "GET /healthz HTTP/1.1\r\nHo", "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"]
            .map(send);
    let mut trickle =
        send("POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n");
    for connection in [&mut trickle, &mut unread] {
        eventually("the server to hang up", || {
            std::thread::sleep(std::time::Duration::from_millis(100));
            connection.write_all(b"\n").err()
        });
    }
    assert!(server.log().contains("status=408"));
    assert!(rest(unread).len() < large.len());
    assert!(idle.map(rest)[2].starts_with(b"HTTP/1.1 200"));
}

#[test]
fn a_nul_in_a_path_is_refused_before_it_reaches_the_database() {
    assert_problem(Server::start().get("/jobs/a%00b"), 400, "invalid_request", &["NUL"]);
}

#[test]
fn settings_that_cannot_work_are_refused_on_start() {
    let backend = Backend::embedded();
    for (arguments, words) in [
        (
            &["serve", "--queue-url", "nats://127.0.0.1:1"][..],
            "needs --database-url and --store-url",
        ),
        (&["worker"], "a worker needs --database-url"),
        (&["serve", "--database-url", "mysql://127.0.0.1:1"], "postgres://"),
        (&["serve", "--store-url", "gs://bucket"], "s3://BUCKET"),
        (&["serve", "--webhook-host", "https://127.0.0.1/hook"], "HOST:PORT"),
        (&["serve", "--retention", "30"], "30d"),
        (&["serve", "--require-keys", "--allow-anonymous"], "contradict"),
        (&["keys", "revoke", "absent"], "no database"),
        (&["serve", "--store-url", "s3://bucket"], "AWS_ACCESS_KEY_ID"),
    ] {
        let mut command = backend.command(arguments);
        // Even if a check were missing, nothing but loopback could be reached.
        command.envs([
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
            ("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1"),
        ]);
        let message =
            refusal(command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY"));
        assert!(message.contains(words), "{arguments:?}: {message}");
    }
}

#[test]
fn migrate_prepares_a_database_and_health_follows_the_server() {
    let backend = Backend::chosen();
    assert!(backend.command(&["migrate"]).output().unwrap().status.success());
    let mut server = Server::on(backend, &[]);
    let mut health = quantd();
    health.args(["health", "--listen", server.url.trim_start_matches("http://")]);
    assert!(health.status().unwrap().success());
    server.stop("TERM");
    assert!(refusal(&mut health).contains("/readyz"));
}

#[test]
fn retention_spares_a_job_that_a_waiting_comparison_needs() {
    let mut server = Server::start();
    let [compared, other] = ["int8", "int4"].map(|s| server.run(&small(), &json!({"scheme": s})));
    server.crash_and_restart(&["--workers", "0"]);
    let options = json!({"checkpoint_id": compared["checkpoint_id"], "scheme": "fp8"});
    let queued = body(server.post("/jobs", &options), 202);
    let rows = json!({"rows": [{"job_id": id(&compared)}, {"job_id": id(&queued)}]});
    body(server.post("/comparisons", &rows), 202);

    server.crash_and_restart(&["--workers", "0", "--retention", "1s"]);
    let is_gone = |job| server.get(&format!("/jobs/{}", id(job))).status() == 404;
    crate::support::process::eventually("the later job to expire", || {
        is_gone(&other).then_some(())
    });
    assert!(!is_gone(&compared));
}
