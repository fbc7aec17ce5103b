//! `target_bytes`.

use serde_json::json;

use crate::support::client::{assert_problem, body, tensor};
use crate::support::files::Model;
use crate::support::quality::{assert_calibrated_budget_beats_a_mix, size};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, divergence, merged, prose};

#[test]
fn any_model_fits_its_budget_and_more_bytes_do_less_damage() {
    let server = Server::start();
    let add =
        |model: Model, layer: usize| model.random(&format!("fc{layer}.weight"), &[16 + layer, 128]);
    let checkpoint = json!(server.upload(&(0..12).fold(Model::default(), add).file()));
    let request = |target: u64| json!({"checkpoint_id": checkpoint, "target_bytes": target});
    let refused = body(server.post("/plans", &request(1)), 200);
    let smallest = refused["output_bytes"].as_u64().unwrap();
    let too_small = server.post("/jobs", &request(smallest - 1));
    assert_problem(too_small, 422, "budget_too_small", &[&smallest.to_string()]);

    let mut last_error = f64::INFINITY;
    for target in [smallest, smallest + 4000, smallest + 16_000, 1 << 40] {
        let plan = body(server.post("/plans", &request(target)), 200);
        let job = server.run_on(&checkpoint, &json!({"target_bytes": target}));
        let bound = plan["output_bytes"].as_u64().unwrap();
        assert!(plan["sizes_are_upper_bounds"] == true && bound <= target);
        assert!((bound - 2000..=bound).contains(&(server.weights(&job).len() as u64)), "{target}");
        let error = job["summary"]["rmse"].as_f64().unwrap();
        assert!(error < last_error, "{target}");
        last_error = error;
    }
    let ternary = server.post("/jobs", &merged(request(smallest), json!({"scheme": "ternary"})));
    assert_problem(ternary, 422, "invalid_option", &["target_bytes"]);
}

#[test]
fn rules_hold_and_fused_siblings_stay_alike() {
    let server = Server::start();
    let checkpoint = Tiny::new("qwen3").upload(&server);
    let rules = json!([{"match": "*.0.self_attn.k_proj.*", "scheme": "int4"}]);
    let options = json!({"format": "compressed-tensors", "rules": rules, "target_bytes": 1 << 30});
    let report = server.report(&server.run_on(&checkpoint, &options));
    for (layer, scheme) in [(0, "int4"), (1, "int8")] {
        for part in ["q", "k", "v"] {
            let name = format!("model.layers.{layer}.self_attn.{part}_proj.weight");
            assert_eq!(tensor(&report, &name)["scheme"], scheme, "{name}");
        }
    }
}

#[test]
fn a_calibrated_budget_does_less_damage_than_a_mix_of_its_size() {
    assert_calibrated_budget_beats_a_mix(&Server::start());
}

#[test]
fn matrices_that_a_server_fuses_get_one_scheme_in_every_format_but_gguf() {
    let server = Server::start();
    let checkpoint = Tiny::new("mistral").upload(&server);
    for options in [
        json!({"scheme": "int4", "target_bytes": 45_000}),
        json!({"scheme": "nvfp4", "format": "burnpack", "target_bytes": 45_000}),
    ] {
        let report = server.report(&server.run_on(&checkpoint, &options));
        for layer in 0..2 {
            let scheme = |module: &str| {
                &tensor(&report, &format!("model.layers.{layer}.{module}_proj.weight"))["scheme"]
            };
            for (first, second) in [
                ("self_attn.q", "self_attn.k"),
                ("self_attn.q", "self_attn.v"),
                ("mlp.gate", "mlp.up"),
            ] {
                assert_eq!(scheme(first), scheme(second), "{options}");
            }
        }
    }
}

#[test]
fn a_budget_with_gradients_beats_a_mix_and_leaves_other_efforts_their_own_bytes() {
    let server = Server::start();
    let [checkpoint, untouched] = [(); 2].map(|()| Tiny::new("mistral").upload(&server));
    let text = json!({"calibration": "builtin", "evaluation_text": prose("budget", 20)});
    let usual = calibrated(merged(text, json!({"format": "gguf", "cache": false})));
    let best = merged(usual.clone(), json!({"effort": "best"}));
    let uniform = server.run_on(&checkpoint, &merged(best.clone(), json!({"scheme": "q5_1"})));
    let [usual, best] = [usual, best].map(|it| merged(it, json!({"target_bytes": size(&uniform)})));
    let [fitted, again] = [(); 2].map(|()| server.run_on(&checkpoint, &best));
    assert!(size(&fitted) <= size(&uniform) && divergence(&fitted) < divergence(&uniform));
    assert_eq!(fitted["files"], again["files"]);

    let [after, alone] = [&checkpoint, &untouched].map(|input| server.run_on(input, &usual));
    assert_eq!(server.report(&after)["calibration"]["reused_notes"], true);
    assert_eq!(after["files"], alone["files"]);
}

#[test]
fn the_smallest_mix_holds_its_limit_on_text_that_did_not_choose_it() {
    let server = Server::start();
    let checkpoint = Tiny::new("llama").upload(&server);
    let run = |options| {
        server.run_on(
            &checkpoint,
            &merged(json!({"evaluation_text": prose("evaluation", 12)}), options),
        )
    };
    let [small, large] = ["int4", "int8"].map(|scheme| run(json!({"scheme": scheme})));
    let limit = divergence(&small) / 4.0;
    let found = run(json!({"smallest": true, "limits": {"max_kl_divergence": limit}}));
    assert!(
        size(&small) < size(&found) && size(&found) < size(&large) && divergence(&found) <= limit
    );

    let tried = server.report(&found)["sizes_tried"].as_array().unwrap().clone();
    let chosen = tried.iter().position(|size| size["chosen"] == true).unwrap();
    assert!(tried.len() > 1 && tried[chosen]["output_bytes"] == size(&found), "{tried:?}");
    assert!(tried[chosen]["held_out_kl_divergence"].as_f64().unwrap() <= limit);
    let fitted = run(json!({"target_bytes": size(&found) * 9 / 10}));
    assert!(divergence(&fitted) > limit);

    let bounded = run(
        json!({"smallest": true, "target_bytes": size(&small), "limits": {"max_kl_divergence": 0}}),
    );
    assert!(size(&bounded) <= size(&small) && bounded["checks"][0]["passed"] == false);
    let unlimited = server.post("/jobs", &json!({"checkpoint_id": checkpoint, "smallest": true}));
    assert_problem(unlimited, 422, "invalid_option", &["max_kl_divergence"]);
}
