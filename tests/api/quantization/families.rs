//! Models with experts and other mixers, and the settings that no family implements.

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, tensor};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, divergence, merged, prose};

fn evaluated(options: Value) -> Value {
    merged(options, json!({"evaluation_text": prose("experts", 60)}))
}

#[test]
fn the_report_counts_each_experts_tokens_and_what_steers_a_layer_is_kept() {
    let server = Server::start();
    let checkpoint = Tiny::new("qwen3_next").upload(&server);
    let report = server.report(&server.run_on(&checkpoint, &calibrated(json!({"scheme": "int4"}))));
    let layers = report["calibration"]["experts"].as_array().unwrap();
    assert_eq!(layers.len(), 2);
    for (number, layer) in layers.iter().enumerate() {
        let tokens: Vec<u64> = serde_json::from_value(layer["tokens"].clone()).unwrap();
        // Each of the 256 tokens goes to two experts.
        assert_eq!(
            (&layer["layer"], tokens.len(), tokens.iter().sum()),
            (&json!(number), 4, 512u64)
        );
    }
    for (module, action, reason) in [
        ("mlp.gate", "kept", json!("router")),
        ("mlp.shared_expert_gate", "kept", json!("router")),
        ("linear_attn.in_proj_ba", "kept", json!("sensitive")),
        ("linear_attn.conv1d", "kept", json!("not_linear")),
        ("linear_attn.in_proj_qkvz", "quantized", Value::Null),
        ("mlp.experts.3.down_proj", "quantized", Value::Null),
    ] {
        let found = tensor(&report, &format!("model.layers.0.{module}.weight"));
        assert_eq!(json!([found["action"], found["reason"]]), json!([action, reason]), "{module}");
    }
}

/// vLLM has no kernel for experts in int8 with a scale for each row.
#[test]
fn experts_in_int8_have_groups_and_other_layers_a_scale_for_each_row() {
    let server = Server::start();
    let checkpoint = Tiny::new("qwen3_next").upload(&server);
    let job = server.run_on(&checkpoint, &json!({"runtime": "vllm"}));
    let config: Value = serde_json::from_slice(&server.download(&job, "config.json")).unwrap();
    let groups = config["quantization_config"]["config_groups"].as_object().unwrap();
    let mut found = Vec::from_iter(groups.values().map(|group| {
        let has_experts = group["targets"].to_string().contains("experts");
        (group["weights"]["strategy"].as_str().unwrap(), has_experts)
    }));
    found.sort_unstable();
    assert_eq!(found, [("channel", false), ("group", true)], "{groups:?}");
}

/// gpt-oss stores its experts stacked and transposed. With all else kept, any gain is theirs.
#[test]
fn stacked_experts_are_calibrated_and_take_part_in_a_budget() {
    let server = Server::start();
    let checkpoint = Tiny::new("gpt_oss").upload(&server);
    let rules = json!([{"match": "*{self_attn,embed_tokens}*", "scheme": "keep"}]);
    let options = evaluated(json!({"scheme": "int4", "rules": rules}));
    let searched = server.run_on(&checkpoint, &options);
    let better = server.run_on(&checkpoint, &calibrated(options.clone()));
    assert!(divergence(&better) < 0.8 * divergence(&searched), "{better} against {searched}");

    let limit = better["summary"]["output_bytes"].as_u64().unwrap() + 6000;
    let larger =
        server.run_on(&checkpoint, &calibrated(merged(options, json!({"target_bytes": limit}))));
    assert!(larger["summary"]["output_bytes"].as_u64().unwrap() <= limit);
    assert!(divergence(&larger) < divergence(&better));
}

#[test]
fn a_sequence_may_be_as_long_as_the_model_allows() {
    let (server, tiny) = (Server::start(), Tiny::new("mistral"));
    let checkpoint = tiny.upload(&server);
    let length = |options| {
        let job = server.run_on(&checkpoint, &evaluated(options));
        job["model_quality"]["sequence_length"].as_u64().unwrap()
    };
    // The model's window has 32 tokens, and its context 64.
    assert!(length(json!({})) <= 32 && length(json!({"sequence_length": 64})) > 32);
    for (options, words) in [
        (json!({"evaluate": true, "sequence_length": 65}), "at most 64"),
        (json!({"evaluate": true, "sequence_length": 4096}), "16 to 2048"),
        (json!({"sequence_length": 64}), "applies to"),
    ] {
        assert_problem(tiny.send(&server, "/jobs", &options), 422, "invalid_option", &[words]);
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name_but_the_model_still_quantizes() {
    let server = Server::start();
    for (family, key, value) in [
        ("llama", "partial_rotary_factor", json!(0.5)),
        ("llama", "is_causal", json!(false)),
        ("qwen3", "per_layer_config", json!({"1": {"head_dim": 8}})),
        ("gemma3_text", "attn_logit_softcapping", json!(50.0)),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "n_group", json!(3)),
        ("qwen3_next", "layer_types", json!(["mamba", "full_attention"])),
        ("qwen3_next", "num_experts_per_tok", json!(5)),
        ("mamba2", "time_step_limit", json!([0.0])),
    ] {
        let tiny = Tiny::new(family).with("config.json", json!({key: value}));
        let refused = tiny.send(&server, "/jobs", &json!({"evaluate": true}));
        assert_problem(refused, 422, "unsupported_architecture", &[key]);
        let plan = body(tiny.send(&server, "/plans", &json!({})), 200);
        assert!(field_of_each(&plan["blockers"], "code").is_empty(), "{key}");
    }
}
