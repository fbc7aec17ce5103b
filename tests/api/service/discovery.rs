//! Schemes, families, workers, health and the API's own description.

use serde_json::{Value, json};

use crate::support::backend::quantd;
use crate::support::client::body;
use crate::support::client::tensor;
use crate::support::files::Model;
use crate::support::llama::Llama;
use crate::support::server::Server;

#[test]
fn the_committed_openapi_document_is_the_one_served() {
    let committed: Value =
        serde_json::from_str(include_str!("../../../openapi/openapi.json")).unwrap();
    let served = Server::start().read("/openapi.json");
    assert!(served == committed, "run `cargo run -- openapi > openapi/openapi.json`");
}

#[test]
fn a_custom_scheme_takes_every_type_of_code_that_the_document_lists() {
    let server = Server::start();
    let checkpoint = server.upload(&Model::default().random("w", &[8, 2048]).file());
    let document = server.read("/openapi.json");
    for value in document["components"]["schemas"]["ValueType"]["enum"].as_array().unwrap() {
        let request =
            json!({"checkpoint_id": checkpoint, "scheme": "custom", "custom": {"value": value}});
        body(server.post("/plans", &request), 200);
    }
}

#[test]
fn the_manuals_example_of_a_family_is_one_that_is_served() {
    let manual = include_str!("../../../docs/families.md");
    let example = manual.split("```json").nth(1).unwrap().split("```").next().unwrap();
    let example: Value = serde_json::from_str(example).unwrap();
    let served = Server::start().read("/families");
    assert!(served["items"].as_array().unwrap().contains(&example), "{served}");
}

#[test]
fn the_documentation_page_needs_no_other_host() {
    let server = Server::start();
    let page = server.get("/docs").text().unwrap();
    assert!(page.contains("swagger-ui-bundle.js") && !page.contains("://"), "{page}");
    assert_eq!(server.get("/docs/swagger-ui-bundle.js").status(), 200);
    assert!(
        server
            .get("/docs/swagger-initializer.js")
            .text()
            .unwrap()
            .contains(r#""validatorUrl": "none""#)
    );
    assert_eq!(
        json!([server.read("/healthz")["status"], server.read("/readyz")["status"]]),
        json!(["ok", "ok"])
    );
}

#[test]
fn every_listed_scheme_runs_and_takes_the_bits_it_claims() {
    let server = Server::start();
    let checkpoint = json!(server.upload(&Model::default().random("w", &[8, 2048]).file()));
    for scheme in server.read("/schemes")["items"].as_array().unwrap() {
        if scheme["formats"][0] == "gguf" {
            let plan =
                Llama::new().send(&server, "/plans", &[], &json!({"scheme": scheme["name"]}));
            assert_eq!(body(plan, 200)["runnable"], true, "{scheme}");
            continue;
        }
        let report = server.report(
            &server.run_on(&checkpoint, &json!({"scheme": scheme["name"], "effort": "fast"})),
        );
        let bits = tensor(&report, "w")["bits_per_weight"].as_f64().unwrap();
        assert!(
            (bits - scheme["bits_per_weight"].as_f64().unwrap_or(8.0)).abs() < 0.04,
            "{scheme}: {bits}"
        );
    }
}

#[test]
fn without_a_gpu_cuda_fails_and_auto_says_why() {
    let hide_gpus = ("CUDA_VISIBLE_DEVICES", "");
    let home = tempfile::tempdir().unwrap();
    let serve = |device| {
        let mut command = quantd();
        command
            .args(["serve", "--device", device, "--listen", "127.0.0.1:99999", "--data-dir"])
            .arg(home.path());
        String::from_utf8(command.envs([hide_gpus]).output().unwrap().stderr).unwrap()
    };
    assert!(serve("cuda").contains("--device cuda cannot be used"));
    let auto = serve("auto");
    assert!(
        auto.contains("using the CPU, since no GPU can be used") && auto.contains("cannot listen"),
        "{auto}"
    );
}
