//! Sixteen groups, transposed so that each has a lane to itself. `cuda/blocks.cu` mirrors every
//! operation here and in `fit.rs`, in the same order.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use half::f16;

use super::LANES;
use crate::engine::kernels::blocks::EMPHASIS;
use crate::engine::scheme::{BlockShape, E2M1_MAGNITUDES, Levels, UNEVEN_LEVELS};

pub const MAX_GROUP: usize = 32;
/// Adding and subtracting it rounds to an integer, with ties to even.
const ROUNDER: f32 = 12_582_912.0;

pub struct GroupTile<S: Simd> {
    pub simd: S,
    pub shape: BlockShape,
    values: [f32x16<S>; MAX_GROUP],
    /// How much each value's squared error counts.
    weights: [f32x16<S>; MAX_GROUP],
}

impl<S: Simd> GroupTile<S> {
    #[inline(always)]
    pub fn new(simd: S, shape: BlockShape) -> Self {
        let zeros = [f32x16::splat(simd, 0.0); MAX_GROUP];
        Self { simd, shape, values: zeros, weights: zeros }
    }

    #[inline(always)]
    pub fn splat(&self, value: f32) -> f32x16<S> {
        f32x16::splat(self.simd, value)
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32x16<S>] {
        &self.values[..self.shape.group]
    }

    #[inline(always)]
    pub fn weights(&self) -> &[f32x16<S>] {
        &self.weights[..self.shape.group]
    }

    #[inline(always)]
    pub fn weighted(&self) -> impl Iterator<Item = (&f32x16<S>, &f32x16<S>)> {
        self.values().iter().zip(&self.weights)
    }

    /// With fewer than sixteen groups, the other lanes keep what they had.
    #[inline(always)]
    pub fn load(&mut self, weights: &[f32]) {
        for (lane, group) in weights.chunks_exact(self.shape.group).take(LANES).enumerate() {
            self.values.iter_mut().zip(group).for_each(|(values, &value)| values[lane] = value);
        }
    }

    /// `first` is the place of the tile's first value in the run along which `importance` repeats.
    #[inline(always)]
    pub fn weigh(&mut self, importance: &[f32], first: usize) {
        let (size, mut squares) = (self.shape.group, self.splat(0.0));
        for &value in self.values() {
            squares += value * value;
        }
        let factor = self.inverse(squares) * (EMPHASIS * size as f32);
        for (weight, &value) in self.weights.iter_mut().zip(&self.values) {
            *weight = value * value * factor + 1.0;
        }
        for lane in 0..LANES.min(importance.len()) {
            let columns = &importance[(first + lane * size) % importance.len()..][..size];
            self.weights
                .iter_mut()
                .zip(columns)
                .for_each(|(weights, column)| weights[lane] *= column);
        }
    }

    /// Gives zero where the inverse would overflow F32.
    #[inline(always)]
    pub fn inverse(&self, value: f32x16<S>) -> f32x16<S> {
        value.abs().simd_ge(1e-36).select(self.splat(1.0) / value, self.splat(0.0))
    }

    #[inline(always)]
    pub fn round_within(&self, value: f32x16<S>, (low, high): (i8, i8)) -> f32x16<S> {
        value.max(f32::from(low)).min(f32::from(high)) + ROUNDER - ROUNDER
    }

    #[inline(always)]
    pub fn nearest_level(&self, value: f32x16<S>) -> f32x16<S> {
        match self.shape.levels {
            Levels::Uneven => self.nearest_of(&UNEVEN_LEVELS, value),
            Levels::E2m1 => self.nearest_of(&E2M1_MAGNITUDES, value.abs()).copysign(value),
            _ => self.round_within(value, self.shape.range),
        }
    }

    /// A tie goes to the lower level.
    #[inline(always)]
    fn nearest_of(&self, levels: &[i8], value: f32x16<S>) -> f32x16<S> {
        let mut level = self.splat(levels[0].into());
        for pair in levels.windows(2) {
            let (below, above) = (f32::from(pair[0]), f32::from(pair[1]));
            level = value.simd_gt((below + above) / 2.0).select(self.splat(above), level);
        }
        level
    }

    #[inline(always)]
    pub fn to_f16(&self, mut value: f32x16<S>) -> f32x16<S> {
        for lane in 0..LANES {
            value[lane] = f16::from_f32(value[lane]).to_f32();
        }
        value
    }

    /// Gives every group its block's result, combining in pairs as a GPU's threads do.
    #[inline(always)]
    pub fn across_block(
        &self,
        mut value: f32x16<S>,
        combine: impl Fn(f32, f32) -> f32,
    ) -> f32x16<S> {
        for distance in (0..self.shape.groups().ilog2()).map(|power| 1 << power) {
            let before = value;
            for lane in 0..LANES {
                value[lane] = combine(before[lane & !distance], before[lane | distance]);
            }
        }
        value
    }

    /// The first value of the largest magnitude, the lowest value and the highest.
    #[inline(always)]
    pub fn extremes(&self) -> [f32x16<S>; 3] {
        let [mut peak, mut lowest, mut highest] = [self.splat(0.0), self.values[0], self.values[0]];
        for &value in self.values() {
            peak = value.abs().simd_gt(peak.abs()).select(value, peak);
            lowest = value.simd_lt(lowest).select(value, lowest);
            highest = value.simd_gt(highest).select(value, highest);
        }
        [peak, lowest, highest]
    }

    #[inline(always)]
    pub fn store_levels(&self, levels: &mut [i8], level: impl Fn(f32x16<S>) -> f32x16<S>) {
        let mut columns = [[0i8; LANES]; MAX_GROUP];
        for (column, &value) in columns.iter_mut().zip(self.values()) {
            let rounded = level(value) + ROUNDER;
            *column = std::array::from_fn(|lane| rounded[lane].to_bits() as i8);
        }
        for (lane, group) in levels.chunks_exact_mut(self.shape.group).take(LANES).enumerate() {
            group.iter_mut().zip(&columns).for_each(|(level, column)| *level = column[lane]);
        }
    }
}
