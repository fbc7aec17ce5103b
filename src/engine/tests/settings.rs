//! A configuration with any odd value is refused as the user's fault, or gives a model that runs.

use std::path::Path;
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::families::{check_all, every_family};
use super::harness;
use crate::engine::base::Progress;
use crate::engine::base::error::{Error, Result};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::families;
use crate::engine::families::open_checkpoint;
use crate::engine::math::CpuMath;
use crate::engine::model::{Batch, Model, Runner, Sequences};
use crate::engine::targets::gguf;

/// The JSON pointer of every value within this one.
fn pointers(value: &Value) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Object(keys) => keys.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(entries) => {
            entries.first().map(|first| ("0".into(), first)).into_iter().collect()
        }
        _ => Vec::new(),
    };
    let of_entry = |(key, value): (String, &Value)| {
        pointers(value).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    inner.into_iter().filter(|(key, _)| key != "vision_config").flat_map(of_entry).collect()
}

fn convert_and_run(checkpoint: &Checkpoint, runs: bool) -> Result<()> {
    let model = Model::new(Arc::new(families::recognize(checkpoint)?), &checkpoint.tensors)?;
    if runs {
        let progress = Progress::default();
        let text = Sequences { length: 3, tokens: vec![5, 6, 7] };
        Runner::new(&CpuMath::default(), &model, text.length, &progress)?
            .run_body(&mut Batch::of_text(&text, 1))?;
    }
    gguf::tensors_of(checkpoint).map(drop)
}

fn check_odd_settings(folder: &Path, count: usize) {
    let odd = json!([
        null,
        true,
        0,
        1,
        2,
        3,
        -1,
        0.5,
        1e-30,
        1e300,
        4_194_304,
        u64::MAX,
        "x",
        [],
        [1],
        {}
    ]);
    let mut checkpoint = open_checkpoint(harness::folder(folder), None).unwrap();
    let usual = checkpoint.config.clone().unwrap();
    let pointers = pointers(&usual);
    let mut random = StdRng::seed_from_u64(3);
    for _ in 0..count {
        let pointer = pointers.choose(&mut random).unwrap();
        let value = odd.as_array().unwrap().choose(&mut random).unwrap();
        let mut config = usual.clone();
        *config.pointer_mut(pointer).unwrap() = value.clone();
        checkpoint.config = Some(config);
        // Only a number can change the run of a model whose shapes were accepted.
        let attempt =
            std::panic::AssertUnwindSafe(|| convert_and_run(&checkpoint, value.is_number()));
        let outcome = std::panic::catch_unwind(attempt);
        assert!(matches!(outcome, Ok(Ok(()) | Err(Error::Input { .. }))), "{pointer} = {value}");
    }
}

#[test]
fn no_setting_of_a_fixture_causes_an_internal_error() {
    check_all("tests/fixtures/models", |folder| check_odd_settings(folder, 100));
}

#[test]
#[ignore = "needs a folder of tiny models in QUANTD_TEST_FAMILIES"]
fn no_setting_of_every_family_causes_an_internal_error() {
    check_all(every_family(), |folder| check_odd_settings(folder, 30));
}
