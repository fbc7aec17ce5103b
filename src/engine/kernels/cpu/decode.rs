//! The dequantize kernel, which also casts plain floats.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::block::padded;
use super::{Buffers, LANES, STRIP, convert, grown, measure, rounding};
use crate::engine::io::Tiling;
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput, Decoded, ErrorSums};

#[inline(always)]
pub fn decode<S: Simd>(simd: S, call: &Decode, input: &[u8], scratch: &mut Buffers) -> Decoded {
    let Tiling { rows, cols, block_cols, .. } = call.tiling;
    let (line_bytes, strip_rows) = (call.input_line_bytes(), (STRIP / cols).max(1));
    let mut values = vec![0; rows * cols * call.output.bytes()];
    let mut errors = ErrorSums::default();
    let mut block = 0;
    let strips = input[..rows * line_bytes].chunks(strip_rows * line_bytes);
    for (bytes, narrowed) in strips.zip(values.chunks_mut(strip_rows * cols * call.output.bytes()))
    {
        let exact = match call.input {
            DecodeInput::Floats(float) => convert::widen(float, bytes, &mut scratch.original),
            DecodeInput::Codes { format, steps, zero_points, minimums } => {
                let usual_zero_point =
                    if format.minimum { format.value.range().0 as i8 } else { 0 };
                let exact = grown(&mut scratch.original, bytes.len() / line_bytes * cols);
                for (packed, line) in bytes.chunks(line_bytes).zip(exact.chunks_mut(cols)) {
                    let codes =
                        &convert::unpack(format.packing.bits, packed, &mut scratch.codes)[..cols];
                    for (codes, group) in codes.chunks(block_cols).zip(line.chunks_mut(block_cols))
                    {
                        let zero_point =
                            zero_points.get(block).copied().unwrap_or(usual_zero_point);
                        decode_group(simd, format, steps[block], zero_point, codes, group);
                        if let Some(minimum) = minimums.get(block) {
                            group.iter_mut().for_each(|value| *value += minimum);
                        }
                        block += 1;
                    }
                }
                exact
            }
        };
        convert::narrow(call.output, exact, narrowed);
        let output = convert::widen(call.output, narrowed, &mut scratch.output);
        errors.merge(&measure::measure(simd, exact, output));
    }
    Decoded { values, errors }
}

#[inline(always)]
fn decode_group<S: Simd>(
    simd: S,
    format: CodeFormat,
    step: f32,
    zero_point: i8,
    codes: &[u8],
    values: &mut [f32],
) {
    let (codes, codes_tail) = codes.as_chunks::<LANES>();
    let (values, values_tail) = values.as_chunks_mut::<LANES>();
    for (codes, values) in codes.iter().zip(values) {
        (code_values(simd, format, zero_point, codes) * step).store_array(values);
    }
    if !codes_tail.is_empty() {
        let tail = code_values(simd, format, zero_point, &padded(codes_tail)) * step;
        values_tail.copy_from_slice(&tail.as_slice()[..codes_tail.len()]);
    }
}

#[inline(always)]
fn code_values<S: Simd>(
    simd: S,
    format: CodeFormat,
    zero_point: i8,
    codes: &[u8; LANES],
) -> f32x16<S> {
    let codes = i32x16::from_fn(simd, |lane| i32::from(codes[lane]));
    let bits = format.value.bits();
    match format.value.minifloat() {
        Some(float) => rounding::from_minifloat(simd, codes, bits, float),
        None => {
            let signed = ((codes ^ format.bias()) << (32 - bits)) >> (32 - bits);
            (signed - i32::from(zero_point)).to_float()
        }
    }
}
