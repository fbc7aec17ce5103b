//! MLX's affine groups in the kernels. Only whole models reach them through a job.

use rand::prelude::*;
use rand_distr::StandardNormal;

use super::devices::levels;
use crate::engine::containers::mlx::{GROUPS, Mode, Settings};
use crate::engine::io::Tiling;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::kernels::cuda::{CudaLane, Gpu, Program};
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput, Encode, Encoded, Lane, Quantizer};
use crate::engine::scheme::{FloatType, Method, ScaleRule, ScaleType};

const ROWS: usize = 5;
const COLS: usize = 384;

struct Case {
    quantizer: Quantizer,
    tiling: Tiling,
    weights: Vec<f32>,
}

/// Every width in every size of group. The rows are plain, shifted each way, empty and tiny.
fn cases(search: bool) -> impl Iterator<Item = Case> {
    let mut rng = StdRng::seed_from_u64(1);
    let scales =
        [ScaleType::Bf16, ScaleType::F16, ScaleType::F32, ScaleType::Bf16].into_iter().cycle();
    let sizes = [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| GROUPS.map(|group| (bits, group)));
    sizes.zip(scales).map(move |((bits, group_size), scale)| {
        let settings = Settings { group_size, bits, mode: Mode::Affine };
        let layout = settings.layout(&[ROWS as u64, COLS as u64], scale).unwrap();
        let method = Method { rule: ScaleRule::MinMax, round_up: false, search };
        let rows = [(0.02, 0.0), (0.1, 1.0), (0.1, -0.2), (0.0, 0.0), (1e-9, 0.0)];
        let draws = rows.into_iter().flat_map(|row| [row; COLS]);
        Case {
            quantizer: Quantizer::new(&layout, method, CodeFormat::of(&layout), 0.0),
            tiling: Tiling {
                rows: ROWS,
                cols: COLS,
                block_rows: 1,
                block_cols: group_size as usize,
            },
            weights: draws
                .map(|(size, mean)| size * rng.sample::<f32, _>(StandardNormal) + mean)
                .collect(),
        }
    })
}

impl Case {
    fn encoding(&self) -> Encode<'_> {
        let (quantizer, tiling) = (&self.quantizer, self.tiling);
        Encode { quantizer, input: FloatType::F32, tiling, preset: None, importance: &[] }
    }

    fn decoding<'a>(&self, steps: &'a [f32], minimums: &'a [f32]) -> Decode<'a> {
        let input =
            DecodeInput::Codes { format: self.quantizer.format, steps, zero_points: &[], minimums };
        Decode { input, tiling: self.tiling, output: FloatType::F32 }
    }

    fn round_trip(&self, lane: &mut dyn Lane) -> (Encoded, Vec<f32>) {
        lane.input(4 * ROWS * COLS).unwrap().copy_from_slice(bytemuck::cast_slice(&self.weights));
        let encoded = lane.encode(&self.encoding()).unwrap();
        lane.input(encoded.codes.len()).unwrap().copy_from_slice(&encoded.codes);
        let decoded = lane.decode(&self.decoding(&encoded.scales, &encoded.minimums)).unwrap();
        (encoded, bytemuck::pod_collect_to_vec(&decoded.values))
    }

    fn assert_same_as_cpu(&self, lane: &mut dyn Lane) {
        let (expected, found) = (self.round_trip(&mut CpuLane::default()), self.round_trip(lane));
        let [expected, found] =
            [expected, found].map(|(Encoded { codes, scales, minimums, errors, .. }, values)| {
                (codes, scales, minimums, values, errors.positive, errors.negative)
            });
        assert!(expected == found, "{:?}", self.quantizer);
    }
}

#[test]
fn each_weight_takes_the_nearest_multiple_above_its_minimum() {
    for case in cases(true) {
        let (encoded, values) = case.round_trip(&mut CpuLane::default());
        let bits = case.quantizer.format.value.bits() as usize;
        let bit = |at: usize| u32::from(encoded.codes[at / 8] >> (at % 8) & 1);
        let mut squares = 0.0;
        for (index, (&weight, &value)) in case.weights.iter().zip(&values).enumerate() {
            let code = f64::from((0..bits).map(|at| bit(index * bits + at) << at).sum::<u32>());
            let group = index / case.tiling.block_cols;
            let [step, minimum] = [encoded.scales[group], encoded.minimums[group]].map(f64::from);
            let position =
                ((f64::from(weight) - minimum) / step).clamp(0.0, f64::from((1 << bits) - 1));
            assert!((position - code).abs() <= 0.5001, "{position} became {code}");
            assert!((f64::from(value) - (code * step + minimum)).abs() <= 1e-4 * step);
            squares += f64::from(weight - value).powi(2);
        }
        assert!((encoded.errors.squared_error / squares - 1.0).abs() < 1e-4);
    }
}

#[test]
fn the_search_lowers_the_error_alike_in_every_instruction_set() {
    for (fast, searched) in cases(false).zip(cases(true)) {
        let error = |case: &Case| case.round_trip(&mut CpuLane::default()).0.errors.squared_error;
        assert!(error(&searched) < error(&fast), "{:?}", searched.quantizer);
        levels()
            .into_iter()
            .for_each(|level| searched.assert_same_as_cpu(&mut CpuLane::at_level(level)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_the_minimums_of_the_cpu() {
    let mut lane = CudaLane::new(&Gpu::open(0).unwrap()).unwrap();
    cases(false).step_by(4).chain(cases(true)).for_each(|case| case.assert_same_as_cpu(&mut lane));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels_with_minimums() {
    for case in cases(true).step_by(4) {
        for program in
            [Program::encode(&case.encoding()), Program::decode(&case.decoding(&[], &[]))]
        {
            assert!(program.compile((9, 0)).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
