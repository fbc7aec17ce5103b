//! GGUF's block types. `tests/python` holds them against llama.cpp itself.

use fearless_simd::Level;
use rand::prelude::*;
use rand_distr::StudentT;
use safetensors::Dtype;

use super::devices::levels;
use super::harness::Matrix;
use crate::engine::base::names::Named;
use crate::engine::kernels::Lane;
use crate::engine::kernels::blocks::{DecodeBlocks, EncodeBlocks, pack, unpack};
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::kernels::cuda::{CudaLane, Gpu, Program};
use crate::engine::scheme::{BlockType, FloatType};

const FLOATS: [(FloatType, Dtype); 3] =
    [(FloatType::F32, Dtype::F32), (FloatType::Bf16, Dtype::BF16), (FloatType::F16, Dtype::F16)];

/// Returns the types that quantd rounds weights to.
fn encoded_types() -> Vec<BlockType> {
    BlockType::ALL.iter().copied().filter(|&kind| kind != BlockType::Nvfp4).collect()
}

/// Heavy-tailed runs, some of them zero, tiny, constant, of one sign or on a grid.
fn weights(rng: &mut StdRng, count: usize) -> Vec<f32> {
    let mut run = || {
        let change = rng.random_range(0..12);
        let draw = |_| {
            let value = 0.05 * rng.sample(StudentT::new(4f32).unwrap());
            let on_grid = (value * 8.0).round();
            let changed =
                [0.0 * value, 1e-7 * value, 1e-30 * value, 0.37, value.abs() + 1.0, on_grid];
            changed.get(change).copied().unwrap_or(value)
        };
        Vec::from_iter((0..96).map(draw))
    };
    std::iter::repeat_with(&mut run).flatten().take(count).collect()
}

fn assert_same_as_plain_cpu(lane: &mut dyn Lane, kinds: &[BlockType], blocks: usize) {
    let (mut plain, mut rng) = (CpuLane::at_level(Level::baseline()), StdRng::seed_from_u64(3));
    let methods = [(false, false), (true, false), (true, true)];
    let cases = kinds.iter().flat_map(|&kind| methods.map(|method| (kind, method)));
    for ((kind, (search, is_weighted)), (float, dtype)) in
        cases.zip(FLOATS.into_iter().chain([FLOATS[1]]).cycle())
    {
        let count = blocks * kind.shape().weights;
        let file = Matrix::new(&[count], dtype, weights(&mut rng, count)).file();
        let input = &file[file.len() - count * float.bytes()..];
        let importance: Vec<f32> = (0..3 * kind.weights())
            .filter(|_| is_weighted)
            .map(|_| rng.random_range(0.01..9.0))
            .collect();
        let call = EncodeBlocks { kind, search, input: float, count, importance: &importance };
        let [expected, found] = [&mut plain, &mut *lane].map(|lane| {
            lane.input(input.len()).unwrap().copy_from_slice(input);
            let encoded = lane.encode_blocks(&call).unwrap();
            let decode = DecodeBlocks { kind, bytes: &encoded.bytes, output: float };
            (lane.decode_blocks(&decode).unwrap().values, encoded)
        });
        let case = format!("{kind} from {dtype}, search {search}, weighted {is_weighted}");
        assert!(expected.1.bytes == found.1.bytes && expected.0 == found.0, "{case}");
        let (expected, found) = (expected.1.errors, found.1.errors);
        assert!(
            (expected.squared_error - found.squared_error).abs() <= 1e-4 * expected.squared_error,
            "{case}"
        );
        assert_eq!(
            (expected.positive, expected.negative, found.overflowed),
            (found.positive, found.negative, 0),
            "{case}"
        );
    }
}

#[test]
fn instruction_sets_change_no_byte_of_any_block_type() {
    levels().into_iter().skip(1).for_each(|level| {
        assert_same_as_plain_cpu(&mut CpuLane::at_level(level), &encoded_types(), 9)
    });
}

#[test]
fn any_block_packs_back_to_its_own_bytes() {
    let mut rng = StdRng::seed_from_u64(4);
    // Not every byte is a number in base 3, E2M1 has two zeros, and a scale must not be NaN.
    let ambiguous = [BlockType::Tq1_0, BlockType::Mxfp4, BlockType::Nvfp4];
    for &kind in BlockType::ALL.iter().filter(|kind| !ambiguous.contains(kind)) {
        let bytes: Vec<u8> = (0..50 * kind.shape().bytes)
            .map(|index| rng.random::<u8>() & [0xff, 0xfb][index % 2])
            .collect();
        let (levels, groups) = unpack(kind, &bytes);
        assert_eq!(pack(kind, &levels, &groups), bytes, "{kind}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_the_blocks_of_the_cpu() {
    let gpu = Gpu::open(0).unwrap();
    let blocks =
        std::env::var("QUANTD_TEST_CASES").map_or(1000, |count| count.parse().unwrap()) * 3;
    let kinds = encoded_types();
    std::thread::scope(|scope| {
        for kinds in kinds.chunks(2) {
            let mut lane = CudaLane::new(&gpu).unwrap();
            scope.spawn(move || assert_same_as_plain_cpu(&mut lane, kinds, blocks));
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_block_type() {
    let cards = [(7, 5), (9, 0), (12, 0)].into_iter().cycle();
    for ((&kind, card), (float, _)) in
        encoded_types().iter().zip(cards).zip(FLOATS.into_iter().cycle())
    {
        let encode = |search| {
            let call = EncodeBlocks { kind, search, input: float, count: 0, importance: &[] };
            Program::encode_blocks(&call)
        };
        let decode = Program::decode_blocks(&DecodeBlocks { kind, bytes: &[], output: float });
        for program in [encode(false), encode(true), decode] {
            let cubin = program.compile(card).unwrap_or_else(|error| panic!("{kind}: {error}"));
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }
}
