//! The quantize kernel: choose each block's scale, round, measure and pack.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::block::{Tile, padded};
use super::rounding::{self, RoundedLanes};
use super::{Buffers, LANES, STRIP, convert, grown, measure, scales};
use crate::engine::io::Tiling;
use crate::engine::kernels::{BlockScale, Encode, Encoded, ErrorSums, Quantizer};
use crate::engine::scheme::ScaleRule;

#[inline(always)]
pub fn encode<S: Simd>(simd: S, call: &Encode, input: &[u8], scratch: &mut Buffers) -> Encoded {
    let Tiling { rows, cols, block_rows, .. } = call.tiling;
    let format = call.quantizer.format;
    let line_bytes = format.line_bytes(cols);
    let mut encoded = Encoded {
        codes: vec![0; rows * line_bytes],
        scales: Vec::with_capacity(call.tiling.blocks()),
        zero_points: Vec::new(),
        minimums: Vec::new(),
        errors: ErrorSums::default(),
        floored_blocks: 0,
        saturated_blocks: 0,
    };
    let strip_rows = (STRIP / (block_rows * cols)).max(1) * block_rows;
    let input = &input[..call.tiling.elements() * call.input.bytes()];
    for (index, bytes) in input.chunks(strip_rows * cols * call.input.bytes()).enumerate() {
        let weights = convert::widen(call.input, bytes, &mut scratch.original);
        let codes = grown(&mut scratch.codes, weights.len());
        let output = grown(&mut scratch.output, weights.len());
        encode_strip(simd, call, Run { weights, codes, output }, &mut encoded);
        encoded.errors.merge(&measure::measure(simd, weights, output));
        let packed = &mut encoded.codes[index * strip_rows * line_bytes..];
        convert::pack_lines(format.packing, cols, codes, packed);
    }
    encoded
}

/// Weights, with room for their codes and for the values that those decode to.
struct Run<'a> {
    weights: &'a [f32],
    codes: &'a mut [u8],
    output: &'a mut [f32],
}

#[inline(always)]
fn encode_strip<S: Simd>(simd: S, call: &Encode, strip: Run, encoded: &mut Encoded) {
    let Tiling { cols: stride, block_rows, block_cols, .. } = call.tiling;
    let strip_rows = strip.weights.len() / stride;
    for top in (0..strip_rows).step_by(block_rows) {
        for left in (0..stride).step_by(block_cols) {
            let (rows, cols) = (block_rows.min(strip_rows - top), block_cols.min(stride - left));
            let importance = call.importance.get(left..).unwrap_or_default();
            let weights = &strip.weights[top * stride + left..];
            let mut tile = Tile { weights, stride, rows, cols, importance };
            let scale = match call.preset {
                Some(preset) => preset,
                None => scales::choose(simd, call.quantizer, &mut tile),
            };
            for row in top..top + rows {
                let start = row * stride + left;
                let line = Run {
                    weights: &strip.weights[start..start + cols],
                    codes: &mut strip.codes[start..start + cols],
                    output: &mut strip.output[start..start + cols],
                };
                round_line(simd, call.quantizer, &scale, line);
            }
            encoded.scales.push(scale.stored);
            if call.quantizer.format.zero_point {
                encoded.zero_points.push(scale.zero_point as i8);
            }
            if call.quantizer.format.minimum {
                encoded.minimums.push(scale.minimum);
            }
            encoded.floored_blocks += u64::from(scale.floored);
            encoded.saturated_blocks += u64::from(scale.saturated);
        }
    }
}

#[inline(always)]
fn round_line<S: Simd>(simd: S, quantizer: &Quantizer, scale: &BlockScale, line: Run) {
    let format = quantizer.format;
    let (low, high) = format.value.range();
    let low = f32x16::splat(simd, low - scale.zero_point);
    let high = f32x16::splat(simd, high - scale.zero_point);
    let code_offset = scale.zero_point as i32 + format.bias();
    // Two tiny scales can multiply to zero. The weights are then tiny too, and round to zero.
    let divisor = if scale.step == 0.0 { 1.0 } else { scale.step };
    if let Some(float) = format.value.minifloat() {
        let sign_bit = 1 << (format.value.bits() - 1);
        line.round_with(
            simd,
            #[inline(always)]
            |weights| {
                let RoundedLanes { value, code } =
                    rounding::to_minifloat((weights / divisor).abs(), high, float);
                let sign = (weights.bitcast::<i32x16<S>>() >> 31) & sign_bit;
                RoundedLanes { value: value.copysign(weights) * scale.step, code: code | sign }
            },
        );
    } else if matches!(quantizer.method.rule, ScaleRule::Ternary(..)) {
        line.round_with(
            simd,
            #[inline(always)]
            |weights| {
                let sign = weights.simd_lt(-scale.threshold).to_vector()
                    - weights.simd_gt(scale.threshold).to_vector();
                RoundedLanes {
                    value: sign.to_float::<f32x16<S>>() * scale.step,
                    code: sign + code_offset,
                }
            },
        );
    } else {
        line.round_with(
            simd,
            #[inline(always)]
            |weights| {
                let scaled = (weights - scale.minimum) / divisor;
                let RoundedLanes { value, code } = rounding::to_integer(scaled, low, high);
                RoundedLanes { value: value * scale.step + scale.minimum, code: code + code_offset }
            },
        );
    }
}

impl Run<'_> {
    /// `round` gives each weight's code, and the value that it decodes to.
    #[inline(always)]
    fn round_with<S: Simd>(self, simd: S, round: impl Fn(f32x16<S>) -> RoundedLanes<S>) {
        let (weights, weights_tail) = self.weights.as_chunks::<LANES>();
        let (codes, codes_tail) = self.codes.as_chunks_mut::<LANES>();
        let (output, output_tail) = self.output.as_chunks_mut::<LANES>();
        for ((weights, codes), output) in weights.iter().zip(codes).zip(output) {
            let rounded = round(f32x16::load_array_ref(simd, weights));
            *codes = low_bytes(rounded.code);
            rounded.value.store_array(output);
        }
        if !weights_tail.is_empty() {
            let rounded = round(f32x16::load_array(simd, padded(weights_tail)));
            codes_tail.copy_from_slice(&low_bytes(rounded.code)[..weights_tail.len()]);
            output_tail.copy_from_slice(&rounded.value.as_slice()[..weights_tail.len()]);
        }
    }
}

#[inline(always)]
fn low_bytes<S: Simd>(codes: i32x16<S>) -> [u8; LANES] {
    let (first, second) = codes.split();
    let (first, second) = first.narrow(second).split();
    first.narrow(second).cast_unsigned().to_array()
}
