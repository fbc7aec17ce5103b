//! Output bytes depend on neither the device, the instruction set, the threads nor the chunk size.

use fearless_simd::Level;
use serde_json::{Value, json};

use super::cases::{Case, cases};
use super::harness::{self, Ran};
use crate::engine::base::error::Result;
use crate::engine::io::Span;
use crate::engine::job::Device;
use crate::engine::kernels::cuda::{CudaLane, Gpu, Program};
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput, Encode, Lane, Quantizer};
use crate::engine::math::CudaMath;
use crate::engine::recipe::Order;
use crate::engine::report::TensorReport;
use crate::engine::scheme::FloatType;

/// These widths cover every size of a team of threads, and both alignments.
const GPU_WIDTHS: [usize; 12] = [7, 16, 33, 64, 225, 256, 1000, 1030, 2048, 4093, 4096, 9000];

/// Quantizes, dequantizes and casts on `device`, and holds each result against the plain CPU's.
fn assert_same_as_cpu(device: &mut Device, case: &Case, float: &str) {
    let mut compare = |file: &[u8], options: &Value| -> Option<Ran> {
        let expected = harness::try_run(&mut Device::cpu(64), file, options);
        match (expected, harness::try_run(device, file, options)) {
            (Ok(expected), Ok(found)) => {
                assert!(expected.file == found.file, "{options} after {case}");
                let (a, b) = (&expected.report.tensors[0], &found.report.tensors[0]);
                let exact =
                    |t: &TensorReport| (t.zero_ratio, t.positive_ratio, t.scale_min, t.scale_max);
                assert_eq!(exact(a), exact(b), "{options} after {case}");
                for (a, b) in [
                    (a.errors.rmse, b.errors.rmse),
                    (a.errors.mean_abs_error, b.errors.mean_abs_error),
                    (a.errors.max_abs_error, b.errors.max_abs_error),
                    (a.errors.relative_error, b.errors.relative_error),
                ] {
                    let (a, b) = (a.unwrap_or(-1.0), b.unwrap_or(-1.0));
                    assert!(
                        (a - b).abs() <= 1e-4 * a.abs(),
                        "{options} after {case}: {a} against {b}"
                    );
                }
                assert_eq!(expected.report.warnings.len(), found.report.warnings.len(), "{case}");
                Some(found)
            }
            (expected, found) => {
                let message = |result: Result<Ran>| result.err().map(|error| error.to_string());
                assert_eq!(message(expected), message(found), "{options} after {case}");
                None
            }
        }
    };
    let quantized =
        compare(&case.matrix.file(), &case.options).unwrap_or_else(|| panic!("{case} failed"));
    compare(&quantized.file, &json!({"scheme": float}));
    compare(&case.matrix.file(), &json!({"scheme": float}));
}

fn floats() -> impl Iterator<Item = &'static str> {
    ["f32", "bf16", "f16"].into_iter().cycle()
}

pub fn levels() -> Vec<Level> {
    let mut levels = vec![Level::baseline(), Level::new()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(Level::new().as_avx2().map(Level::Avx2));
    levels
}

#[test]
fn chunks_threads_and_instruction_sets_change_no_byte() {
    let settings = levels()
        .into_iter()
        .cycle()
        .zip([(3, 32), (1, 100), (2, 1 << 20), (2, 700)].into_iter().cycle());
    for ((case, float), (level, (threads, chunk))) in
        cases(7, &[7, 33, 64, 225, 256]).take(200).zip(floats()).zip(settings)
    {
        assert_same_as_cpu(&mut harness::cpu(level, threads, chunk), &case, float);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_the_bytes_of_the_cpu() {
    let gpu = Gpu::open(0).unwrap();
    let count: usize =
        std::env::var("QUANTD_TEST_CASES").map_or(1000, |count| count.parse().unwrap());
    let chunks = [1 << 22, 1 << 22, 1 << 22, 500];
    // Most of the time goes to compiling kernels, which threads do side by side.
    std::thread::scope(|scope| {
        for (seed, chunk) in (100..116).zip(chunks.into_iter().cycle()) {
            let lanes =
                (0..2).map(|_| Box::new(CudaLane::new(&gpu).unwrap()) as Box<dyn Lane>).collect();
            let mut device = Device::of_lanes(lanes, chunk);
            scope.spawn(move || {
                for (case, float) in cases(seed, &GPU_WIDTHS).take(count.div_ceil(16)).zip(floats())
                {
                    assert_same_as_cpu(&mut device, &case, float);
                }
            });
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kind_of_kernel() {
    let oldest_and_newest = [(7, 5), (9, 0), (12, 0)].into_iter().cycle();
    for card in [(7, 5), (12, 0)] {
        assert!(CudaMath::program().compile(card).unwrap().starts_with(b"\x7fELF"));
        for float in [FloatType::Bf16, FloatType::F16, FloatType::F32] {
            assert!(Program::peak(float).compile(card).unwrap().starts_with(b"\x7fELF"));
        }
    }
    let floats =
        [FloatType::Bf16, FloatType::F32, FloatType::F32, FloatType::F16].into_iter().cycle();
    for (index, ((case, card), float)) in
        cases(8, &GPU_WIDTHS).take(60).zip(oldest_and_newest).zip(floats).enumerate()
    {
        let plan = harness::plan(&case.matrix.file(), &case.options).unwrap();
        let recipe = plan.tensors[0].recipe().unwrap();
        let (format, tiles) =
            (CodeFormat::of(&recipe.layout), Order::of(&recipe.layout).unwrap().tiles());
        let quantizer = Quantizer::new(&recipe.layout, recipe.method, format, 1.0);
        let tiling = Span { row: 0, rows: tiles.rows, col: 0, cols: tiles.cols }
            .tiling(tiles.block_rows, tiles.block_cols);
        let preset = (index % 10 == 0).then(Default::default);
        let codes = DecodeInput::Codes { format, steps: &[], zero_points: &[], minimums: &[] };
        let input = if index % 7 == 0 { DecodeInput::Floats(FloatType::F16) } else { codes };
        let importance = &[1.0][..usize::from(index % 4 == 1)];
        let encode = Encode { quantizer: &quantizer, input: float, tiling, preset, importance };
        let decode = Decode { input, tiling, output: float };
        for program in [Program::encode(&encode), Program::decode(&decode)] {
            let cubin = program.compile(card).unwrap_or_else(|error| panic!("{case}: {error}"));
            assert!(cubin.starts_with(b"\x7fELF"), "{case}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_ptx_for_a_card_that_it_does_not_know() {
    let ptx = CudaMath::program().compile((99, 0)).unwrap();
    assert!(ptx.ends_with(&[0]) && String::from_utf8(ptx).unwrap().contains(".target sm_1"));
}
