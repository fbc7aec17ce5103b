//! Where each bit lies in a block of a type that has a codebook. Its `d` comes first.

use half::f16;

use crate::engine::scheme::{BlockType, Codebook, Group, VECTOR};

/// Values of up to 8 bits, in a block that is read as one little-endian number. They come in fours.
#[derive(Clone, Copy)]
struct VectorField {
    first_bit: usize,
    bits: usize,
    /// The distances in bits from one value to the next, and from one four to the next.
    stride: usize,
    jump: usize,
}

struct VectorLayout {
    /// The low 8 bits of each entry's number, and the others.
    entries: [VectorField; 2],
    signs: VectorField,
    scales: VectorField,
}

const fn spaced(first_bit: usize, bits: usize, stride: usize) -> VectorField {
    VectorField { first_bit, bits, stride, jump: 4 * stride }
}

const fn dense(first_byte: usize, bits: usize) -> VectorField {
    spaced(8 * first_byte, bits, bits)
}

#[inline(always)]
const fn bit_layout(kind: BlockType) -> VectorLayout {
    const NONE: VectorField = dense(0, 0);
    let (entries, signs, scales) = match kind {
        BlockType::Iq2Xxs => (
            [VectorField { jump: 64, ..dense(2, 8) }, NONE],
            VectorField { jump: 64, ..dense(6, 7) },
            spaced(8 * 6 + 28, 4, 64),
        ),
        BlockType::Iq2Xs => {
            ([spaced(16, 8, 16), spaced(24, 1, 16)], spaced(25, 7, 16), dense(66, 4))
        }
        BlockType::Iq2S => ([dense(2, 8), dense(66, 2)], dense(34, 8), dense(74, 4)),
        BlockType::Iq3Xxs => (
            [dense(2, 8), NONE],
            VectorField { jump: 32, ..dense(66, 7) },
            spaced(8 * 66 + 28, 4, 32),
        ),
        _ => ([dense(2, 8), dense(66, 1)], dense(74, 8), dense(106, 4)),
    };
    VectorLayout { entries, signs, scales }
}

impl VectorField {
    /// A value's first and last byte, and its lowest bit in the first.
    #[inline(always)]
    fn place(self, index: usize) -> ([usize; 2], usize) {
        let bit = self.first_bit + index / 4 * self.jump + index % 4 * self.stride;
        ([bit / 8, (bit + self.bits.max(1) - 1) / 8], bit % 8)
    }

    #[inline(always)]
    fn store(self, index: usize, value: u16, block: &mut [u8]) {
        let ([first, last], shift) = self.place(index);
        let [low, high] = ((value & ((1 << self.bits) - 1)) << shift).to_le_bytes();
        block[first] |= low;
        block[last] |= high;
    }

    #[inline(always)]
    fn load(self, index: usize, block: &[u8]) -> u16 {
        let (bytes, shift) = self.place(index);
        u16::from_le_bytes(bytes.map(|at| block[at])) >> shift & ((1 << self.bits) - 1)
    }
}

#[inline(always)]
pub fn pack_block(
    kind: BlockType,
    book: &Codebook,
    levels: &[i8],
    groups: &[Group],
    block: &mut [u8],
) {
    let VectorLayout { entries: [low, high], signs, scales } = bit_layout(kind);
    block[..2].copy_from_slice(&f16::from_f32(groups[0].d).to_le_bytes());
    for (index, levels) in levels.chunks_exact(book.width).enumerate() {
        let entry = book.entry_of(levels);
        low.store(index, entry, block);
        high.store(index, entry >> 8, block);
    }
    for (index, levels) in levels.as_chunks::<VECTOR>().0.iter().enumerate() {
        let negatives = levels.iter().rfold(0, |all, &level| all << 1 | u16::from(level < 0));
        signs.store(index, negatives, block);
    }
    for (index, group) in groups.iter().enumerate() {
        scales.store(index, (group.scale / book.scale_unit) as u16 / 2, block);
    }
}

#[inline(always)]
pub fn unpack_block(
    kind: BlockType,
    book: &Codebook,
    levels: &mut [i8],
    groups: &mut [Group],
    block: &[u8],
) {
    let VectorLayout { entries: [low, high], signs, scales } = bit_layout(kind);
    for (index, levels) in levels.chunks_exact_mut(book.width).enumerate() {
        let entry = low.load(index, block) | high.load(index, block) << 8;
        for (place, level) in levels.iter_mut().enumerate() {
            *level = book.magnitude(entry.into(), place);
        }
    }
    for (index, levels) in levels.as_chunks_mut::<VECTOR>().0.iter_mut().enumerate() {
        let stored = signs.load(index, block);
        let is_implied = book.has_even_signs && stored.count_ones() % 2 == 1;
        let negatives = stored | u16::from(is_implied) << 7;
        for (place, level) in levels.iter_mut().enumerate() {
            *level = if negatives >> place & 1 == 1 { -*level } else { *level };
        }
    }
    let d = f16::from_le_bytes([block[0], block[1]]).to_f32();
    for (index, group) in groups.iter_mut().enumerate() {
        let scale = f32::from(2 * scales.load(index, block) + 1) * book.scale_unit;
        *group = Group { d, dmin: 0.0, scale, min: 1.0 };
    }
}
