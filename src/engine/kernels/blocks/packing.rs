//! Where each bit of a block lies.
//!
//! A level is stored as a code: its place among the type's levels, counted from the lowest. Scales
//! are stored likewise, and mins follow them in the same list. Q8_0's levels and Q6_K's scales are
//! two's complement instead, and E2M1 levels are a sign and a magnitude. The types with a
//! codebook are in `vectors.rs`.

use half::f16;

use super::vectors;
use crate::engine::scheme::{BlockType, E2M1_MAGNITUDES, Group, Levels, ScaleType, UNEVEN_LEVELS};

const MAX_WEIGHTS: usize = 256;
const MAX_SCALES: usize = 32;
/// MXFP4 stores the exponent of `d` plus this, in one byte.
const EXPONENT_BIAS: i32 = 128;

/// `bits` bits of every value, from bit `shift` up, stored from byte `at` on. The first `run` values
/// take the lowest bits of `run` bytes, the next `run` values the bits above, and so on until those
/// bytes are full.
#[derive(Clone, Copy)]
struct Field {
    bits: usize,
    shift: usize,
    run: usize,
}

/// Each field is given as `at`, `bits`, `shift` and `run`.
type Fields = &'static [[usize; 4]];

struct BitLayout {
    d: usize,
    dmin: Option<usize>,
    codes: Fields,
    scales: Fields,
}

#[inline(always)]
const fn bit_layout(kind: BlockType) -> BitLayout {
    use BlockType::*;
    let (d, dmin, codes, scales): (_, _, Fields, Fields) = match kind {
        Q8_0 => (0, None, &[[2, 8, 0, 32]], &[]),
        Q4_0 | Iq4Nl => (0, None, &[[2, 4, 0, 16]], &[]),
        Q4_1 => (0, Some(2), &[[4, 4, 0, 16]], &[]),
        Q5_0 => (0, None, &[[2, 1, 4, 1], [6, 4, 0, 16]], &[]),
        Q5_1 => (0, Some(2), &[[4, 1, 4, 1], [8, 4, 0, 16]], &[]),
        Q2K => (80, Some(82), &[[16, 2, 0, 32]], &[[0, 4, 0, 16]]),
        Q3K => (108, None, &[[0, 1, 2, 32], [32, 2, 0, 32]], &[[96, 4, 0, 8], [104, 2, 4, 4]]),
        // The scales of these two and the codes of TQ1_0 follow no such pattern.
        Q4K => (0, Some(2), &[[16, 4, 0, 32]], &[]),
        Q5K => (0, Some(2), &[[16, 1, 4, 32], [48, 4, 0, 32]], &[]),
        Tq1_0 => (52, None, &[], &[]),
        Q6K => (208, None, &[[0, 4, 0, 64], [128, 2, 4, 32]], &[[192, 8, 0, 16]]),
        Iq4Xs => (0, None, &[[8, 4, 0, 16]], &[[2, 2, 4, 1], [4, 4, 0, 1]]),
        Tq2_0 => (64, None, &[[0, 2, 0, 32]], &[]),
        Mxfp4 => (0, None, &[[1, 4, 0, 16]], &[]),
        Nvfp4 => (0, None, &[[4, 4, 0, 8]], &[]),
        Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S => (0, None, &[], &[]),
    };
    BitLayout { d, dmin, codes, scales }
}

impl Field {
    /// Shows `visit` the first byte, the first value and the bit position of each run.
    #[inline(always)]
    fn for_each_run(
        fields: Fields,
        count: usize,
        mut visit: impl FnMut(Self, usize, usize, usize),
    ) {
        for &[at, bits, shift, run] in fields {
            for index in 0..count / run {
                let byte = at + index / (8 / bits) * run;
                visit(Self { bits, shift, run }, byte, index * run, index % (8 / bits) * bits);
            }
        }
    }

    #[inline(always)]
    fn mask(self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }
}

#[inline(always)]
fn store(fields: Fields, values: &[u8], block: &mut [u8]) {
    Field::for_each_run(
        fields,
        values.len(),
        #[inline(always)]
        |field, byte, first, position| {
            let bytes = &mut block[byte..][..field.run];
            for (byte, value) in bytes.iter_mut().zip(&values[first..][..field.run]) {
                *byte |= (value >> field.shift & field.mask()) << position;
            }
        },
    );
}

#[inline(always)]
fn load(fields: Fields, values: &mut [u8], block: &[u8]) {
    Field::for_each_run(
        fields,
        values.len(),
        #[inline(always)]
        |field, byte, first, position| {
            let bytes = &block[byte..][..field.run];
            for (byte, value) in bytes.iter().zip(&mut values[first..][..field.run]) {
                *value |= (byte >> position & field.mask()) << field.shift;
            }
        },
    );
}

/// Bytes 4 to 15 of Q4_K and Q5_K. The first four scales and mins have a byte each. Each of the last
/// four puts its top two bits above one of those, and its low four in the last four bytes.
fn store_six_bits(values: &[u8], block: &mut [u8]) {
    for (list, values) in values.chunks(8).enumerate() {
        for (index, (early, late)) in values.iter().zip(&values[4..]).enumerate() {
            block[4 + 4 * list + index] = early | (late >> 4) << 6;
            block[12 + index] |= (late & 15) << (4 * list);
        }
    }
}

fn load_six_bits(values: &mut [u8], block: &[u8]) {
    for (list, values) in values.chunks_mut(8).enumerate() {
        for index in 0..4 {
            let byte = block[4 + 4 * list + index];
            values[index] = byte & 63;
            values[4 + index] = (byte >> 6) << 4 | block[12 + index] >> (4 * list) & 15;
        }
    }
}

/// For each byte of TQ1_0, the weights whose codes are its base-3 digits, most significant first.
fn ternary_digits() -> impl Iterator<Item = impl Iterator<Item = usize>> {
    let runs = [(0..32, 160), (160..176, 240), (240..244, 256)];
    runs.into_iter().flat_map(|(starts, end)| {
        starts.clone().map(move |start| (start..end).step_by(starts.len()))
    })
}

/// A byte holds its five digits as a fraction of 256, so that each can be multiplied out.
fn store_base_3(codes: &[u8], block: &mut [u8]) {
    for (byte, digits) in block.iter_mut().zip(ternary_digits()) {
        let number: u32 = digits
            .zip([81, 27, 9, 3, 1])
            .map(|(index, power)| u32::from(codes[index]) * power)
            .sum();
        *byte = (number * 256).div_ceil(243) as u8;
    }
}

fn load_base_3(codes: &mut [u8], block: &[u8]) {
    for (byte, digits) in block.iter().zip(ternary_digits()) {
        for (index, power) in digits.zip([1, 3, 9, 27, 81]) {
            codes[index] = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
        }
    }
}

/// What is subtracted from a level, and from a scale, to store it.
#[inline(always)]
fn origins(kind: BlockType) -> (i8, i8) {
    let shape = kind.shape();
    let origin = |(low, _): (i8, i8)| if low <= -127 { 0 } else { low };
    (origin(shape.range), shape.scale_range.map_or(0, origin))
}

#[inline(always)]
fn scale_count(kind: BlockType) -> usize {
    let shape = kind.shape();
    shape
        .scale_range
        .map_or(0, |_| shape.groups() * if shape.levels == Levels::Shifted { 2 } else { 1 })
}

/// Q4_1 and Q5_1 store the offset that is added, and the K types the one that is subtracted.
#[inline(always)]
fn stored_dmin(kind: BlockType, dmin: f32) -> f32 {
    if kind.shape().scale_range.is_none() { -dmin } else { dmin }
}

#[inline(always)]
fn pack_block(kind: BlockType, levels: &[i8], groups: &[Group], block: &mut [u8]) {
    if let Some(book) = kind.codebook() {
        return vectors::pack_block(kind, book, levels, groups, block);
    }
    let layout = bit_layout(kind);
    let (level_origin, scale_origin) = origins(kind);
    let codes = &mut [0; MAX_WEIGHTS][..levels.len()];
    let scales = &mut [0; MAX_SCALES][..scale_count(kind)];
    for (code, &level) in codes.iter_mut().zip(levels) {
        *code = match kind.shape().levels {
            Levels::Uneven => UNEVEN_LEVELS.iter().map(|&other| u8::from(other < level)).sum(),
            Levels::E2m1 => {
                let below = E2M1_MAGNITUDES.iter().map(|&other| u8::from(other < level.abs()));
                below.sum::<u8>() | u8::from(level < 0) << 3
            }
            _ => level.wrapping_sub(level_origin) as u8,
        };
    }
    let values = groups.iter().map(|group| group.scale).chain(groups.iter().map(|group| group.min));
    scales
        .iter_mut()
        .zip(values)
        .for_each(|(code, value)| *code = (value as i8).wrapping_sub(scale_origin) as u8);
    store(layout.codes, codes, block);
    store(layout.scales, scales, block);
    match kind {
        BlockType::Q4K | BlockType::Q5K => store_six_bits(scales, block),
        BlockType::Tq1_0 => store_base_3(codes, block),
        _ => {}
    }
    if kind == BlockType::Mxfp4 {
        block[layout.d] =
            (f64::from(groups[0].d).log2().round() as i32).saturating_add(EXPONENT_BIAS) as u8;
    } else if kind == BlockType::Nvfp4 {
        let doubled = Vec::from_iter(groups.iter().map(|group| 2.0 * group.d));
        block[..groups.len()].copy_from_slice(&ScaleType::Ue4m3.to_bytes(&doubled));
    } else {
        block[layout.d..][..2].copy_from_slice(&f16::from_f32(groups[0].d).to_le_bytes());
    }
    if let Some(at) = layout.dmin {
        block[at..][..2]
            .copy_from_slice(&f16::from_f32(stored_dmin(kind, groups[0].dmin)).to_le_bytes());
    }
}

#[inline(always)]
fn unpack_block(kind: BlockType, levels: &mut [i8], groups: &mut [Group], block: &[u8]) {
    if let Some(book) = kind.codebook() {
        return vectors::unpack_block(kind, book, levels, groups, block);
    }
    let layout = bit_layout(kind);
    let (level_origin, scale_origin) = origins(kind);
    let codes = &mut [0; MAX_WEIGHTS][..levels.len()];
    let scales = &mut [0; MAX_SCALES][..scale_count(kind)];
    load(layout.codes, codes, block);
    load(layout.scales, scales, block);
    match kind {
        BlockType::Q4K | BlockType::Q5K => load_six_bits(scales, block),
        BlockType::Tq1_0 => load_base_3(codes, block),
        _ => {}
    }
    for (level, &code) in levels.iter_mut().zip(&*codes) {
        *level = match kind.shape().levels {
            Levels::Uneven => UNEVEN_LEVELS[usize::from(code & 15)],
            Levels::E2m1 => {
                E2M1_MAGNITUDES[usize::from(code & 7)] * if code & 8 == 0 { 1 } else { -1 }
            }
            _ => (code as i8).wrapping_add(level_origin),
        };
    }
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let d = match kind {
        BlockType::Mxfp4 => 2f64.powi(i32::from(block[layout.d]) - EXPONENT_BIAS) as f32,
        _ => half(layout.d),
    };
    let dmin = layout.dmin.map_or(0.0, |at| stored_dmin(kind, half(at)));
    let count = groups.len();
    let scale = |index: usize| {
        scales.get(index).map_or(1.0, |&code| f32::from((code as i8).wrapping_add(scale_origin)))
    };
    for (index, group) in groups.iter_mut().enumerate() {
        *group = Group { d, dmin, scale: scale(index), min: scale(count + index) };
    }
    if kind == BlockType::Nvfp4 {
        let doubled = ScaleType::Ue4m3.values_of(&block[..count]);
        groups.iter_mut().zip(doubled).for_each(|(group, doubled)| group.d = doubled / 2.0);
    }
}

/// Runs `$body` with `$kind` as a constant, so that each type gets loops of fixed lengths.
macro_rules! for_this_type {
    ($kind:ident, $body:block) => {
        for_this_type!(
            $kind, $body,
            Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K Iq4Nl Iq4Xs Tq1_0 Tq2_0
            Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S Mxfp4 Nvfp4
        )
    };
    ($kind:ident, $body:block, $($name:ident)*) => {
        match $kind { $(BlockType::$name => { let $kind = BlockType::$name; $body })* }
    };
}

pub fn pack(kind: BlockType, levels: &[i8], groups: &[Group]) -> Vec<u8> {
    let mut bytes = vec![0; kind.bytes_for(levels.len() as u64) as usize];
    for_this_type!(kind, {
        let shape = kind.shape();
        let blocks = levels.chunks_exact(shape.weights).zip(groups.chunks_exact(shape.groups()));
        for ((levels, groups), block) in blocks.zip(bytes.chunks_exact_mut(shape.bytes)) {
            pack_block(kind, levels, groups, block);
        }
    });
    bytes
}

pub fn unpack(kind: BlockType, bytes: &[u8]) -> (Vec<i8>, Vec<Group>) {
    let count = bytes.len() / kind.shape().bytes * kind.shape().weights;
    let mut levels = vec![0; count];
    let mut groups = vec![Group::default(); count / kind.shape().group];
    for_this_type!(kind, {
        let shape = kind.shape();
        let blocks =
            levels.chunks_exact_mut(shape.weights).zip(groups.chunks_exact_mut(shape.groups()));
        for ((levels, groups), block) in blocks.zip(bytes.chunks_exact(shape.bytes)) {
            unpack_block(kind, levels, groups, block);
        }
    });
    (levels, groups)
}
