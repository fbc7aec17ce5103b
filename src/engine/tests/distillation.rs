//! The tuning of scales, and what is stored of it.

use serde_json::json;

use super::harness::{Matrix, folder, plan, plan_on, run_plan};
use super::math::{assert_close, cuda, drawn};
use crate::engine::encode::GridEncoder;
use crate::engine::io::Span;
use crate::engine::job::Device;
use crate::engine::kernels::Lane;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::math::{AdamStep, Binary, CpuMath, Gradients, Runs, TUNING_STATE, Unary};
use crate::engine::plan::Hardware;
use crate::engine::recipe::{Action, BlockRecipe};
use crate::engine::scheme::BlockType::{Iq3Xxs, Iq4Xs, Q2K, Q4_0, Q4_1, Q4K};

/// Two matrices, each on rows of its own, learn to give what they would with known factors.
fn check_tuning(math: &impl Gradients) {
    const STEPS: usize = 120;
    let (rows, cols, groups, tokens) = (3, 96, 2, [40, 24]);
    let inputs = drawn(math, [64, cols], [-1.0, 1.0], 1);
    let floats = |matrix: usize| drawn(math, [rows, cols], [-1.0, 1.0], 2 + matrix as u64);
    let factors = [4, 5].map(|seed| drawn(math, [rows, groups], [0.9, 1.1], seed));
    let wanted = [0, 1].map(|it| math.combine(floats(it), Binary::Multiply, &factors[it]).unwrap());
    let wanted = wanted.map(|it| math.to_weights(it).unwrap());
    let weights = [0, 1].map(|it| math.to_weights(floats(it)).unwrap());
    let outputs = |weights: &[_; 2]| {
        let mut all = math.zeros(64, rows).unwrap();
        for (weights, own) in weights.iter().zip([0..40, 40..64]) {
            let inputs = math.select_rows(&inputs, &Vec::from_iter(own.clone())).unwrap();
            math.set_rows(&mut all, own.start as usize, &math.matmul(&inputs, weights).unwrap())
                .unwrap();
        }
        all
    };
    let mut states = [0, 1].map(|_| math.zeros(rows, TUNING_STATE * groups).unwrap());
    for number in 1..=STEPS {
        let tuned = [0, 1].map(|it| math.with_tuned_scales(&weights[it], &states[it]).unwrap());
        let errors = math.subtract(&outputs(&tuned), outputs(&wanted)).unwrap();
        let gradients = math.weight_gradients(&errors, &inputs, &tokens).unwrap();
        let step = AdamStep::new(number, 0.01 * (1.0 - number as f32 / STEPS as f32));
        for ((state, weights), gradient) in states.iter_mut().zip(&weights).zip(&gradients) {
            math.tune_scales(state, weights, gradient, step).unwrap();
        }
    }
    for (state, factors) in states.iter().zip(&factors) {
        let changes = math.rearrange(state, Runs::Slice { run: TUNING_STATE, first: 0, count: 1 });
        let found = math.elementwise(changes.unwrap(), Unary::Shift(1.0), None).unwrap();
        for (found, factor) in
            math.download(&found).unwrap().iter().zip(math.download(factors).unwrap())
        {
            assert!((found - factor).abs() < 0.003, "{found} against {factor}");
        }
    }
}

fn check_both_precisions(math: &impl Gradients) {
    for is_fast in [false, true] {
        math.allow_fast_products(is_fast).unwrap();
        check_tuning(math);
    }
}

#[test]
fn tuning_finds_the_factors_that_made_the_outputs() {
    check_both_precisions(&CpuMath::with_integers());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tunes_scales() {
    check_both_precisions(&cuda());
}

#[test]
fn a_stored_chunk_opens_again_and_takes_factors() {
    let (rows, cols) = (4, 512);
    let values = (0..).map(|at| (at as f32 * 0.7).sin() + 0.3);
    let matrix = Matrix::new(&[rows, cols], safetensors::Dtype::F16, values);
    let schemes = ["int2", "int3", "int4", "int6", "nvfp4", "fp8"];
    let others = [json!({"scheme": "int4", "symmetric": false})];
    let mut plans = Vec::from_iter(
        schemes.map(|scheme| json!({"scheme": scheme})).into_iter().chain(others).map(|options| {
            let planned = plan(&matrix.file(), &options).unwrap().tensors.remove(0);
            (options.to_string(), planned)
        }),
    );
    for kind in [Q4_0, Q4_1, Q2K, Q4K, Iq4Xs, Iq3Xxs] {
        let mut planned = plans[0].1.clone();
        planned.action = Action::Blocks(BlockRecipe {
            kind,
            search: true,
            carried: false,
            importance: Default::default(),
        });
        plans.push((kind.to_string(), planned));
    }
    for (name, planned) in plans {
        let encoder = GridEncoder::new(&planned.tensor, &planned.action, || Ok(1.3)).unwrap();
        let span = Span { row: 0, rows: rows as u64, col: 0, cols: cols as u64 };
        let mut lane = CpuLane::default();
        lane.input(4 * rows * cols).unwrap().copy_from_slice(bytemuck::cast_slice(&matrix.values));
        let mut rounded = || {
            let fit = encoder.fit(&mut lane, span, &[]).unwrap();
            let grid = encoder.grid(fit.scales.clone());
            let level = |(at, &weight): (usize, &f32)| match grid.codebook {
                // The least magnitude, with every sign positive, is an entry of each codebook.
                Some(book) => book.magnitudes.len() as u8,
                None => grid.nearest(weight, grid.scales[at / grid.group]).0,
            };
            let indices = Vec::from_iter(matrix.values.iter().enumerate().map(level));
            (encoder.finish(fit, &indices).unwrap(), indices)
        };
        let decoded = |chunk, factors: &[f32]| {
            let (fit, indices) = encoder.reopen(chunk, span, factors);
            let (fit, indices) = encoder.reopen(encoder.finish(fit, &indices).unwrap(), span, &[]);
            let mut values = vec![0.0; rows * cols];
            encoder.grid(fit.scales).decode(0, &indices, cols, &mut values);
            values
        };
        let (chunk, indices) = rounded();
        let parts = chunk.parts.clone();
        let (fit, found) = encoder.reopen(chunk, span, &[]);
        assert!(found == indices && encoder.finish(fit, &found).unwrap().parts == parts, "{name}");

        assert_eq!(encoder.tunable_group().is_none(), name.contains("fp"), "{name}");
        let Some(group) = encoder.tunable_group() else { continue };
        // Powers of two are exact in any type.
        let factors = Vec::from_iter((0..rows * cols / group).map(|at| [0.5, 1.0, 2.0][at % 3]));
        let before = decoded(rounded().0, &[]);
        let expected = Vec::from_iter((0..rows * cols).map(|at| before[at] * factors[at / group]));
        assert_close(&decoded(rounded().0, &factors), &expected, &name);
    }
}

#[test]
fn only_a_model_that_fits_is_distilled_and_only_its_scales_change() {
    // Fewer steps, or finer codes, would leave it to chance whether the held-out batch gains.
    let options = json!({"scheme": "int2", "effort": "best", "calibration_tokens": 12288, "sequence_length": 16});
    let files = || folder("tests/fixtures/sink_model");
    let plan = plan_on(Hardware::default(), files(), &options).unwrap();
    let free_bytes = plan.model.as_ref().unwrap().original.distillation_bytes(12288) - 1;
    let cramped =
        plan_on(Hardware { free_bytes, ..Hardware::default() }, files(), &options).unwrap();
    assert_ne!(plan.calibration_key("cpu"), cramped.calibration_key("cpu"));
    let results = [plan, cramped].map(|plan| run_plan(&mut Device::cpu(1), &plan).unwrap().0);
    let [distilled, rounded] = results
        .each_ref()
        .map(|files| safetensors::SafeTensors::deserialize(&files["model.safetensors"]).unwrap());
    let differs = |name: &&str| distilled.tensor(name).unwrap() != rounded.tensor(name).unwrap();
    let changed = Vec::from_iter(distilled.names().into_iter().filter(differs));
    assert!(
        !changed.is_empty() && changed.iter().all(|name| name.contains("scale")),
        "{changed:?}"
    );
}
