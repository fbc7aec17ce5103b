//! Which job runs next, and what stopping does to it.

use serde_json::json;

use crate::backend::Backend;
use crate::client::{assert_problem, succeeded};
use crate::files::{slow, small};
use crate::server::Server;

#[test]
fn higher_priorities_go_first_and_equal_ones_in_order() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let jobs = ["low", "normal", "HIGH", ""]
        .map(|priority| server.submit(&small(), &json!({"priority": priority, "cache": false})));
    server.crash_and_restart(&[]);
    // Results get their ids in the order in which they are made.
    let results = jobs.map(|job| succeeded(server.wait(&job))["output_checkpoint_id"].to_string());
    assert!([2, 1, 3, 0].map(|index| &results[index]).is_sorted(), "{results:?}");
}

#[test]
fn a_job_for_a_gpu_is_never_run_on_the_cpu() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let waiting = server.submit(&small(), &json!({"device": "cuda", "priority": "high"}));
    server.crash_and_restart(&[]);
    assert_eq!(server.run(&small(), &json!({"device": "cpu"}))["options"]["device"], "cpu");
    assert_eq!(server.read(&waiting)["state"], "queued");
    assert_eq!(server.read("/workers")["items"][0]["can_run"], json!(["cpu"]));
}

#[test]
fn a_lone_server_refuses_a_device_that_it_lacks() {
    let server = Server::on(Backend::embedded(), &[]);
    let refused = server.post_form("/jobs", &[("m", &small())], &json!({"device": "cuda"}));
    assert_problem(refused, 422, "no_such_device", &["device=cuda"]);
}

#[test]
fn sigterm_finishes_the_running_job_and_starts_no_other() {
    let mut server = Server::with_flags(&["--drain-timeout", "5m"]);
    let running = server.submit(&slow(), &json!({"scheme": "nvfp4"}));
    let queued = server.submit(&small(), &json!({}));
    server.wait_until_running(&running, 1);
    server.stop("TERM");
    server.crash_and_restart(&["--workers", "0"]);
    assert_eq!(succeeded(server.read(&running))["attempt"], 1);
    assert_eq!(
        json!([server.read(&queued)["attempt"], server.read("/workers")["items"]]),
        json!([0, []])
    );
}

#[test]
fn a_job_that_outlasts_the_drain_is_handed_back() {
    let mut server = Server::with_flags(&["--drain-timeout", "0s"]);
    let running = server.submit(&slow(), &json!({"scheme": "nvfp4"}));
    server.wait_until_running(&running, 1);
    server.stop("TERM");
    assert_eq!(server.stored_files(), 1);
    server.crash_and_restart(&["--workers", "0"]);
    assert_eq!(server.read(&running)["state"], "queued");
}
