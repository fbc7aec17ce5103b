//! `limits` and the verdict.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id};
use crate::support::files::{Model, small};
use crate::support::server::Server;

fn verdict(server: &Server, job: &Value) -> reqwest::blocking::Response {
    server.get(&format!("/jobs/{}/verdict", id(job)))
}

#[test]
fn a_verdict_passes_at_the_limit_and_names_each_miss_beyond_it() {
    let server = Server::start();
    let summary = &server.run(&small(), &json!({}))["summary"];
    let at_the_limit = json!({
        "max_bytes": summary["output_bytes"],
        "min_reduction_percent": summary["reduction_percent"],
        "min_sqnr_db": summary["sqnr_db"],
        "min_tensor_sqnr_db": summary["sqnr_db"],
    });
    let passed =
        body(verdict(&server, &server.run(&small(), &json!({"limits": at_the_limit}))), 200);
    assert_eq!((&passed["passed"], passed["checks"].as_array().unwrap().len()), (&json!(true), 4));

    let beyond = json!({"max_bytes": summary["output_bytes"].as_u64().unwrap() - 1, "min_reduction_percent": 75, "min_sqnr_db": 60, "min_tensor_sqnr_db": 60});
    let job = server.run(&small(), &json!({"limits": beyond}));
    let misses =
        ["max_bytes", "min_reduction_percent", "min_sqnr_db", "min_tensor_sqnr_db", "`fc.weight`"];
    assert_problem(verdict(&server, &job), 422, "limits_missed", &misses);
    assert_eq!(field_of_each(&server.report(&job)["checks"], "name"), misses[..4]);
}

#[test]
fn an_exact_result_passes_any_error_limit_and_a_wiped_out_one_does_not() {
    let file = Model::default().floats("w", Dtype::F32, &[2, 64], &[0.5, -0.5].repeat(64)).file();
    let server = Server::start();
    let mut options =
        json!({"scheme": "ternary", "limits": {"min_sqnr_db": 999, "min_tensor_sqnr_db": 999}});
    assert_eq!(verdict(&server, &server.run(&file, &options)).status(), 200);
    (options["threshold"], options["threshold_value"]) = (json!("manual"), json!(1));
    assert_problem(
        verdict(&server, &server.run(&file, &options)),
        422,
        "limits_missed",
        &["the result has 0"],
    );
}

#[test]
fn unfinished_failed_and_cancelled_jobs_never_pass() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let broken = Model::default().floats("w", Dtype::F32, &[2, 8], &[f32::NAN; 16]).file();
    let [failing, cancelled] = [broken, small()]
        .map(|file| body(server.post_form("/jobs", &[("m", &file)], &json!({})), 202));
    assert_problem(verdict(&server, &failing), 409, "job_not_finished", &["queued"]);
    server.post(&format!("/jobs/{}/cancel", id(&cancelled)), &json!({}));
    assert_problem(verdict(&server, &cancelled), 422, "job_failed", &["cancelled"]);
    server.crash_and_restart(&[]);
    assert_problem(
        server.get(&format!("/jobs/{}/verdict?wait=60", id(&failing))),
        422,
        "job_failed",
        &["NaN"],
    );
}
