//! Ternary thresholds against a sort, and against unsloth-rs's published vectors.

use rand::prelude::*;
use rand_distr::{Cauchy, StandardNormal};
use safetensors::Dtype;
use serde_json::json;

use super::harness::{self, Matrix};

fn least_squared_error(row: &[f32]) -> f64 {
    let mut magnitudes: Vec<f64> = row.iter().map(|weight| f64::from(weight.abs())).collect();
    magnitudes.sort_by(|a, b| b.total_cmp(a));
    let (mut sum, mut best) = (0.0, 0f64);
    for (count, magnitude) in (1..).zip(&magnitudes) {
        sum += magnitude;
        best = best.max(sum * sum / f64::from(count));
    }
    magnitudes.iter().map(|magnitude| magnitude * magnitude).sum::<f64>() - best
}

#[test]
fn the_default_threshold_is_the_optimum_that_a_sort_finds() {
    let mut rng = StdRng::seed_from_u64(5);
    let draws: [fn(&mut StdRng) -> f32; 4] = [
        |rng| rng.sample(StandardNormal),
        |rng| rng.sample(Cauchy::new(0.0, 1.0).unwrap()),
        |rng| rng.random_range(-3..4) as f32,
        // Two clusters give two optima of nearly equal worth.
        |rng| {
            rng.sample::<f32, _>(StandardNormal) + if rng.random_ratio(1, 60) { 6.5 } else { 0.0 }
        },
    ];
    for (draw, cols) in draws.into_iter().flat_map(|draw| [(draw, 9), (draw, 100), (draw, 1500)]) {
        let matrix =
            Matrix::new(&[12, cols], Dtype::F32, std::iter::repeat_with(|| draw(&mut rng)));
        let decoded =
            harness::dequantize(&harness::run(&matrix.file(), &json!({"scheme": "ternary"})).file);
        for (row, decoded) in matrix.values.chunks(cols).zip(decoded.chunks(cols)) {
            let error: f64 =
                row.iter().zip(decoded).map(|(&x, &y)| (f64::from(x) - f64::from(y)).powi(2)).sum();
            let energy: f64 = row.iter().map(|&x| f64::from(x).powi(2)).sum();
            assert!(error - least_squared_error(row) <= 2e-8 * energy, "{cols} columns: {error}");
        }
    }
}

#[test]
fn ternary_weights_come_back_exactly() {
    let mut rng = StdRng::seed_from_u64(6);
    for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16] {
        let scales = [0.0, 0.037_123_457, 1.0, 3e-5, 1234.567];
        let values: Vec<_> = scales
            .iter()
            .flat_map(|&scale| vec![scale; 777])
            .map(|scale| scale * rng.random_range(-1..2) as f32)
            .collect();
        let matrix = Matrix::new(&[scales.len(), 777], dtype, values);
        let ran = harness::run(&matrix.file(), &json!({"scheme": "ternary"}));
        assert_eq!(harness::dequantize(&ran.file), matrix.values);
        assert!(ran.report.summary.errors.is_exact() && ran.report.warnings.is_empty());
    }
}

#[test]
fn threshold_rules_give_the_vectors_of_unsloth_rs() {
    let row = Matrix::new(&[1, 8], Dtype::F32, [1.0, -0.8, 0.7, -0.7, 0.1, 0.0, 0.75, -0.3]);
    let vectors = [
        ("absmax", 0.7, 0.85, 0x41, 0x02),
        ("percentile", 50.0, 0.85, 0x41, 0x02),
        ("percentile", 100.0, 1.0, 0, 0),
        ("mean_std", 1.0, 1.0, 0x01, 0),
        ("manual", 0.3, 0.79, 0x45, 0x0a),
    ];
    for (threshold, value, scale, plus, minus) in vectors {
        let ran = harness::run(
            &row.file(),
            &json!({"scheme": "ternary", "threshold": threshold, "threshold_value": value}),
        );
        let expected: Vec<f32> =
            (0..8).map(|bit| scale * ((plus >> bit & 1) - (minus >> bit & 1)) as f32).collect();
        assert_eq!(harness::dequantize(&ran.file), expected, "{threshold} {value}");
        assert_eq!(ran.report.tensors[0].scale_mean, Some(scale.into()));
    }
}
