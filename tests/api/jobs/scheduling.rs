//! Which job runs next, and what stopping does to it.

use serde_json::json;

use crate::support::backend::Backend;
use crate::support::client::{assert_problem, succeeded};
use crate::support::files::{slow, small};
use crate::support::server::Server;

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

#[test]
fn tenants_take_turns_whatever_their_priorities_and_each_job_shows_its_place() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let keys = ["busy", "other"].map(|name| server.backend.keys(&["create", "--tenant", name]));
    // This gives `busy` the last turn.
    server.crash_and_restart(&[]);
    server.with_key(&keys[0]).run(&small(), &json!({}));
    server.crash_and_restart(&["--workers", "0"]);

    let requests = [(0, "normal"), (0, "high"), (0, "high"), (0, "high"), (1, "low"), (1, "low")];
    let jobs = requests.map(|(tenant, priority)| {
        let options = json!({"priority": priority, "cache": false});
        (&keys[tenant], server.with_key(&keys[tenant]).submit(&small(), &options))
    });
    let positions =
        jobs.each_ref().map(|(key, job)| server.with_key(key).read(job)["queue_position"].clone());
    assert_eq!(positions, [6, 2, 4, 5, 1, 3]);
    let listed = server.with_key(&keys[0]).read("/jobs?state=queued");
    assert_eq!([0, 1, 2, 3].map(|index| &listed["items"][index]["queue_position"]), [5, 4, 2, 6]);

    server.crash_and_restart(&[]);
    let jobs = jobs.map(|(key, job)| succeeded(server.with_key(key).wait(&job)));
    assert!(
        [4, 1, 5, 2, 3, 0].map(|index| jobs[index]["output_checkpoint_id"].as_str()).is_sorted()
    );
    assert!(jobs.iter().all(|job| job.get("queue_position").is_none()));
}
