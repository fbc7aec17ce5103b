//! The forward pass against transformers' logits.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::SafeTensors;
use serde_json::json;

use super::harness;
use super::math::{assert_close, cuda, drawn};
use crate::engine::base::Progress;
use crate::engine::families;
use crate::engine::families::open_checkpoint;
use crate::engine::io::Floats;
use crate::engine::math::{CpuMath, Math, Window};
use crate::engine::model::{Batch, DecodeCache, Model, Runner, Sequences};
use crate::engine::spec::Weight;
use crate::engine::tensor::Tensor;

pub fn open(folder: &Path) -> Model {
    let checkpoint = open_checkpoint(harness::folder(folder), None).unwrap();
    Model::new(Arc::new(families::recognize(&checkpoint).unwrap()), &checkpoint.tensors).unwrap()
}

fn check_logits(math: &impl Math, folder: &Path) {
    let (model, progress) = (open(folder), Progress::default());
    let reference = std::fs::read(folder.join("logits")).unwrap();
    let reference = SafeTensors::deserialize(&reference).unwrap();
    let tokens = reference.tensor("tokens").unwrap();
    let text = Sequences {
        length: tokens.shape()[1],
        tokens: bytemuck::pod_collect_to_vec(tokens.data()),
    };
    let expected: Vec<f32> =
        bytemuck::pod_collect_to_vec(reference.tensor("logits").unwrap().data());

    let spec = model.spec();
    // A job's sequences stop at this length too.
    let rows = expected.chunks(text.length * spec.vocabulary);
    let text = text.excerpt(text.count(), spec.max_length);
    let expected =
        Vec::from_iter(rows.flat_map(|rows| &rows[..text.length * spec.vocabulary]).copied());
    let runner = Runner::new(math, &model, text.length, &progress).unwrap();
    let head = runner.load(&spec.head).unwrap();
    let logits = |batch: &_| math.download(&runner.logits(&head, batch).unwrap()).unwrap();
    let mut batches = Batch::of_text(&text, 1);
    runner.run_body(&mut batches).unwrap();
    assert_close(&Vec::from_iter(batches.iter().flat_map(logits)), &expected, "one by one");

    // The sequences side by side: at once as in calibration, and a token at a time as in sampling,
    // which runs all experts at once.
    let rows = |position| expected.chunks(spec.vocabulary).skip(position).step_by(text.length);
    let by_position = Vec::from_iter((0..text.length).flat_map(rows)).concat();
    let mut batches = Batch::of_text(&text, text.tokens.len());
    runner.run_body(&mut batches).unwrap();
    assert_close(&logits(&batches[0]), &by_position, "side by side");

    let layers = Vec::from_iter(spec.body.iter().map(|layer| runner.load_whole(layer).unwrap()));
    let (mut cache, sequences) = (DecodeCache::new(text.length), text.count());
    let step = |first_position: usize| {
        let tokens = text.by_position()[..(first_position + 1) * sequences].to_vec();
        let mut batches = [Batch::new(tokens, Window { sequences, first_position })];
        for layer in &layers {
            runner.run(layer, &mut batches, Some(&mut cache)).unwrap();
        }
        logits(&batches[0])
    };
    assert_close(&Vec::from_iter((0..text.length).flat_map(step)), &by_position, "with a cache");
}

/// Calibration's products, whose inputs are rounded, against evaluation's.
fn check_fast_products(math: &impl Math, folder: &Path) {
    let (model, progress) = (open(folder), Progress::default());
    let spec = model.spec();
    let length = spec.max_length.min(32);
    let tokens = (0..2 * length).map(|at| (at * 37 % spec.vocabulary) as u32).collect();
    let text = Sequences { length, tokens };
    let runner = Runner::new(math, &model, length, &progress).unwrap();
    let [fast, again, precise] = [true, true, false].map(|allowed| {
        math.allow_fast_products(allowed).unwrap();
        let mut batches = Batch::of_text(&text, text.tokens.len());
        runner.run_body(&mut batches).unwrap();
        let logits = runner.logits(&runner.load(&spec.head).unwrap(), &batches[0]).unwrap();
        math.download(&logits).unwrap()
    });
    assert!(fast == again);
    let error = |(fast, precise): (&[f32], &[f32])| {
        let squares: f32 = fast.iter().zip(precise).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / precise.iter().map(|logit| logit * logit).sum::<f32>()).sqrt()
    };
    let rows = fast.chunks(spec.vocabulary).zip(precise.chunks(spec.vocabulary));
    let mut errors = Vec::from_iter(rows.map(error));
    errors.sort_by(f32::total_cmp);
    // Rounding can send a token to another expert, so a few rows may be far off.
    let median = errors[errors.len() / 2];
    assert!(1e-5 < median && median < 0.03, "{median}");
}

/// Each folder in `parent` is a model with its logits.
pub fn check_all(parent: impl AsRef<Path>, check: impl Fn(&Path)) {
    let entries = std::fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<PathBuf> = entries.filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    let fails = |folder: &&PathBuf| {
        let check = std::panic::AssertUnwindSafe(|| check(folder));
        std::panic::catch_unwind(check).inspect_err(|_| eprintln!("in {folder:?}")).is_err()
    };
    let failed = Vec::from_iter(folders.iter().filter(fails));
    assert!(failed.is_empty(), "{failed:?}");
}

fn check_on_gpu(parent: impl AsRef<Path>) {
    let math = cuda();
    check_all(parent, |folder| {
        math.allow_fast_products(false).unwrap();
        check_logits(&math, folder);
        check_fast_products(&math, folder);
    });
}

#[test]
fn the_fixtures_give_the_logits_of_transformers() {
    check_all("tests/fixtures/models", |folder| check_logits(&CpuMath::default(), folder));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_the_fixtures_logits() {
    check_on_gpu("tests/fixtures/models");
}

/// Runs a reranker with drawn weights on two pairs side by side, and returns each token's logits.
fn encoder_logits(math: &impl Math) -> Vec<f32> {
    let settings = json!({
        "model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 1,
        "vocab_size": 50, "hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 3,
        "num_hidden_layers": 2, "max_position_embeddings": 40,
    });
    let known = Arc::new(families::from_config_only(&settings, &[]).unwrap());
    let tensor = |(seed, weight): (u64, &Weight)| {
        let bounds =
            if weight.shape.len() == 1 && !weight.is_bias { [0.5, 1.5] } else { [-0.15, 0.15] };
        let values = drawn(&CpuMath::default(), [1, weight.elements() as usize], bounds, seed);
        let values = Floats(CpuMath::default().download(&values).unwrap());
        Tensor { name: weight.name.clone(), ..Tensor::of_floats(weight.shape.clone(), values) }
    };
    let tensors = Vec::from_iter((0..).zip(&known.spec.weights).map(tensor));
    let (model, progress) = (Model::new(known, &tensors).unwrap(), Progress::default());
    let text = Sequences { length: 37, tokens: (0..2 * 37).map(|at| at * 7 % 50).collect() };
    let mut batches = Batch::of_text(&text, text.tokens.len());
    batches[0].token_types = (0..2 * 37).map(|row| u32::from(row > 20)).collect();
    let runner = Runner::new(math, &model, text.length, &progress).unwrap();
    runner.run_body(&mut batches).unwrap();
    let logits = runner.logits(&runner.load(&model.spec().head).unwrap(), &batches[0]).unwrap();
    math.download(&logits).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_an_encoder_as_the_cpu_does() {
    let expected = encoder_logits(&CpuMath::default());
    let math = cuda();
    math.allow_fast_products(false).unwrap();
    assert_close(&encoder_logits(&math), &expected, "logits");
}

/// `tests/python/support/models/families.py` writes them.
pub fn every_family() -> String {
    std::env::var("QUANTD_TEST_FAMILIES").unwrap()
}

#[test]
#[ignore = "needs a folder of tiny models in QUANTD_TEST_FAMILIES"]
fn every_family_gives_the_logits_of_transformers() {
    check_all(every_family(), |folder| check_logits(&CpuMath::default(), folder));
}

#[test]
#[ignore = "needs a GPU, and a folder of tiny models in QUANTD_TEST_FAMILIES"]
fn gpu_gives_the_logits_of_every_family() {
    check_on_gpu(every_family());
}
