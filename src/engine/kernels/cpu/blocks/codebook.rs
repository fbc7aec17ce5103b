//! Searches a codebook. Every entry is tried, which tables of the costs of their halves make cheap.
//! `cuda/codebook.cu` mirrors every operation, in the same order.

use std::ops::RangeInclusive;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::LANES;
use super::fit::larger_magnitude;
use super::tile::{GroupTile, MAX_GROUP};
use crate::engine::kernels::blocks::ENTRY_MASK;
use crate::engine::scheme::{Codebook, Group, VECTOR};

const MAX_MAGNITUDES: usize = 8;
const MAX_ENTRIES_IN_GROUP: usize = MAX_GROUP / 4;
const LARGEST_CODE: i8 = 15;

pub struct Searcher<'a, S: Simd> {
    simd: S,
    book: &'a Codebook,
    /// The cost of every possible left half of an entry, and of every right half.
    halves: [[f32x16<S>; Codebook::MAX_HALVES]; 2],
}

impl<'a, S: Simd> Searcher<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, book: &'a Codebook) -> Self {
        let halves = [[f32x16::splat(simd, 0.0); Codebook::MAX_HALVES]; 2];
        Self { simd, book, halves }
    }

    /// Each value's own sign, as 1 or -1. If that leaves an odd number negative where the type
    /// cannot store it, the value that loses least by it gets the wrong one.
    #[inline(always)]
    fn signs(&self, values: &[f32x16<S>], weights: &[f32x16<S>]) -> [f32x16<S>; VECTOR] {
        let one = f32x16::splat(self.simd, 1.0);
        let (mut signs, mut product) = ([one; VECTOR], one);
        let (mut least, mut cheapest) = (one * f32::INFINITY, one * 0.0);
        for (place, sign) in signs.iter_mut().enumerate() {
            *sign = values[place].simd_lt(0.0).select(-one, one);
            product *= *sign;
            let cost = weights[place] * values[place].abs();
            let wins = cost.simd_lt(least);
            least = wins.select(cost, least);
            cheapest = wins.select(one * place as f32, cheapest);
        }
        for (place, sign) in signs.iter_mut().enumerate().filter(|_| self.book.has_even_signs) {
            *sign *= cheapest.simd_eq(place as f32).select(product, one);
        }
        signs
    }

    /// The least weighted squared error of any entry, with that entry's number in its lowest bits.
    #[inline(always)]
    fn nearest(
        &mut self,
        wanted: &[f32x16<S>],
        weights: &[f32x16<S>],
        step: f32x16<S>,
    ) -> u32x16<S> {
        let (magnitudes, half) = (self.book.magnitudes, self.book.width / 2);
        for (side, table) in self.halves.iter_mut().enumerate() {
            table[0] = f32x16::splat(self.simd, 0.0);
            let mut filled = 1;
            for place in side * half..(side + 1) * half {
                let mut costs = [step; MAX_MAGNITUDES];
                for (cost, &magnitude) in costs.iter_mut().zip(magnitudes) {
                    let error = wanted[place] - step * f32::from(magnitude);
                    *cost = weights[place] * error * error;
                }
                for start in (0..filled).rev() {
                    let so_far = table[start];
                    let sums = &mut table[start * magnitudes.len()..][..magnitudes.len()];
                    for (sum, &cost) in sums.iter_mut().zip(&costs) {
                        *sum = so_far + cost;
                    }
                }
                filled *= magnitudes.len();
            }
        }
        // Floats that are not negative order as their bits do.
        let mut best = u32x16::splat(self.simd, u32::MAX);
        for (entry, &[left, right]) in (0u32..).zip(&self.book.halves) {
            let cost = self.halves[0][usize::from(left)] + self.halves[1][usize::from(right)];
            best = best.min(cost.bitcast::<u32x16<S>>() & !ENTRY_MASK | entry);
        }
        best
    }

    /// The levels of entries that [`Self::nearest`] found, in place of their `signs`.
    #[inline(always)]
    fn look_up(&self, found: &[u32x16<S>], signs: &mut [f32x16<S>]) {
        for (found, signs) in found.iter().zip(signs.chunks_exact_mut(self.book.width)) {
            for lane in 0..LANES {
                let entry = (found[lane] & ENTRY_MASK) as usize;
                for (place, sign) in signs.iter_mut().enumerate() {
                    sign[lane] *= f32::from(self.book.magnitude(entry, place));
                }
            }
        }
    }

    /// Guesses each group's step, lets the largest decide `d`, and tries the scales about each
    /// guess. Then `d` is fitted to the levels by least squares.
    #[inline(always)]
    pub fn search(
        &mut self,
        tile: &GroupTile<S>,
        changes: RangeInclusive<i8>,
        levels: &mut [i8],
        groups: &mut [Group],
    ) {
        let (size, unit, zero) = (tile.shape.group, self.book.scale_unit, tile.splat(0.0));
        let (mut signs, mut wanted, mut squares) = ([zero; MAX_GROUP], [zero; MAX_GROUP], zero);
        for first in (0..size).step_by(VECTOR) {
            let found = self.signs(&tile.values()[first..], &tile.weights()[first..]);
            signs[first..][..VECTOR].copy_from_slice(&found);
        }
        for (place, &value) in tile.values().iter().enumerate() {
            wanted[place] = value * signs[place];
            squares += value * value;
        }
        let [peak, ..] = tile.extremes();
        let guess =
            (squares / size as f32).sqrt() * self.book.guess[0] + peak.abs() * self.book.guess[1];
        let least_step =
            tile.across_block(guess, larger_magnitude) / f32::from(2 * LARGEST_CODE + 1);
        let middle = guess * tile.inverse(least_step) * 0.5 - 0.5;
        let middle =
            tile.round_within(middle, (-changes.start(), LARGEST_CODE - changes.end().max(&0)));

        let mut best = [u32x16::splat(self.simd, 0); MAX_ENTRIES_IN_GROUP];
        let (mut multiple, mut least) = (tile.splat(1.0), tile.splat(f32::INFINITY));
        for change in changes {
            let tried = (middle + f32::from(change)) * 2.0 + 1.0;
            let (mut found, mut error) = (best, zero);
            for (found, first) in found.iter_mut().zip((0..size).step_by(self.book.width)) {
                *found =
                    self.nearest(&wanted[first..], &tile.weights()[first..], least_step * tried);
                error += (*found & !ENTRY_MASK).bitcast::<f32x16<S>>();
            }
            let wins = error.simd_lt(least);
            for (best, found) in best.iter_mut().zip(found) {
                *best = wins.select(found, *best);
            }
            (multiple, least) = (wins.select(tried, multiple), wins.select(error, least));
        }
        let mut chosen = signs;
        self.look_up(&best, &mut chosen[..size]);

        let (scale, mut products, mut squares) = (multiple * unit, zero, zero);
        for ((&value, &weight), &level) in tile.weighted().zip(&chosen) {
            let scaled = scale * level;
            products += weight * scaled * value;
            squares += weight * scaled * scaled;
        }
        let products = tile.across_block(products, |a, b| a + b);
        let d = tile.to_f16(products * tile.inverse(tile.across_block(squares, |a, b| a + b)));
        for (lane, (group, levels)) in groups.iter_mut().zip(levels.chunks_mut(size)).enumerate() {
            *group = Group { d: d[lane], dmin: 0.0, scale: scale[lane], min: 1.0 };
            levels.iter_mut().zip(&chosen).for_each(|(level, chosen)| *level = chosen[lane] as i8);
        }
    }

    /// Rounds vectors whose `steps` are given, and whose places all have the same `weights`.
    #[inline(always)]
    pub fn round(
        &mut self,
        vectors: &[[f32; VECTOR]],
        steps: &[f32],
        weights: [f32; VECTOR],
    ) -> Vec<[i8; VECTOR]> {
        let zero = f32x16::splat(self.simd, 0.0);
        let (mut values, mut weighed, mut step) = ([zero; VECTOR], [zero; VECTOR], zero);
        for (weighed, weight) in weighed.iter_mut().zip(weights) {
            *weighed += weight;
        }
        let mut levels = Vec::with_capacity(vectors.len());
        for (vectors, steps) in vectors.chunks(LANES).zip(steps.chunks(LANES)) {
            for (lane, (vector, own_step)) in vectors.iter().zip(steps).enumerate() {
                values.iter_mut().zip(vector).for_each(|(values, &value)| values[lane] = value);
                step[lane] = *own_step;
            }
            let mut chosen = self.signs(&values, &weighed);
            for (value, &sign) in values.iter_mut().zip(&chosen) {
                *value *= sign;
            }
            for first in (0..VECTOR).step_by(self.book.width) {
                let found = self.nearest(&values[first..], &weighed[first..], step);
                self.look_up(&[found], &mut chosen[first..]);
            }
            levels.extend((0..vectors.len()).map(|lane| chosen.map(|level| level[lane] as i8)));
        }
        levels
    }
}
