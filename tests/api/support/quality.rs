//! Checks of calibration's quality, which run on the CPU and on a GPU.

use serde_json::{Value, json};

use super::client::{body, field_of_each};
use super::server::Server;
use super::tiny::{Tiny, calibrated, divergence, merged, prose};

pub fn size(job: &Value) -> u64 {
    job["summary"]["output_bytes"].as_u64().unwrap()
}

pub fn assert_calibration_helps(server: &Server) {
    let cases = [
        ("llama", json!({"scheme": "q4_0"})),
        ("mistral", json!({"scheme": "nvfp4", "format": "compressed-tensors"})),
        ("qwen2", json!({"scheme": "int4", "symmetric": false, "format": "compressed-tensors"})),
        ("qwen3", json!({"scheme": "int4", "group_size": 40})),
        ("mistral", json!({"scheme": "fp8", "format": "burnpack"})),
        ("mistral", json!({"scheme": "iq4_nl"})),
    ];
    for (family, options) in cases {
        let checkpoint = Tiny::new(family).upload(server);
        let options = merged(options, json!({"evaluation_text": prose("évaluation", 12)}));
        let plain = server.run_on(&checkpoint, &merged(options.clone(), json!({"effort": "fast"})));
        let better = server.run_on(&checkpoint, &calibrated(options.clone()));
        let (before, after) = (divergence(&plain), divergence(&better));
        assert!(0.0 < after && after < 0.8 * before, "{options}: {after} against {before}");

        let pair =
            json!({"original_id": checkpoint, "quantized_id": better["output_checkpoint_id"]});
        let comparison = body(server.post("/comparisons?wait=60", &json!({"rows": [pair]})), 202);
        let [read_back, reported] = [&comparison["rows"][0], &better["summary"]]
            .map(|figures| figures["rmse"].as_f64().unwrap());
        assert!(
            (read_back / reported - 1.0).abs() < 1e-4,
            "{options}: {read_back} against {reported}"
        );
    }
}

pub fn assert_best_helps(server: &Server) {
    let cases = [
        ("llama", json!({"scheme": "q4_0"})),
        ("phi3", json!({"scheme": "int4", "format": "compressed-tensors"})),
    ];
    for (family, options) in cases {
        let checkpoint = Tiny::new(family).upload(server);
        let text = json!({"calibration": "builtin", "evaluation_text": prose("best", 40)});
        let options = merged(options, text);
        // In so small a model chance moves one job's divergence by a fifth, so three are added up.
        let [usual, best] = ["calibrated", "best"].map(|effort| {
            [1536, 2048, 3072].map(|tokens| {
                let choice = json!({"effort": effort, "calibration_tokens": tokens});
                server.run_on(&checkpoint, &merged(options.clone(), choice))
            })
        });
        let [before, after] = [&usual, &best].map(|jobs| jobs.iter().map(divergence).sum::<f64>());
        assert!(after < 0.9 * before, "{family}: {after} against {before}");
        assert_eq!(
            field_of_each(&server.report(&best[0])["stages"], "stage"),
            ["gradients", "calibrate", "evaluate", "baseline"]
        );
    }
}

pub fn assert_repeats(server: &Server) {
    let (tiny, options) = (Tiny::new("qwen3"), calibrated(json!({"scheme": "int4"})));
    let checkpoint = tiny.upload(server);
    let first = server.run_on(&checkpoint, &options);
    assert_eq!(first["options"]["calibration"], "sampled");
    let used = |reused| json!({"text": "sampled", "tokens": 256, "reused_notes": reused});
    assert_eq!(server.report(&first)["calibration"], used(false));
    for (input, reused) in [(&checkpoint, true), (&tiny.upload(server), false)] {
        let again = server.run_on(input, &options);
        assert_eq!(
            (&again["files"], &server.report(&again)["calibration"]),
            (&first["files"], &used(reused))
        );
    }
    let cached = merged(options.clone(), json!({"cache": true}));
    assert_eq!(server.run_on(&checkpoint, &cached)["cached"], true);
    let builtin = server.run_on(&checkpoint, &merged(options, json!({"calibration": "Builtin"})));
    assert_eq!(server.report(&builtin)["calibration"]["reused_notes"], false);
    assert_ne!(builtin["files"], first["files"]);
}

pub fn assert_calibrated_budget_beats_a_mix(server: &Server) {
    let checkpoint = Tiny::new("mistral").upload(server);
    let options = calibrated(json!({"format": "gguf", "evaluation_text": prose("budget", 20)}));
    let uniform = server.run_on(&checkpoint, &merged(options.clone(), json!({"scheme": "q5_1"})));
    let options = merged(options, json!({"target_bytes": size(&uniform)}));
    let [fitted, again] = [(); 2].map(|()| server.run_on(&checkpoint, &options));
    assert!(size(&fitted) <= size(&uniform) && divergence(&fitted) < divergence(&uniform));
    assert_eq!(fitted["files"], again["files"]);
}
