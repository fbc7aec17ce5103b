//! The folded rotation: its matrix, the reads of rotated tensors, and whole jobs.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use half::bf16;
use rand::prelude::*;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::devices::levels;
use super::harness::{cpu, folder, plan_on, run_plan};
use super::math::assert_close;
use crate::engine::base::Progress;
use crate::engine::checkpoint::InputFile;
use crate::engine::families::{open_checkpoint, recognize};
use crate::engine::io::{Floats, Source};
use crate::engine::job::Device;
use crate::engine::job::cache_keys::{batch_cache_key, calibration_cache_key};
use crate::engine::kernels::cpu::{CpuKernels, Mixing};
use crate::engine::math::{CpuMath, Math};
use crate::engine::model::{Batch, Model, Runner, Sequences};
use crate::engine::options::Options;
use crate::engine::plan::{Hardware, Plan};
use crate::engine::report::Report;
use crate::engine::spec::{ModelSpec, Role};
use crate::engine::tensor::{FloatReader, Rotation, Rotations, Tensor};

const MODELS: &str = "tests/fixtures/models";
const LLAMA: &str = "tests/fixtures/models/llama";

type Files = BTreeMap<String, Vec<u8>>;

fn drawn(count: usize, random: &mut StdRng) -> Vec<f32> {
    (0..count).map(|_| bf16::from_f32(random.random_range(-1.0..1.0)).to_f32()).collect()
}

fn floats(shape: &[usize], values: Vec<f32>) -> Tensor {
    Tensor::of_floats(shape.iter().map(|&extent| extent as u64).collect(), Floats(values))
}

fn values(tensor: &Tensor) -> Vec<f32> {
    let reader = FloatReader::new(tensor).unwrap();
    reader.read_f32(0..tensor.elements(), &mut Default::default()).unwrap().to_vec()
}

fn rotation(width: usize) -> Rotation {
    let mut random = StdRng::seed_from_u64(width as u64);
    Rotation::new((0..width).map(|_| random.random()))
}

/// Returns the rotation's images of the unit vectors at these positions.
fn images(width: usize, positions: &[usize]) -> Vec<Vec<f32>> {
    let unit = |&position: &usize| (0..width).map(move |at| f32::from(at == position));
    let units = floats(&[positions.len(), width], positions.iter().flat_map(unit).collect());
    let rotations = Rotations { columns: Some(Arc::new(rotation(width))), ..Rotations::default() };
    let rotated = values(&units.rotated(rotations, false, &Arc::default()).unwrap());
    rotated.chunks(width).map(<[f32]>::to_vec).collect()
}

#[test]
fn the_matrix_is_orthogonal_and_spreads_each_channel_over_the_whole_width() {
    for width in [6, 25, 64, 576, 960, 2880] {
        let images = images(width, &[0, 1, 2, width / 2, width - 2, width - 1]);
        for (row, first) in images.iter().enumerate() {
            for (column, second) in images.iter().enumerate() {
                let product: f32 = first.iter().zip(second).map(|(a, b)| a * b).sum();
                assert!((product - f32::from(row == column)).abs() < 1e-4, "{width}: {product}");
            }
            assert!(first.iter().all(|entry| entry * entry * width as f32 <= 2.001), "{width}");
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_bits_along_either_axis() {
    let mut random = StdRng::seed_from_u64(1);
    for width in [24, 128, 576] {
        let (mixing, factors) = (Mixing::new(width), drawn(width, &mut random));
        let row = drawn(width, &mut random);
        let mut expected = row.clone();
        CpuKernels::default().rotate((&mixing, &factors), &mut expected, 1);
        for (level, inner) in levels().into_iter().flat_map(|it| [(it, 1), (it, 19)]) {
            let mut lines = Vec::from_iter(row.iter().flat_map(|&value| vec![value; inner]));
            CpuKernels::at_level(level).rotate((&mixing, &factors), &mut lines, inner);
            assert!(lines.chunks(inner).zip(&expected).all(|(line, &it)| line == vec![it; inner]));
        }
    }
}

/// Multiplies the runs along one axis by the dense matrix. Their values lie `stride` apart.
fn by_dense_matrix(values: &[f32], gains: &[f32], stride: usize) -> Vec<f32> {
    let width = gains.len();
    let matrix = images(width, &Vec::from_iter(0..width));
    let rotated = |at: usize| {
        let position = at / stride % width;
        let first = at - position * stride;
        let term =
            |from: usize| values[first + from * stride] * gains[from] * matrix[from][position];
        (0..width).map(term).sum()
    };
    (0..values.len()).map(rotated).collect()
}

#[test]
fn any_range_of_a_rotated_tensor_is_the_dense_product_rounded_once() {
    let mut random = StdRng::seed_from_u64(2);
    let bands = Arc::default();
    // The last two are large enough for several steps, and for several threads.
    for (shape, widths, is_read_by_columns) in [
        ([1, 5, 48], [None, Some(48)], false),
        ([3, 5, 48], [None, Some(48)], true),
        ([3, 24, 70], [Some(24), None], false),
        ([1, 12, 96], [Some(6), Some(96)], false),
        ([2, 40, 84], [Some(40), Some(12)], false),
        ([1, 3000, 12], [None, Some(12)], false),
        ([1, 4, 66_003], [Some(4), None], false),
    ] {
        let mut expected = drawn(shape.iter().product(), &mut random);
        let wide = floats(&shape, expected.clone());
        let like = Tensor { dtype: safetensors::Dtype::BF16, ..wide.clone() };
        let stored = wide.cast_like(&like).unwrap();
        let [rows, columns] = [(widths[0], shape[2]), (widths[1], 1)].map(|(width, stride)| {
            let gains = drawn(width?, &mut random);
            expected = by_dense_matrix(&expected, &gains, stride);
            Some(Arc::new(rotation(width?).after_gains(floats(&[width?], gains))))
        });
        let rotations = Rotations { rows, columns, is_read_by_columns };
        let [wide, narrow] =
            [true, false].map(|widens| stored.rotated(rotations.clone(), widens, &bands).unwrap());
        let whole = values(&wide);
        assert_close(&whole, &expected, &format!("{shape:?}"));
        let reader = FloatReader::new(&narrow).unwrap();
        for _ in 0..6 {
            let start = random.random_range(0..whole.len());
            let end = random.random_range(start..=whole.len());
            let mut buffers = Default::default();
            let found = reader.read_f32(start as u64..end as u64, &mut buffers).unwrap();
            let rounded = whole[start..end].iter().map(|&value| bf16::from_f32(value).to_f32());
            assert!(found.iter().copied().eq(rounded), "{shape:?}, {start}..{end}");
        }
    }
}

fn planned(files: Vec<InputFile>, options: &Value) -> Plan {
    plan_on(Hardware::default(), files, options).unwrap()
}

fn run(path: impl AsRef<Path>, options: &Value) -> (Files, Report) {
    run_plan(&mut Device::cpu(1), &planned(folder(path), options)).unwrap()
}

fn open(files: Files) -> Model {
    let file = |(path, bytes)| InputFile { path, source: Arc::new(bytes) };
    let checkpoint = open_checkpoint(files.into_iter().map(file).collect(), None).unwrap();
    Model::new(Arc::new(recognize(&checkpoint).unwrap()), &checkpoint.tensors).unwrap()
}

fn logits(model: &Model) -> Vec<f32> {
    let tokens = (0..12).map(|at| at * 37 % model.spec().vocabulary as u32).collect();
    let (text, progress) = (Sequences { length: 12, tokens }, Progress::default());
    let runner = Runner::new(&CpuMath, model, text.length, &progress).unwrap();
    let mut batches = Batch::of_text(&text, text.length);
    runner.run_body(&mut batches).unwrap();
    let head = runner.load(&model.spec().head).unwrap();
    CpuMath.download(&runner.logits(&head, &batches[0]).unwrap()).unwrap()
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
    let file = |path: &str, bytes: Vec<u8>| {
        let source: Arc<dyn Source> = Arc::new(bytes);
        InputFile { path: path.into(), source }
    };
    let weights = safetensors::serialize(tensors, None).unwrap();
    vec![file("config.json", config.to_string().into()), file("model.safetensors", weights)]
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
