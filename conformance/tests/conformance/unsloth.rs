//! Ternary against unsloth-rs: the same codes, and scales within one unit in the last place.

use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use unsloth_candle::{Device, Tensor};
use unsloth_rs::kernels::ternary::config::CalibrationMethodConfig as Method;
use unsloth_rs::kernels::ternary::{TernaryConfig, quantize_tensor};

use crate::client::tensor;
use crate::files::{Model, f32_values, gaussian};
use crate::server::Server;

/// Gaussian rows, then ones that are zero, constant, two-valued, coarse, spiky and tiny.
fn weights(rows: usize, cols: usize) -> Vec<f32> {
    let draws = gaussian("unsloth", rows * cols).into_iter().enumerate();
    draws
        .map(|(index, weight)| match index / cols {
            0 => 0.0,
            1 => 0.3,
            2 => [0.37, -1.21][index % 2],
            3 => (weight * 8.0).round() / 8.0,
            4 if index % cols == 1 => 900.0,
            5 => weight * 1e-20,
            _ => weight,
        })
        .collect()
}

#[test]
fn every_threshold_rule_gives_the_codes_and_scales_of_unsloth_rs() {
    let rules = [
        ("absmax", 0.7, Method::AbsMax),
        ("percentile", 0.0, Method::Percentile(0.0)),
        ("percentile", 50.0, Method::Percentile(50.0)),
        ("percentile", 99.5, Method::Percentile(99.5)),
        ("mean_std", 0.25, Method::MeanStd(0.25)),
        ("mean_std", 1.0, Method::MeanStd(1.0)),
        ("manual", 0.3, Method::Manual(0.3)),
    ];
    let server = Server::start();
    for (rows, cols) in [(512, 2048), (40, 225), (64, 6), (7, 70_001)] {
        let weights = weights(rows, cols);
        let checkpoint = json!(
            server
                .upload(&Model::default().floats("w", Dtype::F32, &[rows, cols], &weights).file())
        );
        let matrix = Tensor::from_vec(weights, (rows, cols), &Device::Cpu).unwrap();
        for (threshold, value, calibration_method) in rules {
            let (theirs, stats) = quantize_tensor(
                &matrix,
                &TernaryConfig { calibration_method, ..Default::default() },
            )
            .unwrap();
            let job = server.run_on(
                &checkpoint,
                &json!({"scheme": "ternary", "threshold": threshold, "threshold_value": value}),
            );
            let (file, case) =
                (server.weights(&job), format!("{threshold} {value} on {rows} x {cols}"));
            let codes = SafeTensors::deserialize(&file).unwrap().tensor("w:codes").unwrap().data();
            for (row, scale) in f32_values(&file, "w:scales").into_iter().enumerate() {
                assert!(
                    scale.to_bits().abs_diff(theirs.scales[row].to_bits()) <= 1,
                    "{case}: scale of row {row}"
                );
                for col in 0..cols {
                    let code = [0, 1, -2, -1]
                        [usize::from(codes[row * cols.div_ceil(4) + col / 4] >> (col % 4 * 2) & 3)];
                    assert_eq!(code, theirs.get_dim(row, col), "{case}: row {row}, column {col}");
                }
            }
            let report = server.report(&job);
            for (figure, theirs) in [
                ("zero_ratio", stats.sparsity),
                ("mean_abs_error", stats.mean_error),
                ("max_abs_error", stats.max_error),
            ] {
                let (ours, theirs) =
                    (tensor(&report, "w")[figure].as_f64().unwrap(), f64::from(theirs));
                assert!(
                    (ours - theirs).abs() <= 1e-5 * theirs,
                    "{case}: {figure} is {ours}, not {theirs}"
                );
            }
        }
    }
}
