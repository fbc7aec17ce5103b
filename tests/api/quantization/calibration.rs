//! Jobs that run the model: calibration and evaluation.

use reqwest::blocking::multipart;
use serde_json::{Value, json};

use crate::support::backend::Backend;
use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{sha256, small};
use crate::support::quality::{assert_best_helps, assert_calibration_helps, assert_repeats};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, divergence, merged, prose};

#[test]
fn calibration_lowers_the_divergence_and_reports_the_error_of_what_it_stored() {
    assert_calibration_helps(&Server::start());
}

#[test]
fn the_best_effort_does_less_damage_and_says_where_it_approximates() {
    let server = Server::start();
    assert_best_helps(&server);
    for (family, approximates) in [("qwen3", false), ("qwen3_next", true)] {
        let job = server
            .run_on(&Tiny::new(family).upload(&server), &calibrated(json!({"effort": "best"})));
        assert_eq!(
            field_of_each(&job["warnings"], "code").contains(&"approximate_gradients"),
            approximates
        );
    }
}

#[test]
fn the_same_input_gives_the_same_bytes_with_or_without_the_notes() {
    assert_repeats(&Server::start());
}

#[test]
fn a_text_file_calibrates_alike_however_it_was_saved_and_is_echoed_as_its_digest() {
    let (server, text) = (Server::start(), prose("naïve café", 80_000));
    let checkpoint = Tiny::new("qwen2").upload(&server);
    let clean = server.run_on(&checkpoint, &calibrated(json!({"calibration": text})));
    assert_eq!(clean["options"]["calibration"], format!("sha256:{}", sha256(text.as_bytes())));
    assert_eq!(server.report(&clean)["calibration"]["text"], "own");

    let send = |text: String| {
        let form = multipart::Form::new()
            .part("calibration", multipart::Part::text(text).file_name("My Text.TXT"));
        let form = form
            .text("effort", "calibrated")
            .text("calibration_tokens", "256")
            .text("cache", "false");
        let form = form.text("checkpoint_id", checkpoint.as_str().unwrap().to_owned());
        server.request(reqwest::Method::POST, "/jobs?wait=300").multipart(form).send().unwrap()
    };
    let saved = send(format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(succeeded(body(saved, 202))["files"], clean["files"]);
    assert_problem(send(String::new()), 422, "invalid_option", &["empty"]);
}

#[test]
fn the_divergence_gates_a_job_and_leads_its_reports() {
    let server = Server::start();
    let checkpoint = Tiny::new("llama").upload(&server);
    let gated =
        json!({"limits": {"max_kl_divergence": 1e-4}, "evaluation_text": prose("gate", 12)});
    let [exact, rough] = ["f32", "q4_0"].map(|scheme| {
        server.run_on(
            &checkpoint,
            &merged(gated.clone(), json!({"scheme": scheme, "format": "gguf"})),
        )
    });
    let quality = &exact["model_quality"];
    assert_eq!((divergence(&exact), &quality["top1_agreement"]), (0.0, &json!(1.0)));
    assert_eq!(quality["original_perplexity"], quality["quantized_perplexity"]);
    assert_eq!(server.get(&format!("/jobs/{}/verdict", id(&exact))).status(), 200);
    let verdict = server.get(&format!("/jobs/{}/verdict", id(&rough)));
    assert_problem(verdict, 422, "limits_missed", &["max_kl_divergence"]);

    let rows = json!({"rows": [{"job_id": exact["id"]}, {"job_id": rough["id"]}]});
    let comparison = body(server.post("/comparisons?wait=60", &rows), 202);
    assert_eq!(comparison["rows"][1]["model_quality"], rough["model_quality"]);
    for path in
        [format!("/jobs/{}/report", id(&rough)), format!("/comparisons/{}", id(&comparison))]
    {
        let page = server.get(&format!("{path}?format=html")).text().unwrap();
        assert!(
            page.find("KL divergence").unwrap() < page.find("Relative error").unwrap(),
            "{path}"
        );
    }
}

#[test]
fn each_stages_seconds_are_in_the_reports_the_metrics_and_the_log() {
    // In a cluster, the worker has these metrics and the server does not.
    let server = Server::on(Backend::embedded(), &["--log-format", "json"]);
    let checkpoint = Tiny::new("llama").upload(&server);
    let options = calibrated(json!({"evaluation_text": prose("time", 12)}));
    let job = server.run_on(&checkpoint, &options);
    let stages = server.report(&job)["stages"].clone();
    assert_eq!(field_of_each(&stages, "stage"), ["sample", "calibrate", "evaluate", "baseline"]);
    let reused = server.run_on(&checkpoint, &merged(options, json!({"cache": true})));
    assert_eq!(server.report(&reused)["stages"], stages);

    let read = |path: &str| server.get(path).text().unwrap();
    let pages = ["text", "markdown", "html"]
        .map(|format| read(&format!("/jobs/{}/report?format={format}", id(&job))));
    let metrics = read("/metrics");
    let metric = |kind: &str, stage: &str| -> f64 {
        let name = format!("quantd_stage_seconds_{kind}{{stage=\"{stage}\"}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&name)).expect(&metrics).parse().unwrap()
    };
    let log: Vec<Value> =
        server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for timed in stages.as_array().unwrap() {
        let stage = timed["stage"].as_str().unwrap();
        let seconds = timed["seconds"].as_f64().unwrap();
        assert!(seconds > 0.0);
        assert!(
            pages.iter().all(|page| page.contains(&format!("{stage}: {seconds:.2} s"))),
            "{timed}"
        );
        assert_eq!([metric("count", stage), metric("sum", stage)], [1.0, seconds]);
        let line = log.iter().find(|line| line["span"]["stage"] == stage).unwrap();
        assert_eq!(line["spans"][0]["job.id"], job["id"]);
    }
}

#[test]
fn what_cannot_be_run_is_refused_on_submit() {
    let (server, text) = (Server::start(), prose("seen", 14));
    let response =
        server.post_form("/jobs", &[("model.safetensors", &small())], &json!({"evaluate": true}));
    assert_problem(response, 422, "unsupported_architecture", &["config.json", "qwen3"]);

    let config = |changes| Tiny::new("qwen3").with("config.json", changes);
    let tokenizer = |changes| Tiny::new("qwen3").with("tokenizer.json", changes);
    let growing = json!({"type": "Replace", "pattern": {"String": "e"}, "content": "eeeeeeeee"});
    let models = [
        (config(json!({"model_type": "gpt2"})), "unsupported_architecture", "gpt2"),
        (config(json!({"hidden_act": "gelu"})), "unsupported_architecture", "hidden_act"),
        (
            config(json!({"rope_parameters": {"rope_type": "longrope"}})),
            "unsupported_architecture",
            "longrope",
        ),
        (config(json!({"num_hidden_layers": 3})), "missing_tensors", "layers.2"),
        (config(json!({"vocab_size": 4_000_000})), "shape_mismatch", "embed_tokens"),
        (tokenizer(json!({"model": 3})), "unsupported_tokenizer", "tokenizer.json"),
        (
            tokenizer(json!({"model": {"type": "BPE", "vocab": {"e": 999}, "merges": []}})),
            "unsupported_tokenizer",
            "999",
        ),
        (
            tokenizer(json!({"normalizer": {"type": "Sequence", "normalizers": vec![growing; 9]}})),
            "unsupported_tokenizer",
            "times as long",
        ),
    ];
    for (model, code, word) in models {
        assert_problem(
            model.send(&server, "/jobs", &json!({"evaluate": true})),
            422,
            code,
            &[word],
        );
    }

    let options = [
        (json!({"effort": "search", "calibration": "sampled"}), "effort=calibrated"),
        (calibrated(json!({"calibration": "sampeld"})), "did you mean `sampled`"),
        (calibrated(json!({"calibration_tokens": (1 << 20) + 1})), "1048576"),
        (calibrated(json!({"scheme": "ternary"})), "calibrated serves"),
        (json!({"evaluation_text": "test.txt"}), "@text.txt"),
        (calibrated(json!({"calibration": text, "evaluation_text": text})), "same passages"),
    ];
    for (options, words) in options {
        assert_problem(
            Tiny::new("qwen3").send(&server, "/jobs", &options),
            422,
            "invalid_option",
            &[words],
        );
    }
    let dropping =
        json!({"evaluate": true, "rules": [{"match": "model.norm.weight", "scheme": "drop"}]});
    assert_problem(
        Tiny::new("qwen3").send(&server, "/jobs", &dropping),
        422,
        "missing_tensors",
        &["model.norm"],
    );
    assert_eq!(server.read("/jobs")["items"], json!([]));
}

#[test]
fn the_plan_states_the_text_and_the_memory_and_broken_weights_fail_the_job() {
    let (server, mut tiny) = (Server::start(), Tiny::new("qwen3"));
    let plan = |options| body(tiny.send(&server, "/plans", &options), 200);
    let [little, much] =
        [256, 1 << 20].map(|tokens| plan(calibrated(json!({"calibration_tokens": tokens}))));
    assert_eq!(little["calibration"], "sampled");
    assert!(much["memory_bytes"].as_u64() > little["memory_bytes"].as_u64());
    assert_eq!(plan(json!({}))["memory_bytes"], Value::Null);
    let short = plan(json!({"effort": "calibrated", "calibration": prose("short", 12)}));
    assert!(field_of_each(&short["warnings"], "code").contains(&"short_calibration_text"));

    // The file ends with the last norm's gains, which no kernel looks at.
    let weights = tiny.0.get_mut("model.safetensors").unwrap();
    *weights.last_chunk_mut().unwrap() = half::bf16::NAN.to_le_bytes();
    for options in [calibrated(json!({})), json!({"evaluation_text": prose("nan", 12)})] {
        let job = body(tiny.send(&server, "/jobs?wait=300", &options), 202);
        assert_eq!(job["error"]["code"], "non_finite_weights", "{job}");
    }
}
