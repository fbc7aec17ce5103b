//! Server-sent events and webhooks.

use std::sync::mpsc::{self, Receiver};

use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use standardwebhooks::Webhook;

use crate::support::client::assert_problem;
use crate::support::files::{slow, small};
use crate::support::process::{PATIENCE, eventually};
use crate::support::requests::events;
use crate::support::server::Server;

#[test]
fn events_show_progress_with_a_rate_and_end_with_the_job() {
    let server = Server::start();
    let job = server.submit(&slow(), &json!({"scheme": "nvfp4"}));
    let mut seen = events(&server, &job);
    let last = ("finished".to_owned(), server.read(&job));
    assert_eq!((seen.pop().as_ref(), &last.1["state"]), (Some(&last), &json!("succeeded")));
    assert!(seen.iter().all(|(name, _)| name == "progress"));
    assert!(seen.iter().map(|(_, job)| job["progress"].as_f64()).is_sorted());
    let has_rate =
        |job: &Value| job["bytes_per_second"].as_u64() > Some(0) && job["seconds_left"].is_u64();
    assert!(seen.iter().any(|(_, job)| has_rate(job)) && !has_rate(&last.1));
    assert_eq!(events(&server, &job), [last]);
}

/// Answers with each status in turn, and then with 204. Returns its host and what it receives.
fn receiver(statuses: &'static [u16]) -> (String, Receiver<(HeaderMap, String)>) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (host, (sender, received)) = (listener.local_addr().unwrap().to_string(), mpsc::channel());
    let statuses = std::sync::Arc::new(std::sync::Mutex::new(statuses.iter()));
    let answer = async move |headers: HeaderMap, body: String| {
        sender.send((headers, body)).unwrap();
        let status = statuses.lock().unwrap().next().copied().unwrap_or(204);
        (StatusCode::from_u16(status).unwrap(), [("location", "/elsewhere"), ("retry-after", "3")])
    };
    listener.set_nonblocking(true).unwrap();
    let serve = async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        axum::serve(listener, axum::Router::new().fallback(answer)).await
    };
    std::thread::spawn(move || tokio::runtime::Runtime::new().unwrap().block_on(serve));
    (host, received)
}

fn verifier(secret: Value) -> Webhook {
    Webhook::new(secret["secret"].as_str().unwrap()).unwrap()
}

#[test]
fn a_webhook_is_signed_and_retried_under_one_id_across_a_crash() {
    let (host, received) = receiver(&[307]);
    let flags = ["--webhook-host", &host];
    let mut server = Server::with_flags(&flags);
    let job = server.submit(&small(), &json!({"webhook_url": format!("http://{host}/done")}));
    let first = received.recv_timeout(PATIENCE).unwrap();
    let error = eventually("the failure to show", || {
        server.read(&job)["webhook"]["error"].as_str().map(str::to_owned)
    });
    assert!(error.contains("307"), "a redirect is not followed: {error}");
    server.crash_and_restart(&flags);

    let second = received.recv_timeout(PATIENCE).unwrap();
    assert_eq!((&first.0["webhook-id"], &first.1), (&second.0["webhook-id"], &second.1));
    let ours = verifier(server.read("/webhooks/secret"));
    ours.verify(second.1.as_bytes(), &second.0).unwrap();
    let event: Value = serde_json::from_str(&second.1).unwrap();
    assert_eq!(
        (&event["type"], &event["data"]["files"]),
        (&json!("job.succeeded"), &server.read(&job)["files"])
    );
    let delivered = json!({"state": "delivered", "attempts": 2, "error": null});
    eventually("the delivery to show", || {
        (server.read(&job)["webhook"] == delivered).then_some(())
    });
    let replaced = verifier(server.post("/webhooks/secret", &json!({})).json().unwrap());
    assert!(replaced.verify(second.1.as_bytes(), &second.0).is_err());
}

#[test]
fn webhooks_go_only_to_allowed_hosts_and_also_tell_of_a_cancellation() {
    let ((host, received), (other, _)) = (receiver(&[]), receiver(&[]));
    let server = Server::with_flags(&["--webhook-host", &host, "--workers", "0"]);
    let submit =
        |url: String| server.post_form("/jobs", &[("m", &small())], &json!({"webhook_url": url}));
    for url in [format!("http://{other}/"), format!("http://{host}@{other}/")] {
        assert_problem(submit(url), 422, "webhook_not_allowed", &[&other, "--webhook-host"]);
    }
    assert_problem(submit(format!("ftp://{host}/")), 422, "invalid_option", &["webhook_url"]);

    let job = server.submit(&small(), &json!({"webhook_url": format!("http://{host}/")}));
    server.post(&format!("{job}/cancel"), &json!({}));
    assert!(received.recv_timeout(PATIENCE).unwrap().1.contains(r#""type":"job.cancelled""#));
}

#[test]
fn a_receiver_can_put_off_the_next_try_and_can_end_them() {
    let (host, received) = receiver(&[503, 410]);
    let server = Server::with_flags(&["--webhook-host", &host]);
    let job = server.submit(&small(), &json!({"webhook_url": format!("http://{host}/")}));
    let [first, second] = [(); 2].map(|()| {
        let (headers, _) = received.recv_timeout(PATIENCE).unwrap();
        headers["webhook-timestamp"].to_str().unwrap().parse::<u64>().unwrap()
    });
    assert!(second >= first + 3);
    let ended =
        json!({"state": "failed", "attempts": 2, "error": "the receiver answered 410 Gone"});
    eventually("the delivery to end", || (server.read(&job)["webhook"] == ended).then_some(()));
}

#[test]
fn a_replaced_secret_still_verifies_until_it_is_replaced_again() {
    let (host, received) = receiver(&[]);
    let server = Server::with_flags(&["--webhook-host", &host]);
    let replace = |()| verifier(server.post("/webhooks/secret", &json!({})).json().unwrap());
    let secrets = [(); 3].map(replace);
    server.submit(&small(), &json!({"webhook_url": format!("http://{host}/")}));
    let (headers, event) = received.recv_timeout(PATIENCE).unwrap();
    assert_eq!(
        secrets.map(|secret| secret.verify(event.as_bytes(), &headers).is_ok()),
        [false, true, true]
    );
}
