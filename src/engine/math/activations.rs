//! How a server rounds activations, as compressed-tensors simulates it. `activations.cu` mirrors it.

use crate::engine::scheme::ValueType;

const EXPONENT_MASK: u32 = 0x7f80_0000;
/// Adding this to a float's bits carries 1.75 times a power of two over to the next one.
const QUARTER: u32 = 1 << 21;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ActivationFormat {
    pub value: ValueType,
    /// How many neighbours share a scale. `None` stands for all of a token's.
    pub run: Option<usize>,
    pub scale: ActivationScale,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ActivationScale {
    /// The scale takes the run's largest magnitude to the end of the range.
    Peak,
    /// The MX formats' shared exponent.
    PowerOfTwo,
    /// Every token has this scale.
    Fixed(f32),
    /// The scale is that of `Peak`, stored as an E4M3 number over this global scale.
    E4m3(f32),
}

impl ActivationFormat {
    /// The scale that a file holds for activations that reach `peak`.
    pub fn stored_scale(self, peak: f32) -> f32 {
        let step = peak / self.value.half_range();
        let scale = match self.scale {
            ActivationScale::E4m3(_) => ValueType::E4M3.half_range() / step,
            _ => step,
        };
        if scale.is_normal() { scale } else { 1.0 }
    }

    pub fn with_stored_scale(self, stored: f32) -> Self {
        let scale = match self.scale {
            ActivationScale::E4m3(_) => ActivationScale::E4m3(stored),
            _ => ActivationScale::Fixed(stored),
        };
        Self { scale, ..self }
    }

    /// What a level of 1 stands for in a run.
    fn step(self, run: &[f32]) -> f32 {
        let top = self.value.half_range();
        let step = match self.scale {
            ActivationScale::Fixed(step) => step,
            ActivationScale::Peak => peak(run) / top,
            ActivationScale::PowerOfTwo => {
                binade(f32::from_bits(peak(run).to_bits() + QUARTER)) / binade(top)
            }
            ActivationScale::E4m3(global) => {
                nearest(ValueType::E4M3, peak(run) / top * global) / global
            }
        };
        step.max(f32::MIN_POSITIVE)
    }

    pub(super) fn round(self, row: &[f32], output: &mut [f32]) {
        let length = self.run.unwrap_or(row.len());
        for (run, output) in row.chunks(length).zip(output.chunks_mut(length)) {
            let step = self.step(run);
            for (output, value) in output.iter_mut().zip(run) {
                *output = nearest(self.value, value / step) * step;
            }
        }
    }
}

/// The largest magnitude. Magnitudes order as their bits do, and NaN then comes out on top.
pub fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

/// The power of two at or below a magnitude.
fn binade(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & EXPONENT_MASK)
}

/// The least distance between two levels, and their distance in the binade from 1 to 2 if they are floats.
pub(super) fn spacing(value: ValueType) -> [f32; 2] {
    value.minifloat().map_or([1.0, 0.0], |float| {
        let relative = 1.0 / (1 << float.mantissa_bits) as f32;
        [float.min_normal * relative, relative]
    })
}

fn nearest(value: ValueType, scaled: f32) -> f32 {
    let (low, high) = value.range();
    let [least, relative] = spacing(value);
    let scaled = scaled.clamp(low, high);
    let spacing = least.max(binade(scaled) * relative);
    (scaled / spacing).round_ties_even() * spacing
}
