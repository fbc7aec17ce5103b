//! `--samples`, and an ONNX file as the input and as the output.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::client::{field_of_each, tensor};
use crate::support::files::{sha256, small};
use crate::support::home::Home;
use crate::support::onnx::{perceptron, samples};
use crate::support::server::Server;

fn home() -> Home {
    let (home, (model, data)) = (Home::new(), perceptron(Some("model.onnx.data")));
    home.write("model.onnx", &model);
    home.write("model.onnx.data", &data);
    home.write("inputs.npz", &samples(1));
    home
}

#[test]
fn a_server_makes_of_a_file_and_samples_what_this_process_does() {
    let (home, server) = (home(), Server::start());
    let run = |output, more: &[&str]| {
        let start = ["quantize", "model.onnx", "--samples", "inputs.npz", "-o", output];
        home.json(&[&start, more].concat())
    };
    let here = run("small.onnx", &[]);
    assert_eq!(here["files"][0]["sha256"], sha256(&home.read("small.onnx")));
    assert_eq!(here["command"], r#"onnxruntime.InferenceSession("small.onnx")"#);
    let there = run("there", &["--server", &server.url, "--report", "there.html"]);
    for key in ["files", "effort", "output_quality"] {
        assert!(!here[key].is_null() && here[key] == there[key], "{key}: {here} {there}");
    }
    assert!(String::from_utf8(home.read("there.html")).unwrap().contains("int8 · onnx"));

    let local = run("both.onnx", &["--scheme", "int8,int4"]);
    let remote = run("both", &["--scheme", "int8,int4", "--server", &server.url]);
    assert_eq!(local["rows"][0]["output_quality"], here["output_quality"]);
    assert_eq!(local["rows"][1]["output_quality"], remote["rows"][1]["output_quality"]);
    assert_eq!(home.read("both-int4.onnx"), home.read("both/int4/model.onnx"));
    assert!(
        home.run(&["jobs", "--server", &server.url], 0)
            .contains(here["output_quality"]["grade"].as_str().unwrap())
    );
}

#[test]
fn plans_limits_and_comparisons_know_graphs() {
    let home = home();
    let gated = ["plan", "model.onnx", "--max-output-error", "0.0001"];
    assert!(home.run(&gated, 1).contains("needs `samples`"));
    assert_eq!(home.json(&[&gated[..], &["--samples", "inputs.npz"]].concat())["runnable"], true);
    let quantize = |more: &[&str], code| {
        home.run(&[&["quantize", "model.onnx", "--strict", "-o", "out.onnx"], more].concat(), code)
    };
    assert!(quantize(&["--samples", "absent.npz"], 1).contains("absent.npz"));
    assert!(
        quantize(&["--samples", "inputs.npz", "--resume", "saved"], 1).contains("language model")
    );
    let missed = quantize(&["--samples", "inputs.npz", "--max-output-error", "0.0001"], 3);
    assert!(missed.contains("max_output_error") && missed.contains("scores"), "{missed}");

    let result = home.json(&["inspect", "out.onnx"]);
    assert_eq!(
        (&result["quantization"], &tensor(&result, "first")["shape"]),
        (&json!("quantd"), &json!([64, 96]))
    );
    let row = &home.json(&["compare", "model.onnx", "out.onnx"])["rows"][0];
    assert!((0.001..0.05).contains(&row["relative_error"].as_f64().unwrap()), "{row}");
}

#[test]
fn a_file_brings_its_data_from_its_folder_or_from_the_hubs_cache() {
    let home = home();
    let files = |model| field_of_each(&home.json(&["inspect", model])["files"], "path").join(" ");
    assert_eq!(files("model.onnx"), "model.onnx model.onnx.data");

    let cached = home.0.path().join("hub/models--org--name");
    home.write("hub/models--org--name/refs/main", b"abc");
    home.write("hub/models--org--name/snapshots/abc/model.safetensors", &small());
    fs::create_dir(cached.join("snapshots/abc/onnx")).unwrap();
    for (blob, name) in [("1", "model.onnx"), ("2", "model.onnx.data")] {
        home.write(&format!("hub/models--org--name/blobs/{blob}"), &home.read(name));
        symlink(format!("../../../blobs/{blob}"), cached.join("snapshots/abc/onnx").join(name))
            .unwrap();
    }
    let offline = |model| {
        let mut command = home.command(&["plan", model, "--runtime", "onnxruntime"]);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", "hub").output().unwrap()
    };
    let refusal = String::from_utf8(offline("hf://org/name").stderr).unwrap();
    assert!(refusal.contains("`hf://org/name/onnx/model.onnx`"), "{refusal}");
    assert!(offline("hf://org/name/onnx/model.onnx").status.success());
}
