//! A scheme made ready for one tensor: the constants that both backends work from.

use super::CodeFormat;
use crate::engine::scheme::{GlobalScale, Layout, Method, ScaleGrid};

#[derive(Clone, Debug)]
pub struct Quantizer {
    pub format: CodeFormat,
    pub method: Method,
    pub grid: ScaleGrid,
    pub global_mode: GlobalScale,
    pub global: f32,
    /// See [`Method::search_factors`].
    pub factors: Vec<f32>,
}

impl Quantizer {
    /// `peak` is the largest magnitude that the global scale has to cover, if there is one.
    pub fn new(layout: &Layout, method: Method, format: CodeFormat, peak: f32) -> Self {
        let (low, high) = layout.value.range();
        let reach = if layout.zero_point || layout.minimum { high - low } else { -low };
        Self {
            format,
            method,
            grid: layout.scale.grid().finite_up_to(reach),
            global_mode: layout.global,
            global: layout.global.fit(peak / layout.value.half_range(), layout.scale),
            factors: method.search_factors(layout),
        }
    }

    #[inline(always)]
    pub fn candidates(&self) -> usize {
        self.factors.len().pow(if self.format.minimum { 2 } else { 1 })
    }

    #[inline(always)]
    pub fn step(&self, stored: f32) -> f32 {
        self.global_mode.apply(stored, self.global)
    }
}

/// What was chosen for one block. Mirrors `BlockScale` in `cuda/scales.cuh`.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockScale {
    pub stored: f32,
    /// `stored` combined with the global scale.
    pub step: f32,
    pub zero_point: f32,
    /// Only ternary has a threshold.
    pub threshold: f32,
    /// This is added to every value. With a minimum, the zero point is the lowest code.
    pub minimum: f32,
    pub floored: bool,
    pub saturated: bool,
}
