//! The option `runtime`, and what plans say of each. The Python tests try the runtimes themselves.

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id};
use crate::support::files::small;
use crate::support::server::Server;
use crate::support::tiny::Tiny;

fn loading(described: &Value) -> Vec<&str> {
    let all = described["runtimes"].as_array().unwrap();
    assert_eq!(all.len(), 9);
    assert!(all.iter().all(|fit| (fit["loads"] == true) == fit["reason"].is_null()));
    all.iter()
        .filter(|fit| fit["loads"] == true)
        .map(|fit| fit["runtime"].as_str().unwrap())
        .collect()
}

#[test]
fn a_runtime_chooses_what_the_job_leaves_open() {
    let server = Server::start();
    let checkpoint = Tiny::new("llama").upload(&server);
    for (options, scheme, format, loads) in [
        (json!({"runtime": "vLLM"}), "int8", "compressed-tensors", "vllm transformers candle"),
        (
            json!({"runtime": "transformers", "scheme": "f32"}),
            "f32",
            "safetensors",
            "vllm transformers candle pytorch",
        ),
        (json!({"runtime": "ollama"}), "q4_k_m", "gguf", "llama.cpp ollama candle"),
        (
            json!({"runtime": "llama.cpp", "scheme": "f16"}),
            "f16",
            "gguf",
            "llama.cpp ollama candle",
        ),
        (json!({"runtime": "burn", "scheme": "int4"}), "int4", "burnpack", "burn candle"),
        (json!({"runtime": "pytorch"}), "int8", "safetensors", "candle pytorch"),
        (json!({}), "int8", "safetensors", "candle pytorch"),
    ] {
        let job = server.run_on(&checkpoint, &options);
        assert_eq!([&job["options"]["scheme"], &job["options"]["format"]], [scheme, format]);
        assert_eq!(loading(&server.report(&job)).join(" "), loads, "{options}");
    }
}

#[test]
fn a_report_names_the_version_and_the_cards_that_cannot_run_the_result() {
    let server = Server::start();
    let checkpoint = Tiny::new("llama").upload(&server);
    let options = json!({"runtime": "vllm", "scheme": "mxfp4", "effort": "fast"});
    let job = server.run_on(&checkpoint, &options);
    let fits = &server.report(&job)["runtimes"];
    assert_eq!(fits[0]["unsupported_cards"], json!(["T4"]));
    assert_eq!(fits[2]["version"], Value::Null);
    let words = format!("vllm {} (not on T4), transformers", fits[0]["version"].as_str().unwrap());
    for format in ["text", "html"] {
        let page = server.get(&format!("/jobs/{}/report?format={format}", id(&job)));
        assert!(page.text().unwrap().contains(&words), "{format}");
    }
}

#[test]
fn what_a_runtime_would_not_load_is_refused_only_if_it_is_named() {
    let (server, tiny) = (Server::start(), Tiny::new("llama"));
    let dropping = |name: &str| json!([{"match": name, "scheme": "drop"}]);
    for (runtime, mut options, words) in [
        ("vllm", json!({"scheme": "q8_0"}), "format=compressed-tensors"),
        ("vllm", json!({"scheme": "ternary"}), "own layout"),
        ("vllm", json!({"format": "compressed-tensors", "scheme": "fp8_block"}), "multiple of 128"),
        ("transformers", json!({"scheme": "f16", "rules": dropping("model.norm.*")}), "model.norm"),
        ("ollama", json!({"scheme": "int4"}), "format=gguf"),
        ("mlx", json!({"scheme": "fp8"}), "format=mlx"),
        ("mlx", json!({"format": "mlx", "rules": dropping("model.norm.*")}), "lacks a tensor"),
    ] {
        let plan = body(tiny.send(&server, "/plans", &options), 200);
        assert_eq!(plan["runnable"], true, "{options}");
        assert!(!loading(&plan).contains(&runtime), "{options}");
        options["runtime"] = runtime.into();
        assert_problem(tiny.send(&server, "/jobs", &options), 422, "unsupported_runtime", &[words]);
    }
    let blocked =
        server.post_form("/plans", &[("w.safetensors", &small())], &json!({"runtime": "ollama"}));
    let blocked = body(blocked, 200);
    assert_eq!(field_of_each(&blocked["blockers"], "code"), ["missing_config"]);
    assert!(loading(&blocked).is_empty());
}
