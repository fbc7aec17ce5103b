//! Changes of representation that round nothing but the mantissa: float widths and bit packing.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::grown;
use crate::engine::scheme::{FloatType, Packing};

/// Reads little-endian floats as F32, in place if they already are.
#[inline(always)]
pub fn widen<'a>(float: FloatType, bytes: &'a [u8], scratch: &'a mut Vec<f32>) -> &'a [f32] {
    if let (FloatType::F32, Ok(aligned)) = (float, bytemuck::try_cast_slice(bytes)) {
        return aligned;
    }
    let floats = grown(scratch, bytes.len() / float.bytes());
    match float {
        FloatType::F32 => bytemuck::cast_slice_mut(floats).copy_from_slice(bytes),
        FloatType::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes) {
            Ok(aligned) => aligned.convert_to_f32_slice(floats),
            Err(_) => bytemuck::pod_collect_to_vec::<u8, f16>(bytes).convert_to_f32_slice(floats),
        },
        FloatType::Bf16 => {
            for (float, &pair) in floats.iter_mut().zip(bytes.as_chunks::<2>().0) {
                *float = f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16);
            }
        }
    }
    floats
}

/// Rounds to nearest with ties to even.
#[inline(always)]
pub fn narrow(float: FloatType, values: &[f32], bytes: &mut [u8]) {
    match float {
        FloatType::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        FloatType::F16 => {
            let mut halves = [f16::ZERO; 256];
            for (values, bytes) in values.chunks(256).zip(bytes.chunks_mut(512)) {
                halves[..values.len()].convert_from_f32_slice(values);
                bytes.copy_from_slice(bytemuck::cast_slice(&halves[..values.len()]));
            }
        }
        FloatType::Bf16 => {
            for (pair, value) in bytes.as_chunks_mut::<2>().0.iter_mut().zip(values) {
                let bits = value.to_bits();
                let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
                let kept = if value.is_nan() { bits | 0x40_0000 } else { rounded };
                *pair = ((kept >> 16) as u16).to_le_bytes();
            }
        }
    }
}

/// Packs lines of `cols` one-byte codes into `packed`, whose padding is already zero.
#[inline(always)]
pub fn pack_lines(packing: Packing, cols: usize, codes: &[u8], packed: &mut [u8]) {
    let line_bytes = packing.line_bytes(cols as u64) as usize;
    for (codes, packed) in codes.chunks(cols).zip(packed.chunks_mut(line_bytes)) {
        match packing.bits {
            2 => pack(codes, packed, |four: [u8; 4]| {
                (u32::from_le_bytes(four) & 0x0303_0303).wrapping_mul(0x0104_1040).to_le_bytes()[3]
            }),
            4 => pack(codes, packed, |[low, high]: [u8; 2]| (low & 0xf) | (high << 4)),
            3 => pack_straddling::<3>(codes, packed),
            5 => pack_straddling::<5>(codes, packed),
            6 => pack_straddling::<6>(codes, packed),
            _ => packed[..codes.len()].copy_from_slice(codes),
        }
    }
}

/// Eight codes fill `BITS` bytes.
#[inline(always)]
fn pack_straddling<const BITS: usize>(codes: &[u8], packed: &mut [u8]) {
    let join = |codes: &[u8]| {
        let append = |word: u64, &code: &u8| word << BITS | u64::from(code) & ((1 << BITS) - 1);
        codes.iter().rev().fold(0, append).to_le_bytes()
    };
    let (whole, tail) = codes.as_chunks::<8>();
    for (bytes, eight) in packed.as_chunks_mut::<BITS>().0.iter_mut().zip(whole) {
        bytes.copy_from_slice(&join(eight)[..BITS]);
    }
    let tail_bytes = (tail.len() * BITS).div_ceil(8);
    packed[whole.len() * BITS..][..tail_bytes].copy_from_slice(&join(tail)[..tail_bytes]);
}

#[inline(always)]
fn pack<const PER_BYTE: usize>(
    codes: &[u8],
    packed: &mut [u8],
    join: impl Fn([u8; PER_BYTE]) -> u8,
) {
    let (whole, tail) = codes.as_chunks::<PER_BYTE>();
    for (byte, &group) in packed.iter_mut().zip(whole) {
        *byte = join(group);
    }
    if !tail.is_empty() {
        packed[whole.len()] = join(std::array::from_fn(|i| tail.get(i).copied().unwrap_or(0)));
    }
}

/// One line's codes at one to a byte, in the low bits, followed by those of its padding.
#[inline(always)]
pub fn unpack<'a>(bits: u32, packed: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
    match bits {
        2 => spread::<4>(packed, scratch),
        4 => spread::<2>(packed, scratch),
        3 => spread_straddling::<3>(packed, scratch),
        5 => spread_straddling::<5>(packed, scratch),
        6 => spread_straddling::<6>(packed, scratch),
        _ => packed,
    }
}

#[inline(always)]
fn spread_straddling<'a, const BITS: usize>(packed: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
    let codes = grown(scratch, packed.len().div_ceil(BITS) * 8);
    for (eight, bytes) in codes.as_chunks_mut::<8>().0.iter_mut().zip(packed.chunks(BITS)) {
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        *eight = std::array::from_fn(|i| (word >> (i * BITS)) as u8);
    }
    codes
}

#[inline(always)]
fn spread<'a, const PER_BYTE: usize>(packed: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
    let codes = grown(scratch, packed.len() * PER_BYTE);
    for (group, byte) in codes.as_chunks_mut::<PER_BYTE>().0.iter_mut().zip(packed) {
        *group = std::array::from_fn(|i| byte >> (i * 8 / PER_BYTE));
    }
    codes
}
