//! A server on the GPU against one on the CPU.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::client::{body, succeeded};
use crate::support::files::Model;
use crate::support::llama::Llama;
use crate::support::quality;
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, divergence, merged, prose};

fn every_option_set() -> Vec<Value> {
    let schemes = [
        "int8",
        "int4",
        "int2",
        "ternary",
        "fp8",
        "fp8_block",
        "nvfp4",
        "mxfp4",
        "mxfp8",
        "custom",
    ];
    let asymmetric =
        ["int8", "int4", "int2"].map(|scheme| json!({"scheme": scheme, "symmetric": false}));
    let bases = schemes.map(|scheme| json!({"scheme": scheme})).into_iter().chain(asymmetric);
    let with_effort = |base: Value| {
        ["fast", "search"].map(|effort| {
            let mut options = base.clone();
            options["effort"] = effort.into();
            options
        })
    };
    let thresholds = ["absmax", "absmean", "percentile", "mean_std", "manual"];
    let ternary = thresholds
        .map(|rule| json!({"scheme": "ternary", "threshold": rule, "threshold_value": 0.5}));
    bases.flat_map(with_effort).chain(ternary).collect()
}

fn assert_same_digests(file: &[u8]) {
    let (gpu, cpu) = (Server::with_flags(&["--device", "cuda"]), Server::start());
    let uploads = [&gpu, &cpu].map(|server| (server, json!(server.upload(file))));
    for (options, float) in every_option_set().iter().zip(["f32", "bf16", "f16"].iter().cycle()) {
        let [on_gpu, on_cpu] = uploads.each_ref().map(|(server, checkpoint)| {
            let job = server.run_on(checkpoint, options);
            let plain = server.run_on(&job["output_checkpoint_id"], &json!({"scheme": float}));
            (job, plain)
        });
        assert_eq!(json!([on_gpu.0["device"], on_cpu.0["device"]]), json!(["cuda:0", "cpu"]));
        assert_eq!(on_gpu.0["files"], on_cpu.0["files"], "{options}");
        assert_eq!(on_gpu.1["files"], on_cpu.1["files"], "{options} to {float}");
        let [a, b] = [&on_gpu.0, &on_cpu.0].map(|job| job["summary"]["rmse"].as_f64().unwrap());
        assert!((a / b - 1.0).abs() < 1e-5, "{options}: {a} against {b}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_digests_match_on_ragged_shapes() {
    let model = Model::default()
        .random("odd", &[129, 225])
        .random_as("conv", Dtype::F16, &[33, 3, 7, 7])
        .random_as("chunks", Dtype::BF16, &[1301, 4099])
        .random_as("long_row", Dtype::BF16, &[1, 4_200_001])
        .random_as("wide", Dtype::F64, &[5, 1024]);
    assert_same_digests(&model.file());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_digests_match_in_compressed_tensors() {
    let linear = |model: Model, name| {
        model.random_as(&format!("model.layers.0.mlp.{name}.weight"), Dtype::BF16, &[384, 640])
    };
    let weights = ["gate_proj", "up_proj"].into_iter().fold(Model::default(), linear).file();
    let config = br#"{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}"#;
    let folder = [("model.safetensors", &weights[..]), ("config.json", config)];
    let servers = [Server::with_flags(&["--device", "cuda"]), Server::start()];
    for mut options in every_option_set() {
        if options["scheme"] == "ternary" || options["scheme"] == "custom" {
            continue;
        }
        options["format"] = "compressed-tensors".into();
        let [on_gpu, on_cpu] = servers.each_ref().map(|server| {
            let job = server.run_folder(&folder, &options);
            let plain = server.run_on(&job["output_checkpoint_id"], &json!({"scheme": "bf16"}));
            json!([job["files"], plain["files"]])
        });
        assert_eq!(on_gpu, on_cpu, "{options}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_digests_match_in_gguf() {
    let server = Server::with_flags(&["--device", "cuda"]);
    let schemes = server.read("/schemes");
    for scheme in
        schemes["items"].as_array().unwrap().iter().filter(|scheme| scheme["formats"][0] == "gguf")
    {
        let [on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| {
            let options = json!({"scheme": scheme["name"], "effort": "search", "device": device, "cache": false});
            let job =
                succeeded(body(Llama::new().send(&server, "/jobs?wait=300", &[], &options), 202));
            assert!(job["device"].as_str().unwrap().starts_with(device));
            let plain = server
                .run_on(&job["output_checkpoint_id"], &json!({"scheme": "bf16", "device": device}));
            json!([job["files"], plain["files"]])
        });
        assert_eq!(on_gpu, on_cpu, "{scheme}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_writes_mlx_and_serving_scales_and_judges_pairs_as_the_cpu_does() {
    let server = Server::with_flags(&["--device", "cuda"]);
    let original = Tiny::new("qwen2").upload(&server);
    let on_both = |options: Value| {
        ["cuda", "cpu"].map(|device| {
            server.run_on(&original, &merged(options.clone(), json!({"device": device})))
        })
    };
    for scheme in ["int2", "int3", "int4", "int5", "int6", "int8", "mxfp4", "mxfp8", "nvfp4"] {
        let [on_gpu, on_cpu] = on_both(json!({"scheme": scheme, "format": "mlx"}));
        assert_eq!(on_gpu["files"], on_cpu["files"], "{scheme}");
    }
    let text = json!({"evaluation_text": prose("evaluation", 12), "calibration": "builtin", "calibration_tokens": 512});
    for options in [
        json!({"runtime": "mlx", "effort": "calibrated"}),
        json!({"runtime": "vllm", "scheme": "fp8", "activations": "static", "kv_cache": "fp8"}),
        json!({"runtime": "vllm", "scheme": "nvfp4", "activations": "dynamic"}),
    ] {
        let [on_gpu, on_cpu] = on_both(merged(options.clone(), text.clone()));
        assert!((divergence(&on_gpu) / divergence(&on_cpu) - 1.0).abs() < 0.25, "{options}");
    }
    let [_, on_cpu] = on_both(json!({"scheme": "q4_0", "evaluate": true}));
    let row = json!({"original_id": original, "quantized_id": on_cpu["output_checkpoint_id"]});
    let comparison =
        body(server.post("/comparisons?wait=60", &json!({"rows": [row], "evaluate": true})), 202);
    assert!((divergence(&comparison["rows"][0]) / divergence(&on_cpu) - 1.0).abs() < 0.01);
}

#[test]
#[ignore = "needs a GPU, and a safetensors file in QUANTD_TEST_WEIGHTS"]
fn gpu_digests_match_on_real_weights() {
    assert_same_digests(&std::fs::read(std::env::var("QUANTD_TEST_WEIGHTS").unwrap()).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_calibrates_evaluates_and_keeps_its_results_apart() {
    let start = || Server::with_flags(&["--device", "cuda"]);
    quality::assert_calibration_helps(&start());
    quality::assert_best_helps(&start());
    quality::assert_repeats(&start());
    quality::assert_calibrated_budget_beats_a_mix(&start());

    let server = start();
    let checkpoint = Tiny::new("llama").upload(&server);
    for device in ["cuda", "cpu"] {
        let job = server.run_on(&checkpoint, &calibrated(json!({"device": device, "cache": true})));
        assert_eq!(job["cached"], false, "{device}");
    }
    let [on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| {
        let options = json!({"scheme": "int4", "evaluate": true, "device": device});
        divergence(&server.run_on(&checkpoint, &options))
    });
    assert!((on_gpu / on_cpu - 1.0).abs() < 1e-3, "{on_gpu} against {on_cpu}");
}

/// The two devices round differently, so their results are alike only in quality.
fn assert_calibrates_as_the_cpu_does(server: &Server, folder: &Path) {
    let names = ["config.json", "model.safetensors", "tokenizer.json"];
    let contents = names.map(|name| std::fs::read(folder.join(name)).unwrap());
    let files = Vec::from_iter(names.into_iter().zip(contents.iter().map(Vec::as_slice)));
    let run = |device: &str, effort: &str, text: &str| {
        let options = json!({
            "scheme": "int4",
            "effort": effort,
            "calibration": text,
            "calibration_tokens": 1024,
            "sequence_length": 16,
            "evaluation_text": prose("family", 40),
            "device": device,
        });
        server.run_folder(&files, &options)
    };
    let [on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| run(device, "best", "builtin"));
    let ratio = |figure: &str| {
        let [a, b] = [&on_gpu, &on_cpu].map(|job| job["model_quality"][figure].as_f64().unwrap());
        a / b
    };
    let [perplexity, divergence] = ["original_perplexity", "kl_divergence"].map(ratio);
    println!("{folder:?}: {divergence:.3} times the CPU's divergence");
    assert!((perplexity - 1.0).abs() < 1e-3, "{perplexity}");
    assert!((0.67..1.5).contains(&divergence), "{divergence}");
    let [first, second] = [(); 2].map(|()| run("cuda", "calibrated", "sampled"));
    assert_eq!(first["files"], second["files"]);
}

#[test]
#[ignore = "needs a GPU, and a folder of tiny models in QUANTD_TEST_FAMILIES"]
fn gpu_calibrates_and_evaluates_every_family() {
    let server = Server::with_flags(&["--device", "cuda"]);
    let entries = std::fs::read_dir(std::env::var("QUANTD_TEST_FAMILIES").unwrap()).unwrap();
    let folders = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let (passed, failed): (Vec<_>, Vec<_>) = folders.partition(|folder| {
        let check = || assert_calibrates_as_the_cpu_does(&server, folder);
        catch_unwind(AssertUnwindSafe(check)).is_ok()
    });
    assert!(!passed.is_empty() && failed.is_empty(), "{failed:?}");
}
