//! Dry runs, rules and `strict`.

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, tensor};
use crate::support::files::Model;
use crate::support::server::Server;

fn model() -> Vec<u8> {
    let model = Model::default().random("a.weight", &[6, 225]).random("a.bias", &[6]);
    model.random("b.weight", &[8, 4, 64]).random("optimizer.moment", &[16, 64]).file()
}

#[test]
fn a_plan_from_the_header_alone_has_the_size_of_the_job() {
    let (server, file) = (Server::start(), model());
    let header = &file[..8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize];
    let checkpoint = json!(server.upload(&file));
    let schemes = server.read("/schemes");
    // The other formats take whole models, and have tests of their own.
    for (scheme, format) in schemes["items"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|scheme| ["safetensors", "burnpack"].map(|format| (scheme, format)))
        .filter(|(scheme, format)| scheme["formats"].as_array().unwrap().contains(&json!(format)))
        .map(|(scheme, format)| (&scheme["name"], format))
    {
        let options = json!({"scheme": scheme, "format": format, "rules": [{"match": "optimizer.*", "scheme": "drop"}]});
        let with = |key: &str, value: Value| {
            let mut request = options.clone();
            request[key] = value;
            request
        };
        let stored = body(server.post("/plans", &with("checkpoint_id", checkpoint.clone())), 200);
        let ahead = body(
            server.post_form(
                "/plans",
                &[("m", header)],
                &with("lengths", json!({"m": file.len()})),
            ),
            200,
        );
        assert_eq!(stored, ahead);
        let job = server.run_on(&checkpoint, &options);
        assert_eq!(
            json!([ahead["output_bytes"], ahead["output_bytes"]]),
            json!([job["summary"]["output_bytes"], server.weights(&job).len()])
        );
        assert_eq!(
            field_of_each(&ahead["tensors"], "action"),
            field_of_each(&server.report(&job)["tensors"], "action")
        );
    }
    let too_short =
        server.post_form("/plans", &[("m", &header[..50])], &json!({"lengths": {"m": file.len()}}));
    assert_problem(
        too_short,
        422,
        "invalid_option",
        &[&format!("first {} bytes of `m`", header.len())],
    );
}

#[test]
fn the_first_matching_rule_wins_and_dropping_is_not_compression() {
    let rules = json!([
        {"match": "optimizer.*", "scheme": "drop"},
        {"match": "a.{weight,bias}", "scheme": "keep"},
        {"match": "*.weight", "scheme": "fp8"},
        {"match": "[a-b].weight", "scheme": "int2"},
    ]);
    let server = Server::start();
    let job = server.run(&model(), &json!({"rules": rules}));
    let report = server.report(&job);
    assert_eq!(
        field_of_each(&report["tensors"], "action"),
        ["kept", "kept", "quantized", "dropped"]
    );
    assert_eq!(tensor(&report, "b.weight")["scheme"], "fp8");
    assert_eq!(
        json!([job["summary"]["dropped_bytes"], job["summary"]["original_bytes"]]),
        json!([4096, model().len() - 4096])
    );
    assert_eq!(field_of_each(&job["warnings"], "code"), ["shadowed_rule"]);
}

#[test]
fn a_plan_lists_every_blocker_and_a_job_is_refused_for_them() {
    let mut options = json!({"scheme": "custom", "custom": {"block": [3, 32]}});
    let server = Server::start();
    let lenient = server.run(&model(), &options);
    assert_eq!(
        json!([lenient["warnings"][0]["code"], lenient["warnings"][0]["tensors"]]),
        json!(["fallback", ["b.weight"]])
    );

    (options["strict"], options["rules"]) =
        (json!(true), json!([{"match": "c.*", "scheme": "keep"}]));
    let plan = body(server.post_form("/plans", &[("m", &model())], &options), 200);
    assert_eq!(
        (&plan["runnable"], field_of_each(&plan["blockers"], "code")),
        (&json!(false), vec!["unmatched_rule", "strict_fallback"])
    );
    assert_problem(
        server.post_form("/jobs", &[("m", &model())], &options),
        422,
        "unmatched_rule",
        &["c.*", "b.weight"],
    );
    assert_eq!(server.stored_files(), 3);
}
