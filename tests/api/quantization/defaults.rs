//! What a job does with no option but its scheme, and how its result is judged.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded, tensor};
use crate::support::files::small;
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, divergence, merged};

fn warnings(answer: &Value) -> Vec<&str> {
    field_of_each(&answer["warnings"], "code")
}

#[test]
fn auto_calibrates_under_8_bits_what_can_be_run_and_says_why_it_does_not() {
    let (server, tiny) = (Server::start(), Tiny::new("qwen3"));
    let plan = |model: &Tiny, options| body(model.send(&server, "/plans", &options), 200);
    for (options, effort) in [
        (json!({"scheme": "int4"}), "calibrated"),
        (json!({"scheme": "q4_0"}), "calibrated"),
        (json!({"runtime": "mlx"}), "calibrated"),
        (json!({"rules": [{"match": "*.down_proj.*", "scheme": "int4"}]}), "calibrated"),
        (json!({"scheme": "int8", "calibration": "builtin"}), "calibrated"),
        (json!({}), "search"),
        (json!({"scheme": "q8_0"}), "search"),
        (json!({"scheme": "ternary"}), "search"),
        (json!({"scheme": "int4", "effort": "search"}), "search"),
        (json!({"runtime": "vllm", "kv_cache": "fp8", "calibration": "builtin"}), "search"),
    ] {
        let plan = plan(&tiny, options.clone());
        assert_eq!((&plan["effort"], &plan["blockers"]), (&json!(effort), &json!([])), "{options}");
        assert!(!warnings(&plan).contains(&"rounded_plainly"), "{options}");
    }
    let [cpu, gpu] =
        ["cpu", "cuda"].map(|device| plan(&tiny, json!({"scheme": "int4", "device": device})));
    assert_eq!([&cpu["calibration_tokens"], &gpu["calibration_tokens"]], [16_384, 131_072]);
    assert_eq!(gpu["estimated_for"], "a GPU");
    assert!(cpu["estimated_seconds"].as_f64().unwrap() >= 1.0);

    let odd = Tiny::new("qwen3").with("config.json", json!({"hidden_act": "gelu"}));
    let job = succeeded(body(odd.send(&server, "/jobs?wait=60", &json!({"scheme": "int4"})), 202));
    assert_eq!(server.report(&job)["effort"], "search");
    let place = warnings(&job).iter().position(|code| *code == "rounded_plainly").unwrap();
    assert!(job["warnings"][place]["message"].as_str().unwrap().contains("hidden_act"));
    let insisting =
        odd.send(&server, "/jobs", &json!({"scheme": "int4", "calibration": "builtin"}));
    assert_problem(insisting, 422, "unsupported_architecture", &["hidden_act"]);

    let (checkpoint, options) = (
        server.upload(&small()).into(),
        json!({"scheme": "int4", "effort": "auto", "cache": true}),
    );
    assert!(!warnings(&server.run_on(&checkpoint, &options)).contains(&"rounded_plainly"));
    assert_eq!(server.run_on(&checkpoint, &options)["cached"], true);
}

#[test]
fn a_calibrated_job_is_graded_beside_plain_rounding_and_says_how_to_run_its_result() {
    let server = Server::start();
    let checkpoint = Tiny::new("qwen3").upload(&server);
    let options = json!({"scheme": "int4", "runtime": "vllm", "sequence_length": 32});
    let job = server.run_on(&checkpoint, &calibrated(options.clone()));
    let (quality, report) = (&job["model_quality"], server.report(&job));
    let plain =
        server.run_on(&checkpoint, &merged(options, json!({"effort": "search", "evaluate": true})));
    assert_eq!(quality["plain_kl_divergence"], divergence(&plain));
    assert_eq!(plain["options"]["signed_scales"], true);

    let sequences: Vec<f64> =
        serde_json::from_value(report["sequence_kl_divergences"].clone()).unwrap();
    assert_eq!(sequences.len(), 76);
    assert_eq!(
        quality["worst_sequence_kl_divergence"],
        sequences.iter().copied().fold(0.0, f64::max)
    );
    assert!((sequences.iter().sum::<f64>() / 76.0 / divergence(&job) - 1.0).abs() < 1e-6);

    let grade = format!("Grade {}", quality["grade"].as_str().unwrap());
    for format in ["text", "markdown", "html"] {
        let page =
            server.get(&format!("/jobs/{}/report?format={format}", id(&job))).text().unwrap();
        let places = [grade.as_str(), "plain rounding", "vllm serve .", "Bits"]
            .map(|words| page.find(words).expect(words));
        assert!(places.is_sorted(), "{format}");
    }
}

#[test]
fn a_model_without_a_tokenizer_is_checked_on_text_that_it_writes() {
    let (server, mut tiny) = (Server::start(), Tiny::new("qwen3"));
    tiny.0.remove("tokenizer.json");
    let job = server.run_on(&tiny.upload(&server), &calibrated(json!({"scheme": "int4"})));
    assert_eq!(job["model_quality"]["text"], "sampled");
    assert!(
        divergence(&job) <= 1.05 * job["model_quality"]["plain_kl_divergence"].as_f64().unwrap()
    );
}

#[test]
fn a_broken_result_fails_its_verdict_unless_the_jobs_own_limit_allows_it() {
    let server = Server::start();
    let checkpoint = Tiny::new("llama").upload(&server);
    let wrecking = json!({"scheme": "ternary", "threshold": "absmax", "evaluate": true, "sequence_length": 16});
    let broken = server.run_on(&checkpoint, &wrecking);
    assert_eq!(broken["model_quality"]["grade"], "broken", "{}", broken["model_quality"]);
    assert!(
        warnings(&broken).contains(&"high_divergence")
            && !warnings(&broken).contains(&"high_error")
    );
    let verdict = |job: &Value| server.get(&format!("/jobs/{}/verdict", id(job)));
    assert_problem(verdict(&broken), 422, "limits_missed", &["graded broken", "max_kl_divergence"]);
    let allowed =
        server.run_on(&checkpoint, &merged(wrecking, json!({"limits": {"max_kl_divergence": 50}})));
    assert_eq!(verdict(&allowed).status(), 200);

    let rows = json!({"rows": [{"job_id": broken["id"], "name": "first"}, {"job_id": allowed["id"], "name": "second"}]});
    let comparison = body(server.post("/comparisons?wait=60", &rows), 202);
    assert_eq!(comparison["passed"], false);
    let read = |format| {
        server.get(&format!("/comparisons/{}?format={format}", id(&comparison))).text().unwrap()
    };
    let (text, page) = (read("text"), read("html"));
    assert!(text.contains("first, second: high_divergence") && !text.contains("Total"), "{text}");
    assert!(page.contains("first, second: high_divergence") && !page.contains("point strong"));
}

#[test]
fn a_policys_statistics_are_kept_whatever_their_shape_and_a_plainly_named_matrix_is_not() {
    let statistics = [
        ("obs_std", vec![1, 256]),
        ("policy.normalizer.q99", vec![4, 256]),
        ("policy.gamma", vec![256, 1, 1]),
        ("policy.1.weight", vec![16, 64]),
        ("policy.1.bias", vec![16, 64]),
    ];
    let weights = [("w", vec![4, 256]), ("policy.0.weight", vec![4, 256])];
    let values = Vec::from_iter((0..1024).map(|at| 10f32.powf((at % 256) as f32 / 64.0 - 2.0)));
    let view = |(name, shape): &(&'static str, Vec<usize>)| {
        let bytes = bytemuck::cast_slice(&values[..shape.iter().product()]);
        (*name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    };
    let file = safetensors::serialize(statistics.iter().chain(&weights).map(view), None).unwrap();
    let server = Server::start();
    let checkpoint = server.upload(&file).into();
    let report = |options: Value| server.report(&server.run_on(&checkpoint, &options));
    for options in [
        json!({"runtime": "pytorch"}),
        json!({"scheme": "int4", "format": "burnpack"}),
        json!({"rules": [{"match": "policy.*", "scheme": "int4"}]}),
    ] {
        let report = report(options.clone());
        for (name, _) in &statistics {
            assert_eq!(tensor(&report, name)["reason"], "statistics", "{name}, {options}");
        }
        for (name, _) in &weights {
            assert_eq!(tensor(&report, name)["action"], "quantized", "{name}, {options}");
        }
    }
    let cast = report(json!({"rules": [{"match": "policy.*", "scheme": "bf16"}]}));
    assert_eq!(tensor(&cast, "policy.gamma")["action"], "cast");
    let named = report(json!({"rules": [{"match": "obs_std", "scheme": "int8"}]}));
    assert_eq!(tensor(&named, "obs_std")["action"], "quantized");
}
