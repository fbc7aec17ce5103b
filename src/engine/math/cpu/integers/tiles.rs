//! The innermost loop of an integer product, which keeps a tile of sums in vector registers.
#![cfg_attr(
    target_arch = "x86_64",
    expect(unsafe_code, reason = "no portable operation multiplies and adds pairs of integers")
)]

use super::Pair;

pub const TILE_ROWS: usize = 6;
/// The lines of the right factor that lie side by side.
pub const PANEL: usize = 16;
/// The widest tile has so many panels.
pub const MAX_PANELS: usize = 4;

/// An instruction set that this processor has. All give the same sums.
#[derive(Clone, Copy)]
pub struct Tiles {
    panels: usize,
    add: AddTile,
}

type AddTile = fn([&[Pair]; 2], [&[f32]; 2], &mut [&mut [f32]], usize);

impl Tiles {
    /// The fastest comes first. Where there is none, floats are as fast as integers.
    pub fn all() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        return x86::all();
        #[cfg(not(target_arch = "x86_64"))]
        std::iter::empty()
    }

    pub fn width(self) -> usize {
        self.panels * PANEL
    }

    /// Multiplies a tile's lines by its panels, and each dot product by the `steps` of its two lines.
    /// That is added to the rows of `sums` from the column `first` on, as far as they reach.
    pub fn add(
        self,
        factors: [&[Pair]; 2],
        steps: [&[f32]; 2],
        sums: &mut [&mut [f32]],
        first: usize,
    ) {
        (self.add)(factors, steps, sums, first);
    }
}

/// The loops go by index, since an iterator that is not inlined would put the tile in memory.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::array::from_fn;

    use bytemuck::cast;

    use super::{MAX_PANELS, PANEL, Pair, TILE_ROWS, Tiles};

    pub fn all() -> impl Iterator<Item = Tiles> {
        let has_vnni =
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni");
        let vnni = has_vnni.then_some(Tiles {
            panels: MAX_PANELS,
            // SAFETY: the processor has the function's features.
            add: |factors, steps, sums, first| unsafe { add_by_vnni(factors, steps, sums, first) },
        });
        let avx2 = is_x86_feature_detected!("avx2").then_some(Tiles {
            panels: 1,
            // SAFETY: the processor has the function's feature.
            add: |factors, steps, sums, first| unsafe { add_by_avx2(factors, steps, sums, first) },
        });
        vnni.into_iter().chain(avx2)
    }

    #[inline(always)]
    fn add_scaled<const WIDTH: usize>(
        tile: [[i32; WIDTH]; TILE_ROWS],
        [of_rows, of_columns]: [&[f32]; 2],
        sums: &mut [&mut [f32]],
        first: usize,
    ) {
        for ((sums, dots), of_row) in sums.iter_mut().zip(&tile).zip(of_rows) {
            for ((sum, &dot), of_column) in sums[first..].iter_mut().zip(dots).zip(of_columns) {
                *sum += dot as f32 * of_row * of_column;
            }
        }
    }

    #[target_feature(enable = "avx2")]
    fn add_by_avx2(
        [lines, panel]: [&[Pair]; 2],
        steps: [&[f32]; 2],
        sums: &mut [&mut [f32]],
        first: usize,
    ) {
        let panel = panel.as_chunks::<PANEL>().0;
        let lines: [_; TILE_ROWS] = from_fn(|row| &lines[row * panel.len()..][..panel.len()]);
        let mut tile = [[_mm256_setzero_si256(); 2]; TILE_ROWS];
        for place in 0..panel.len() {
            let right: [__m256i; 2] = cast(panel[place]);
            for row in 0..TILE_ROWS {
                let left = _mm256_set1_epi32(lines[row][place] as i32);
                for half in 0..2 {
                    tile[row][half] =
                        _mm256_add_epi32(tile[row][half], _mm256_madd_epi16(left, right[half]));
                }
            }
        }
        add_scaled::<PANEL>(cast(tile), steps, sums, first);
    }

    #[target_feature(enable = "avx512f,avx512vnni")]
    fn add_by_vnni(
        [lines, panels]: [&[Pair]; 2],
        steps: [&[f32]; 2],
        sums: &mut [&mut [f32]],
        first: usize,
    ) {
        let (panels, depth) = (panels.as_chunks::<PANEL>().0, lines.len() / TILE_ROWS);
        let panels: [_; MAX_PANELS] = from_fn(|panel| &panels[panel * depth..][..depth]);
        let lines: [_; TILE_ROWS] = from_fn(|row| &lines[row * depth..][..depth]);
        let mut tile = [[_mm512_setzero_si512(); MAX_PANELS]; TILE_ROWS];
        for place in 0..depth {
            for row in 0..TILE_ROWS {
                let left = _mm512_set1_epi32(lines[row][place] as i32);
                for panel in 0..MAX_PANELS {
                    tile[row][panel] =
                        _mm512_dpwssd_epi32(tile[row][panel], left, cast(panels[panel][place]));
                }
            }
        }
        add_scaled::<{ MAX_PANELS * PANEL }>(cast(tile), steps, sums, first);
    }
}
