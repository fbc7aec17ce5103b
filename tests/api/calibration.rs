//! Jobs that run the model: calibration and evaluation.

use std::collections::BTreeMap;

use reqwest::blocking::{Response, multipart};
use serde_json::{Value, json};

use crate::backend::Backend;
use crate::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::files::{sha256, small};
use crate::server::Server;

/// A folder of `tests/fixtures/models`, whose tokens are bytes.
pub struct Tiny(pub BTreeMap<&'static str, Vec<u8>>);

impl Tiny {
    pub fn new(family: &str) -> Self {
        let read =
            |folder, name| std::fs::read(format!("tests/fixtures/models/{folder}/{name}")).unwrap();
        let files =
            [(family, "config.json"), (family, "model.safetensors"), (".", "tokenizer.json")];
        Self(files.into_iter().map(|(folder, name)| (name, read(folder, name))).collect())
    }

    pub fn with(mut self, file: &'static str, changes: Value) -> Self {
        let document = serde_json::from_slice(&self.0[file]).unwrap();
        self.0.insert(file, merged(document, changes).to_string().into());
        self
    }

    pub fn send(&self, server: &Server, route: &str, options: &Value) -> Response {
        let files: Vec<_> = self.0.iter().map(|(name, bytes)| (*name, &bytes[..])).collect();
        server.post_form(route, &files, options)
    }

    pub fn upload(&self, server: &Server) -> Value {
        body(self.send(server, "/checkpoints", &json!({})), 201)["id"].clone()
    }
}

pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

pub fn prose(topic: &str, lines: usize) -> String {
    (0..lines)
        .map(|line| {
            format!("{} {topic} {}\n", &sha256(topic.as_bytes())[line % 50..][..6], line * 37)
        })
        .collect()
}

pub fn calibrated(options: Value) -> Value {
    merged(json!({"effort": "calibrated", "calibration_tokens": 256}), options)
}

pub fn divergence(job: &Value) -> f64 {
    job["model_quality"]["kl_divergence"].as_f64().unwrap()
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

#[test]
fn calibration_lowers_the_divergence_and_reports_the_error_of_what_it_stored() {
    assert_calibration_helps(&Server::start());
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
