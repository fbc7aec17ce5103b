//! Random points of the space of schemes, shapes and weights.

use rand::prelude::*;
use rand_distr::StandardNormal;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::harness::{self, Matrix};

pub struct Case {
    pub options: Value,
    pub matrix: Matrix,
}

impl std::fmt::Display for Case {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} on {} {:?}", self.options, self.matrix.dtype, self.matrix.shape)
    }
}

fn pick<T: Clone>(rng: &mut StdRng, choices: &[T]) -> T {
    choices.choose(rng).unwrap().clone()
}

/// Cases whose tensor is quantized, half of them `custom`. `widths` are the presets' columns.
pub fn cases(seed: u64, widths: &[usize]) -> impl Iterator<Item = Case> {
    let mut rng = StdRng::seed_from_u64(seed);
    let draw = move || {
        let (mut options, shape) =
            if rng.random() { custom(&mut rng) } else { preset(&mut rng, widths) };
        options["effort"] = pick(&mut rng, &["fast", "search"]).into();
        let dtype = pick(&mut rng, &[Dtype::F32, Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F64]);
        Case { options, matrix: weights(&mut rng, &shape, dtype) }
    };
    std::iter::repeat_with(draw).filter(|case| {
        harness::plan(&case.matrix.file(), &case.options)
            .is_ok_and(|plan| plan.tensors[0].recipe().is_some())
    })
}

fn preset(rng: &mut StdRng, widths: &[usize]) -> (Value, Vec<usize>) {
    let scheme = pick(
        rng,
        &[
            "int8",
            "int4",
            "int4",
            "int2",
            "int3",
            "int5",
            "int6",
            "ternary",
            "ternary",
            "fp8",
            "fp8_block",
            "nvfp4",
            "mxfp4",
            "mxfp8",
        ],
    );
    let mut options = json!({"scheme": scheme});
    if scheme.starts_with("int") {
        let (key, value) =
            pick(rng, &[("symmetric", true), ("symmetric", false), ("signed_scales", false)]);
        options[key] = value.into();
        options["group_size"] = json!(pick(rng, &[None, None, Some(8), Some(40), Some(512)]));
    }
    if scheme == "ternary" {
        options["threshold"] = pick(
            rng,
            &["optimal", "optimal", "absmax", "absmean", "percentile", "mean_std", "manual"],
        )
        .into();
        options["threshold_value"] = json!((options["threshold"] == "manual").then_some(0.3));
    }
    if rng.random_ratio(1, 6) {
        options["format"] = "burnpack".into();
    }
    let cols = pick(rng, widths);
    let rows = if scheme == "fp8_block" { pick(rng, &[3, 130]) } else { rng.random_range(1..6) };
    (options, if rng.random_ratio(1, 5) { vec![rows, 3, cols] } else { vec![rows, cols] })
}

fn custom(rng: &mut StdRng) -> (Value, Vec<usize>) {
    let rank = rng.random_range(2..5);
    let mut extents: Vec<usize> = (0..rank).map(|_| pick(rng, &[1, 1, 2, 3])).collect();
    extents[rank - 1] = pick(rng, &[1, 3, 5, 8, 16, 32]);
    let mut shape: Vec<usize> =
        extents.iter().map(|extent| extent * rng.random_range(1..4)).collect();
    if rng.random_ratio(1, 4) {
        shape[pick(rng, &[0, rank - 1])] += 1;
    }
    let custom = json!({
        "value": pick(rng, &["q8f", "q8s", "q4f", "q4s", "q2f", "q2s", "q3f", "q5f", "e4m3", "e5m2", "e2m1"]),
        "block": pick(rng, &[json!("tensor"), json!("row"), json!(extents), json!(extents), json!(extents[rank - 1..])]),
        "scale_type": pick(rng, &["f32", "f16", "bf16", "ue8m0", "ue4m3"]),
        "global_scale": rng.random_ratio(1, 3),
        "calibration": pick(rng, &["min_max", "min_max", "min_max", "abs_mean"]),
        "store": pick(rng, &["native", "packed_u32", "packed_u32", "packed_native"]),
        "packed_axis": rng.random_range(0..rank),
    });
    (
        json!({"scheme": "custom", "custom": custom, "format": pick(rng, &["safetensors", "burnpack"])}),
        shape,
    )
}

/// Gaussian weights with what real ones add: outliers, zero stretches, offsets and odd magnitudes.
fn weights(rng: &mut StdRng, shape: &[usize], dtype: Dtype) -> Matrix {
    let extreme = if dtype == Dtype::F16 { [1e-6, 100.0, 1.0] } else { [1e-30, 1e25, 1e-41] };
    let size = if rng.random_ratio(1, 5) { pick(rng, &extreme) } else { pick(rng, &[0.02, 1.0]) };
    let offset = pick(rng, &[0.0, 0.0, 0.0, 4.0]);
    let count: usize = shape.iter().product();
    let zeros = rng.random_range(0..count);
    let zeros = zeros..zeros + pick(rng, &[0, 0, count / 2]);
    let values = (0..count).map(|index| match rng.random_range(0..200) {
        _ if zeros.contains(&index) => 0.0,
        0 => rng.sample::<f32, _>(StandardNormal) * 20.0 * size,
        1 => -0.0,
        _ => (rng.sample::<f32, _>(StandardNormal) + offset) * size,
    });
    Matrix::new(shape, dtype, values)
}
