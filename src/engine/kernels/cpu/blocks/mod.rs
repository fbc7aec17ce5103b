//! GGUF's block types on the CPU. Sixteen groups are worked on at once, one in each lane.

mod codebook;
mod fit;
mod tile;

use fearless_simd::prelude::*;

use super::{Buffers, LANES, STRIP, convert, grown, measure};
use crate::engine::kernels::blocks::{DecodeBlocks, EncodeBlocks, EncodedBlocks, unpack};
use crate::engine::kernels::{Decoded, ErrorSums};
use crate::engine::scheme::{FloatType, Group};
pub use codebook::Searcher;
use tile::GroupTile;

#[inline(always)]
pub fn encode<S: Simd>(
    simd: S,
    call: &EncodeBlocks,
    input: &[u8],
    scratch: &mut Buffers,
) -> EncodedBlocks {
    let size = call.kind.shape().group;
    let (width, step) = (call.input.bytes(), LANES * size);
    let reaches = call.reaches();
    let mut levels = vec![0; call.count];
    let mut groups = vec![Group::default(); call.count / size];
    let mut errors = ErrorSums::default();
    let mut tile = GroupTile::new(simd, call.kind.shape());
    let mut searcher = call.kind.codebook().map(|book| Searcher::new(simd, book));
    let strips = levels.chunks_mut(STRIP).zip(groups.chunks_mut(STRIP / size));
    for (index, (levels, groups)) in strips.enumerate() {
        let bytes = &input[index * STRIP * width..][..levels.len() * width];
        let original = convert::widen(call.input, bytes, &mut scratch.original);
        let tiles =
            levels.chunks_mut(step).zip(groups.chunks_mut(LANES)).zip(original.chunks(step));
        for (number, ((levels, groups), weights)) in tiles.enumerate() {
            tile.load(weights);
            if call.is_plain() {
                fit::round_plainly(&tile, levels, groups);
            } else {
                tile.weigh(call.importance, index * STRIP + number * step);
                match &mut searcher {
                    Some(searcher) => searcher.search(&tile, call.scale_changes(), levels, groups),
                    None => fit::search(&tile, &reaches, levels, groups),
                }
            }
        }
        let output = expand(levels, groups, &mut scratch.output);
        errors.merge(&measure::measure(simd, original, output));
    }
    call.finish(&levels, &groups, errors)
}

#[inline(always)]
pub fn decode<S: Simd>(simd: S, call: &DecodeBlocks, scratch: &mut Buffers) -> Decoded {
    let (levels, groups) = unpack(call.kind, call.bytes);
    let width = call.output.bytes();
    let (mut values, mut errors) = (vec![0; levels.len() * width], ErrorSums::default());
    let strips = levels.chunks(STRIP).zip(groups.chunks(STRIP / call.kind.shape().group));
    for ((levels, groups), bytes) in strips.zip(values.chunks_mut(STRIP * width)) {
        let exact = expand(levels, groups, &mut scratch.original);
        convert::narrow(call.output, exact, bytes);
        let stored = match call.output {
            FloatType::F32 => exact,
            narrow => convert::widen(narrow, bytes, &mut scratch.output),
        };
        errors.merge(&measure::measure(simd, exact, stored));
    }
    Decoded { values, errors }
}

#[inline(always)]
fn expand<'a>(levels: &[i8], groups: &[Group], buffer: &'a mut Vec<f32>) -> &'a [f32] {
    let (values, runs) = (grown(buffer, levels.len()), levels.len() / groups.len() / LANES);
    let vectors = values.as_chunks_mut::<LANES>().0.iter_mut().zip(levels.as_chunks::<LANES>().0);
    for (index, (values, levels)) in vectors.enumerate() {
        let group = groups[index >> runs.ilog2()];
        let (step, offset) = (group.d * group.scale, group.dmin * group.min);
        for (value, &level) in values.iter_mut().zip(levels) {
            *value = step * f32::from(level) - offset;
        }
    }
    values
}
