//! Data directories and result files that earlier releases wrote.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::backend::Backend;
use crate::support::client::{body, id, succeeded};
use crate::support::files::sha256;
use crate::support::folders::copy_folder;
use crate::support::server::Server;

/// Objects may have gained fields.
fn assert_holds(now: &Value, then: &Value, place: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            fields
                .iter()
                .for_each(|(key, then)| assert_holds(&now[key], then, &format!("{place}.{key}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_holds(now, then, place));
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

fn check_result(server: &Server, job: &Value, folder: &Path) {
    for format in ["json", "text", "html"] {
        assert_eq!(server.get(&format!("/jobs/{}/report?format={format}", id(job))).status(), 200);
    }
    let mut files = Vec::new();
    for file in job["files"].as_array().unwrap() {
        let path = file["path"].as_str().unwrap();
        assert_eq!(sha256(&server.download(job, path)), file["sha256"]);
        files.push((path, fs::read(folder.join(path)).unwrap()));
    }
    let files: Vec<_> = files.iter().map(|(path, bytes)| (*path, &bytes[..])).collect();
    let uploaded = body(server.post_form("/checkpoints", &files, &json!({})), 201);
    let pair = json!({"original_id": job["checkpoint_id"], "quantized_id": id(&uploaded)});
    let comparison = body(server.post("/comparisons?wait=60", &json!({"rows": [pair]})), 202);
    let [now, then] =
        [&comparison["rows"][0], &job["summary"]].map(|figures| figures["rmse"].as_f64().unwrap());
    assert!((now / then - 1.0).abs() < 1e-4, "{folder:?}: {now} against {then}");

    if job["options"]["effort"] != "calibrated" {
        let again = server.run_on(&job["checkpoint_id"], &job["options"]);
        assert!(
            again["engine_version"] != job["engine_version"] || again["files"] == job["files"],
            "{folder:?}"
        );
    }
}

#[test]
fn every_release_opens_whole_and_its_queued_job_runs() {
    let releases: Vec<_> = fs::read_dir("tests/fixtures/releases").unwrap().collect();
    assert!(releases.len() >= 2);
    for release in releases.into_iter().map(|entry| entry.unwrap().path()) {
        let backend = Backend::embedded();
        copy_folder(&release.join("data"), &backend.data_dir());
        let server = Server::on(backend, &["--abandon-after", "36500d"]);
        let saved: Value =
            serde_json::from_slice(&fs::read(release.join("answers.json")).unwrap()).unwrap();
        succeeded(server.wait(&format!("/jobs/{}", saved["queued"].as_str().unwrap())));
        assert!(server.backend.command(&["verify"]).status().unwrap().success(), "{release:?}");
        for (route, answer) in saved["answers"].as_object().unwrap() {
            assert_holds(&server.read(route), answer, route);
            if answer["state"] == "succeeded" && route.starts_with("/jobs") {
                check_result(
                    &server,
                    answer,
                    &release.join("results").join(answer["name"].as_str().unwrap()),
                );
            }
        }
    }
}
