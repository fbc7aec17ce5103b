//! The random numbers that sampling and the built-in calibration text use.

/// SplitMix64. A library's generator may change its numbers, and with them every calibrated result.
#[derive(Default)]
pub struct Random(u64);

impl Random {
    // These seeds are far along from the numbers that sampled the text.
    pub const FOR_LABELS: Self = Self(1 << 63);
    pub const FOR_FIRST_TOKENS: Self = Self(1 << 62);
    pub const FOR_EVALUATION: Self = Self(1 << 61);

    /// Draws a number from 0 up to, but never reaching, 1.
    pub fn uniform(&mut self) -> f32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed >> 40) as f32 / (1 << 24) as f32
    }

    pub fn below(&mut self, limit: usize) -> u32 {
        (f64::from(self.uniform()) * limit as f64) as u32
    }
}
