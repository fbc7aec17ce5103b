//! Whole jobs with `rotate`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::devices::levels;
use super::harness::{cpu, folder, plan_on, run_plan};
use super::math::assert_close;
use super::rotated_tensors::{floats, values};
use crate::engine::base::Progress;
use crate::engine::checkpoint::InputFile;
use crate::engine::families::{open_checkpoint, recognize};
use crate::engine::job::Device;
use crate::engine::job::cache_keys::{batch_cache_key, calibration_cache_key};
use crate::engine::math::{CpuMath, Math};
use crate::engine::model::{Batch, Model, Runner, Sequences};
use crate::engine::options::{Fields, Options};
use crate::engine::plan::{Hardware, Plan};
use crate::engine::report::Report;
use crate::engine::rotation::Folded;
use crate::engine::spec::{ModelSpec, Role};
use crate::engine::targets::Request;

const MODELS: &str = "tests/fixtures/models";
const LLAMA: &str = "tests/fixtures/models/llama";

type Files = BTreeMap<String, Vec<u8>>;

fn planned(files: Vec<InputFile>, options: &Value) -> Plan {
    plan_on(Hardware::default(), files, options).unwrap()
}

fn run(path: impl AsRef<Path>, options: &Value) -> (Files, Report) {
    run_plan(&mut Device::cpu(1), &planned(folder(path), options)).unwrap()
}

fn inputs(files: Files) -> Vec<InputFile> {
    files.into_iter().map(|(path, bytes)| InputFile { path, source: Arc::new(bytes) }).collect()
}

fn open(files: Files) -> Model {
    let checkpoint = open_checkpoint(inputs(files), None).unwrap();
    Model::new(Arc::new(recognize(&checkpoint).unwrap()), &checkpoint.tensors).unwrap()
}

fn logits(model: &Model) -> Vec<f32> {
    let tokens = (0..12).map(|at| at * 37 % model.spec().vocabulary as u32).collect();
    let (text, progress) = (Sequences { length: 12, tokens }, Progress::default());
    let math = &CpuMath::default();
    let runner = Runner::new(math, model, text.length, &progress).unwrap();
    let mut batches = Batch::of_text(&text, text.length);
    runner.run_body(&mut batches).unwrap();
    let head = runner.load(&model.spec().head).unwrap();
    math.download(&runner.logits(&head, &batches[0]).unwrap()).unwrap()
}

#[test]
fn a_rotated_model_has_other_weights_and_the_same_logits() {
    let names =
        "deepseek_v3 gpt_oss llama mamba2 mistral phi3 qwen2 qwen3 qwen3_next ../sink_model";
    for name in names.split(' ') {
        let path = Path::new(MODELS).join(name);
        let original = super::families::open(&path);
        let (files, report) = run(&path, &json!({"scheme": "f32", "rotate": true}));
        let rotated = open(files);
        assert_close(&logits(&rotated), &logits(&original), name);
        let embedding = |model: &Model| values(&model.weights[ModelSpec::EMBEDDING]);
        assert_ne!(embedding(&rotated), embedding(&original), "{name}");
        assert!(!rotated.is_tied && !rotated.spec().ties_head, "{name}");
        let warns = |code| report.warnings.iter().any(|warning| warning.code == code);
        assert_eq!([warns("rotated"), warns("head_untied")], [true, name != "mistral"], "{name}");
    }
}

#[test]
fn the_values_of_attention_are_mixed_within_each_head() {
    let original = super::families::open(&Path::new(MODELS).join("qwen2"));
    let rotated = open(run(format!("{MODELS}/qwen2"), &json!({"scheme": "f32", "rotate": true})).0);
    let weights = &original.spec().weights;
    let bias = |role| weights.iter().position(|it| it.role == role && it.is_bias).unwrap();
    let is_changed = |id: usize| values(&original.weights[id]) != values(&rotated.weights[id]);
    assert_eq!([Role::Key, Role::Value].map(bias).map(is_changed), [false, true]);
}

#[test]
fn the_bytes_depend_on_neither_threads_nor_chunks() {
    let options = json!({"scheme": "int8", "format": "compressed-tensors", "rotate": true});
    let [first, second] = [(1, 1 << 20), (3, 256)].map(|(threads, chunk)| {
        let plan = planned(folder("tests/fixtures/sink_model"), &options);
        run_plan(&mut cpu(levels()[0], threads, chunk), &plan).unwrap().0
    });
    assert!(first == second);
    let stored = SafeTensors::deserialize(&first["model.safetensors"]).unwrap();
    assert_eq!(stored.tensor("lm_head.weight").unwrap().dtype(), safetensors::Dtype::BF16);
}

#[test]
fn a_job_is_judged_against_the_model_as_it_was_sent() {
    let options = json!({
        "scheme": "int4", "group_size": 32, "effort": "calibrated", "format": "compressed-tensors",
        "calibration_tokens": 256, "sequence_length": 16, "rotate": true,
    });
    let mut plan = planned(folder(LLAMA), &options);
    let divergence = |plan: &Plan| {
        let (_, report) = run_plan(&mut Device::cpu(1), plan).unwrap();
        report.model_quality.unwrap().kl_divergence
    };
    let right = divergence(&plan);
    // A rotation that forgot the last norm's gains would be the rotation of this model.
    let original = plan.unrotated.as_mut().unwrap();
    let last = original.spec().head_weight() - 1;
    let width = original.spec().hidden;
    original.weights[last] = floats(&[width], vec![4.0; width]);
    assert!(divergence(&plan) > 10.0 * right, "{right}");
}

/// Returns a model in F32, with an outlier in one channel of each input that can be smoothed. The
/// matrices that read it undo that.
fn with_outliers(path: &Path) -> Vec<InputFile> {
    let (mut files, _) = run(path, &json!({"scheme": "f32"}));
    let weights = files.remove("model.safetensors").unwrap();
    let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    let changed = Vec::from_iter(tensors.iter().map(|(name, tensor)| {
        let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
        let cols = tensor.shape()[tensor.shape().len() - 1];
        let is_any =
            |ends: &[&str]| ends.iter().any(|end| name.ends_with(&format!("{end}.weight")));
        if is_any(&["input_layernorm"]) {
            values[0] *= 50.0;
        } else if is_any(&[".up_proj"]) {
            values[..cols].iter_mut().for_each(|value| *value *= 50.0);
        } else if is_any(&["q_proj", "k_proj", "v_proj", "down_proj"]) {
            values.iter_mut().step_by(cols).for_each(|value| *value /= 50.0);
        }
        values
    }));
    let views = tensors.iter().zip(&changed).map(|((name, tensor), values)| {
        let bytes = bytemuck::cast_slice(values);
        (name, TensorView::new(tensor.dtype(), tensor.shape().to_vec(), bytes).unwrap())
    });
    files.insert("model.safetensors".into(), safetensors::serialize(views, None).unwrap());
    inputs(files)
}

fn with_activations(scheme: &str, rotate: bool) -> Value {
    json!({
        "scheme": scheme, "activations": "dynamic", "format": "compressed-tensors", "rotate": rotate,
        "effort": "calibrated", "calibration_tokens": 256, "sequence_length": 16,
    })
}

#[test]
fn a_smoothed_model_has_the_same_logits() {
    for name in ["gpt_oss", "phi3", "qwen2", "qwen3_next", "deepseek_v3"] {
        let files = inputs(run(Path::new(MODELS).join(name), &json!({"scheme": "f32"})).0);
        for (scheme, unties) in [("int8", true), ("nvfp4", false)] {
            // Whether a runtime loads such a result does not matter here.
            let fields = Fields::from_json(with_activations(scheme, true).to_string().as_bytes());
            let options = Options::from_fields(fields.unwrap()).unwrap();
            let request =
                Request::new(open_checkpoint(files.clone(), None).unwrap(), &options, true);
            let Folded { original, smoothing } = request.folded.unwrap().unwrap();
            let text = Sequences { length: 16, tokens: (0..48).collect() };
            let measured =
                smoothing.map(|it| it.measure(&CpuMath::default(), &text, &Progress::default()));
            let is_smoothed = scheme == "nvfp4" || !["gpt_oss", "phi3"].contains(&name);
            assert_eq!(measured.transpose().unwrap().is_some(), is_smoothed, "{name}");
            let folded = Model::new(request.recognized.unwrap(), &request.checkpoint.tensors);
            let folded = folded.unwrap();
            assert_eq!(folded.is_tied, !unties);
            assert_close(&logits(&folded), &logits(&original), &format!("{name} in {scheme}"));
        }
    }
}

#[test]
fn smoothing_takes_outliers_out_of_rounded_activations() {
    let files = with_outliers(Path::new(LLAMA));
    let divergence = |options: &Value| {
        let (_, report) = run_plan(&mut Device::cpu(1), &planned(files.clone(), options)).unwrap();
        report.model_quality.unwrap().kl_divergence
    };
    for scheme in ["int8", "nvfp4"] {
        let [plain, folded] = [false, true].map(|it| divergence(&with_activations(scheme, it)));
        assert!(folded < 0.5 * plain, "{scheme}: {folded} against {plain}");
    }
}

#[test]
fn the_keys_of_the_caches_tell_a_rotated_job_from_another() {
    let options = json!({"scheme": "int4", "effort": "calibrated"});
    let plan = planned(folder(LLAMA), &options);
    let [plain, rotated] = [false, true].map(|rotate| {
        let options = Options { rotate, ..Options::default() };
        let calibration = calibration_cache_key(&plan, &options, Value::Null, "cpu").unwrap();
        [calibration, batch_cache_key(&options, "cpu"), json!(options).to_string()]
    });
    assert!(plain.iter().zip(&rotated).all(|(plain, rotated)| plain != rotated));
}

/// Returns a model's files, with these settings changed and these further tensors.
fn changed(path: &str, settings: Value, further: &[&str]) -> Vec<InputFile> {
    let read = |name| std::fs::read(Path::new(path).join(name)).unwrap();
    let mut config: Value = serde_json::from_slice(&read("config.json")).unwrap();
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let weights = read("model.safetensors");
    let mut tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    let any = tensors[0].1.clone();
    tensors.extend(further.iter().map(|&name| (name.to_owned(), any.clone())));
    let weights = ("model.safetensors".into(), safetensors::serialize(tensors, None).unwrap());
    inputs([("config.json".into(), config.to_string().into()), weights].into())
}

#[test]
fn what_a_rotation_would_break_is_refused_with_its_cause() {
    let with_draft = || changed(LLAMA, json!({}), &["mtp.fc.weight"]);
    for (files, cause) in [
        (folder(format!("{MODELS}/gemma3_text")), "post_attention_layernorm.weight` scales"),
        (changed(LLAMA, json!({"model_type": "other"}), &[]), "needs a model of a known family"),
        (changed(LLAMA, json!({}), &["score.weight"]), "has no place for `score.weight`"),
        (changed(LLAMA, json!({"architectures": ["LlamaModel"]}), &[]), "last hidden state"),
        (changed(LLAMA, json!({"is_causal": false}), &[]), "encoder"),
        (with_draft(), "drop these with a rule: `mtp.fc.weight`"),
    ] {
        let refused =
            plan_on(Hardware::default(), files, &json!({"scheme": "int4", "rotate": true}));
        let message = refused.err().expect(cause).to_string();
        assert!(message.contains("`rotate`") && message.contains(cause), "{message}");
    }
    let rules = json!([{"match": "mtp.*", "scheme": "drop"}]);
    planned(with_draft(), &json!({"rotate": true, "rules": rules}));
}
