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

/// How large and how small an activation was seen to be.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The largest magnitude.
    pub peak: f32,
    /// The root mean square of a block that is among the smallest.
    pub small_block: f32,
}

impl Extent {
    pub fn with(self, other: Self) -> Self {
        Self {
            peak: self.peak.max(other.peak),
            small_block: self.small_block.min(other.small_block),
        }
    }

    /// E4M3 keeps all its digits over a range of 28,672, and a block's peak is about twice its root mean
    /// square. What the small blocks do not need of that range is left above the peak, for texts that
    /// pass it. A power of two changes nothing for any block in between.
    fn headroom(self) -> f32 {
        let room = 2.0 * self.small_block * 16_384.0 / self.peak;
        if room.is_finite() { binade(room).max(1.0) } else { 1.0 }
    }
}

impl ActivationFormat {
    /// The scale that a file holds for such activations.
    pub fn stored_scale(self, extent: Extent) -> f32 {
        let step = extent.peak / self.value.half_range();
        let scale = match self.scale {
            ActivationScale::E4m3(_) => ValueType::E4M3.half_range() / step / extent.headroom(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvfp4_rounds_seen_blocks_as_without_headroom_and_does_not_clip_larger_ones() {
        let format = ActivationFormat {
            value: ValueType::E2M1,
            run: Some(2),
            scale: ActivationScale::E4m3(1.0),
        };
        let rounded = |small_block: f32, row: [f32; 2]| {
            let stored = format.stored_scale(Extent { peak: 12.0, small_block });
            let mut output = [0.0; 2];
            format.with_stored_scale(stored).round(&row, &mut output);
            output
        };
        for row in [[12.0, 5.0], [0.06, -0.02]] {
            assert_eq!(rounded(0.05, row), rounded(f32::INFINITY, row));
        }
        assert_eq!(rounded(0.05, [96.0, 48.0]), [96.0, 48.0]);
        // Blocks so far below the peak need the whole range.
        assert_eq!(rounded(1e-4, [96.0, 48.0]), [12.0, 12.0]);
    }
}
