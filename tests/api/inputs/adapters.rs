//! The ways in which an adapter reaches a job. The Python tests hold each kind against PEFT.

use std::fs;

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{Model, f32_values, gaussian};
use crate::support::folders::{Folder, borrowed, tar_of};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, merged};

/// Large enough to be merged in several blocks, with a last tile that is not whole.
const SHAPE: [usize; 2] = [300, 1000];
const RANK: usize = 3;

fn base() -> Folder {
    vec![("model.safetensors".into(), Model::default().random("fc.weight", &SHAPE).file())]
}

fn lora(module: &str, [outputs, inputs]: [usize; 2], settings: Value) -> Folder {
    let name = |half| format!("base_model.model.{module}.lora_{half}.weight");
    let factors =
        Model::default().random(&name("A"), &[RANK, inputs]).random(&name("B"), &[outputs, RANK]);
    let settings = merged(json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 6}), settings);
    vec![
        ("adapter_config.json".into(), settings.to_string().into()),
        ("adapter_model.safetensors".into(), factors.file()),
    ]
}

fn store(server: &Server, folder: &Folder) -> Value {
    body(server.post_form("/checkpoints", &borrowed(folder), &json!({})), 201)["id"].clone()
}

fn run(server: &Server, model: &Folder, adapter: &Folder, options: Value) -> Value {
    let fields = [("file", &borrowed(model)[..]), ("adapter", &borrowed(adapter))];
    let options = merged(json!({"scheme": "f32"}), options);
    succeeded(body(server.post_fields("/jobs?wait=60", &fields, &options), 202))
}

#[test]
fn every_way_to_send_an_adapter_gives_the_plain_sum() {
    let home = tempfile::tempdir().unwrap();
    let path = |name: &str| home.path().join(name).display().to_string();
    let adapter = lora("fc", SHAPE, json!({"base_model_name_or_path": path("base")}));
    for (name, folder) in [("base", base()), ("adapter", adapter.clone())] {
        fs::create_dir(path(name)).unwrap();
        folder
            .iter()
            .for_each(|(file, bytes)| fs::write(path(&format!("{name}/{file}")), bytes).unwrap());
    }
    let server = Server::with_flags(&["--source-root", &path("")]);
    let first = run(&server, &base(), &adapter, json!({}));
    assert_eq!(field_of_each(&first["files"], "path"), ["model.safetensors"]);
    let found = f32_values(&server.weights(&first), "fc.weight");
    let [a, b] = [("A", SHAPE[1]), ("B", SHAPE[0])].map(|(half, extent)| {
        gaussian(&format!("base_model.model.fc.lora_{half}.weight"), RANK * extent)
    });
    for (at, weight) in gaussian("fc.weight", found.len()).into_iter().enumerate() {
        let term =
            |k| f64::from(b[at / SHAPE[1] * RANK + k]) * f64::from(a[k * SHAPE[1] + at % SHAPE[1]]);
        let expected = f64::from(weight) + 2.0 * (0..RANK).map(term).sum::<f64>();
        assert!((f64::from(found[at]) - expected).abs() < 1e-5, "{at}");
    }

    let (base_id, adapter_id, none) =
        (store(&server, &base()), store(&server, &adapter), Folder::new());
    let archive = vec![("lora.tar".into(), tar_of(&adapter))];
    for (model, adapter, options) in [
        (&[base(), adapter.clone()].concat(), &none, json!({})),
        (&base(), &archive, json!({})),
        (&base(), &none, json!({"adapter_source": path("adapter")})),
        (&none, &adapter, json!({"checkpoint_id": base_id})),
        (&none, &adapter, json!({"source": path("base")})),
        (&none, &none, json!({"checkpoint_id": base_id, "adapter_id": adapter_id})),
        (&adapter, &none, json!({})),
        (&none, &none, json!({"checkpoint_id": adapter_id})),
        (&none, &none, json!({"source": path("adapter")})),
    ] {
        let job = run(&server, model, adapter, merged(options.clone(), json!({"cache": false})));
        assert_eq!(job["files"], first["files"], "{options}");
    }
    let plan = server.post("/plans", &json!({"source": path("adapter")}));
    assert!(body(plan, 200)["adapter"].as_str().unwrap().contains("is merged into"));
    let (name, weights) = &adapter[1];
    let start = [(&adapter[0].0[..], &adapter[0].1[..]), (name, &weights[..1000])];
    let options = json!({"checkpoint_id": base_id, "lengths": {name: weights.len()}});
    assert_eq!(
        body(server.post_fields("/plans", &[("adapter", &start)], &options), 200)["runnable"],
        true
    );
}

#[test]
fn the_cache_tells_adapters_apart_and_a_sent_one_goes_with_its_job() {
    let server = Server::start();
    let stored = json!({"checkpoint_id": store(&server, &base())});
    let with = |alpha: u32| {
        run(
            &server,
            &Folder::new(),
            &lora("fc", SHAPE, json!({"lora_alpha": alpha})),
            stored.clone(),
        )
    };
    let jobs =
        [run(&server, &Folder::new(), &Folder::new(), stored.clone()), with(6), with(9), with(6)];
    assert_eq!(jobs.each_ref().map(|job| job["cached"] == true), [false, false, false, true]);
    assert_eq!(
        jobs.each_ref().map(|job| job["files"] == jobs[1]["files"]),
        [false, true, false, true]
    );
    let adapter = format!("/checkpoints/{}", jobs[2]["adapter_id"].as_str().unwrap());
    assert_eq!(server.read(&adapter)["files"][0]["path"], "adapter_config.json");
    jobs.iter().for_each(|job| drop(server.delete(&format!("/jobs/{}", id(job)))));
    server.wait_for_files(1);
}

#[test]
fn notes_of_the_base_alone_do_not_serve_a_merged_model() {
    let (server, tiny) = (Server::start(), Tiny::new("llama"));
    let config: Value = serde_json::from_slice(&tiny.0["config.json"]).unwrap();
    let sizes =
        ["hidden_size", "intermediate_size"].map(|key| config[key].as_u64().unwrap() as usize);
    let adapter = lora("model.layers.0.mlp.down_proj", sizes, json!({}));
    let options = calibrated(
        json!({"checkpoint_id": tiny.upload(&server), "scheme": "int8", "sequence_length": 16}),
    );
    for adapter in [Folder::new(), adapter] {
        let job = run(&server, &Folder::new(), &adapter, options.clone());
        assert_eq!(server.report(&job)["calibration"]["reused_notes"], false);
    }
}

#[test]
fn an_adapter_that_cannot_be_merged_is_refused_on_submit_and_nothing_stays() {
    let server = Server::start();
    let named = lora("fc", SHAPE, json!({"base_model_name_or_path": "org/base"}));
    let beside = [base(), named.clone()].concat();
    for (model, adapter, options, code, words) in [
        (&named, Folder::new(), json!({}), "adapter_only", "hf://org/base"),
        (&base(), lora("other", SHAPE, json!({})), json!({}), "adapter_mismatch", "other.weight"),
        (&base(), lora("fc", [8, 8], json!({})), json!({}), "adapter_mismatch", "[300, 1000]"),
        (
            &base(),
            lora("fc", SHAPE, json!({"peft_type": "VERA"})),
            json!({}),
            "unsupported_adapter",
            "VERA",
        ),
        (
            &base(),
            lora("fc", SHAPE, json!({"alpha_pattern": {"(": 1}})),
            json!({}),
            "unsupported_adapter",
            "alpha_pattern",
        ),
        (&base(), named[1..].to_vec(), json!({}), "missing_config", "adapter_config.json"),
        (&beside, named.clone(), json!({}), "ambiguous_weights", "two adapters"),
        (&base(), named.clone(), json!({"adapter_source": "/a"}), "invalid_option", "combined"),
        (
            &base(),
            Folder::new(),
            json!({"adapter": "org/lora"}),
            "invalid_option",
            "adapter_source",
        ),
        (&base(), Folder::new(), json!({"adapter_source": "/a"}), "source_not_allowed", "/a"),
    ] {
        let fields = [("file", &borrowed(model)[..]), ("adapter", &borrowed(&adapter))];
        assert_problem(server.post_fields("/jobs", &fields, &options), 422, code, &[words]);
    }
    server.wait_for_files(0);
}

/// The model, with an adapter under `place` whose update is too small to be found in the weights.
fn with_faint_adapter(place: &str, settings: Value, others: &[&str]) -> Folder {
    let adapter = lora("fc", SHAPE, merged(json!({"lora_alpha": 0.001}), settings));
    let adapter = adapter.into_iter().map(|(path, bytes)| (format!("{place}{path}"), bytes));
    let others = others.iter().map(|path| (path.to_string(), b"{}".to_vec()));
    base().into_iter().chain(adapter).chain(others).collect()
}

#[test]
fn a_faint_adapter_is_left_out_only_where_torchtunes_layout_says_so() {
    let server = Server::start();
    for (others, code, is_merged) in [
        (&[][..], "adapter_may_apply_twice", true),
        (&["adapter_model.pt"], "adapter_left_out", false),
        (&["adapter_model.pt", "original_repo_id.json"], "adapter_left_out", false),
    ] {
        let folder = with_faint_adapter("", json!({}), others);
        let report = server.report(&run(&server, &folder, &Folder::new(), json!({})));
        assert!(field_of_each(&report["warnings"], "code").contains(&code), "{report}");
        assert_eq!(report["adapter"].is_string(), is_merged, "{others:?}");
    }
}

#[test]
fn weights_that_may_or_may_not_hold_their_adapter_are_refused_with_both_ways_out() {
    let server = Server::start();
    let unclear = ["do not show whether", "`--adapter`", "send them without"];
    let pissa = json!({"init_lora_weights": "pissa"});
    for (folder, code, words) in [
        (with_faint_adapter("checkpoint-9/", json!({}), &[]), "ambiguous_weights", unclear),
        (
            with_faint_adapter("", json!({}), &["original_repo_id.json"]),
            "ambiguous_weights",
            unclear,
        ),
        (
            with_faint_adapter("checkpoint-9/", pissa, &[]),
            "unsupported_adapter",
            ["`checkpoint-9/`", "`merge_and_unload`", "send them without"],
        ),
    ] {
        assert_problem(
            server.post_form("/jobs", &borrowed(&folder), &json!({})),
            422,
            code,
            &words,
        );
    }
    let adapter = lora("fc", SHAPE, json!({"lora_alpha": 0.001}));
    let job =
        run(&server, &with_faint_adapter("checkpoint-9/", json!({}), &[]), &adapter, json!({}));
    assert!(server.report(&job)["adapter"].is_string());
}

#[test]
fn an_adapter_of_another_architecture_or_depth_is_refused() {
    let server = Server::start();
    let module = |layer: usize| format!("model.layers.{layer}.self_attn.k_proj");
    let layer = |model: Model, at| model.random(&format!("{}.weight", module(at)), &SHAPE);
    let weights = (0..2).fold(Model::default(), layer).file();
    let every_layer = json!({"target_modules": ["k_proj"]});
    let first_layer = merged(every_layer.clone(), json!({"layers_to_transform": [0]}));
    let multimodal = json!({"model_type": "other", "text_config": {"model_type": "mine"}});
    let none = json!({});
    for (config, trained, settings, refusal) in [
        (&none, &json!({"model_type": "mine2"}), &none, Some("it is for `mine2`")),
        (&none, &json!({"num_hidden_layers": 1}), &none, Some("for 1 layers, and this has 2")),
        (&none, &none, &every_layer, Some("nothing from layer 1 on")),
        (&none, &none, &first_layer, None),
        (&json!({"num_kv_shared_layers": 1}), &none, &every_layer, None),
        (&none, &json!({"model_type": "mine_text"}), &none, None),
        (&none, &multimodal, &none, None),
    ] {
        let config = merged(json!({"model_type": "mine", "num_hidden_layers": 2}), config.clone());
        let model = vec![
            ("config.json".into(), config.to_string().into()),
            ("model.safetensors".into(), weights.clone()),
        ];
        let mut adapter = lora(&module(0), SHAPE, settings.clone());
        adapter.push(("config.json".into(), trained.to_string().into()));
        let Some(words) = refusal else {
            run(&server, &model, &adapter, json!({}));
            continue;
        };
        let fields = [("file", &borrowed(&model)[..]), ("adapter", &borrowed(&adapter))];
        let response = server.post_fields("/jobs", &fields, &json!({}));
        assert_problem(response, 422, "adapter_mismatch", &[words, "Send the model"]);
    }
}
