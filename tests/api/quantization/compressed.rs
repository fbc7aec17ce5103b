//! compressed-tensors for the families whose experts or mixers loaders are particular about.

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, tensor};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, divergence, merged, prose};

const EXPERT: &str = "model.layers.1.mlp.experts.3";

fn compressed(options: Value) -> Value {
    merged(json!({"format": "compressed-tensors", "scheme": "int4"}), options)
}

fn plan(server: &Server, family: &str, options: Value) -> Value {
    body(Tiny::new(family).send(server, "/plans", &compressed(options)), 200)
}

#[test]
fn a_plan_says_which_loader_reads_the_result() {
    let server = Server::start();
    let keep = json!([{"match": "*.experts.*", "scheme": "keep"}]);
    for (family, options, expected) in [
        ("qwen3_next", json!({}), &[][..]),
        ("qwen3_next", json!({"scheme": "nvfp4"}), &["experts_need_vllm"]),
        ("qwen3_next", json!({"rules": keep}), &["experts_need_vllm"]),
        ("qwen3_next", json!({"scheme": "fp8", "rules": keep}), &[]),
        (
            "qwen3_next",
            json!({"scheme": "fp8", "activations": "none"}),
            &["experts_need_transformers"],
        ),
        ("mamba2", json!({}), &["needs_vllm"]),
        ("mamba2", json!({"scheme": "fp8"}), &[]),
        ("gpt_oss", json!({}), &["experts_need_vllm"]),
        ("gpt_oss", json!({"scheme": "fp8"}), &["experts_as_integers", "experts_need_vllm"]),
        ("gpt_oss", json!({"rules": keep}), &[]),
    ] {
        let plan = plan(&server, family, options.clone());
        assert_eq!(plan["blockers"], json!([]), "{family} {options}");
        let mut codes = field_of_each(&plan["warnings"], "code");
        codes.retain(|&code| code != "not_smaller");
        assert_eq!(codes, expected, "{family} {options}");
    }
}

#[test]
fn what_steers_a_layer_is_kept_and_only_a_router_resists_a_rule() {
    let server = Server::start();
    let fate = |options: Value, module: &str| {
        let plan = plan(&server, "qwen3_next", options);
        let found = tensor(&plan, &format!("model.layers.0.{module}.weight"));
        json!([found["action"], found["reason"]])
    };
    let everything = json!({"rules": [{"match": "*", "scheme": "int8"}]});
    assert_eq!(fate(json!({}), "linear_attn.in_proj_ba"), json!(["kept", "sensitive"]));
    assert_eq!(fate(everything.clone(), "linear_attn.in_proj_ba"), json!(["quantized", "rule"]));
    assert_eq!(fate(everything, "mlp.shared_expert_gate"), json!(["kept", "router"]));
}

#[test]
fn gpt_oss_experts_are_stored_as_vllm_reads_them_and_are_calibrated() {
    let server = Server::start();
    let checkpoint = Tiny::new("gpt_oss").upload(&server);
    let rules = json!([{"match": "*self_attn*", "scheme": "keep"}]);
    let options = compressed(json!({"rules": rules, "evaluation_text": prose("experts", 12)}));
    let searched = server.run_on(&checkpoint, &options);
    let better = server.run_on(&checkpoint, &calibrated(options));
    assert!(divergence(&better) < 0.8 * divergence(&searched), "{better} against {searched}");

    let file = server.weights(&better);
    let stored = SafeTensors::deserialize(&file).unwrap();
    let mut names = stored.names();
    names.sort_unstable();
    assert_eq!(
        Vec::from_iter(names.iter().filter_map(|name| name.strip_prefix(EXPERT))),
        [".w13_weight_packed", ".w13_weight_scale", ".w2_weight_packed", ".w2_weight_scale"]
    );
    let plain = server.run_on(&better["output_checkpoint_id"], &json!({"scheme": "bf16"}));
    assert_eq!(field_of_each(&plain["warnings"], "code"), ["experts_stay_split"]);
}

#[test]
fn gpt_oss_experts_that_vllm_would_load_wrong_are_refused() {
    let server = Server::start();
    let keep_some = json!([{"match": "*.0.mlp.experts.*", "scheme": "keep"}]);
    for (options, code) in [
        (json!({"symmetric": false}), "unsupported_architecture"),
        (json!({"scheme": "int8", "activations": "dynamic"}), "unsupported_architecture"),
        (json!({"rules": keep_some}), "unsupported_architecture"),
        (json!({"scheme": "nvfp4", "strict": true}), "strict_fallback"),
    ] {
        let refused = Tiny::new("gpt_oss").send(&server, "/jobs", &compressed(options));
        assert_problem(refused, 422, code, &["gpt_oss", "biases"]);
    }
}
