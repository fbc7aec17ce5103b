//! Running totals, from which the report derives every figure.

use half::{bf16, f16};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

/// Totals over pairs of an original weight and the value that stands in for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ErrorSums {
    pub count: u64,
    pub abs_error: f64,
    pub max_error: f64,
    pub squared_error: f64,
    pub squared_original: f64,
    pub squared_output: f64,
    pub product: f64,
    pub positive: u64,
    pub negative: u64,
    /// Originals that are NaN or infinite. They add to `count` alone.
    pub non_finite: u64,
    /// Finite originals whose output is not finite. They add to `count` alone.
    pub overflowed: u64,
}

impl ErrorSums {
    pub fn add_pair(&mut self, original: f64, output: f64) {
        self.count += 1;
        if !original.is_finite() {
            self.non_finite += 1;
        } else if !output.is_finite() {
            self.overflowed += 1;
        } else {
            let error = (original - output).abs();
            self.abs_error += error;
            self.max_error = self.max_error.max(error);
            self.squared_error += error * error;
            self.squared_original += original * original;
            self.squared_output += output * output;
            self.product += original * output;
            self.positive += u64::from(output > 0.0);
            self.negative += u64::from(output < 0.0);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.abs_error += other.abs_error;
        self.max_error = self.max_error.max(other.max_error);
        self.squared_error += other.squared_error;
        self.squared_original += other.squared_original;
        self.squared_output += other.squared_output;
        self.product += other.product;
        self.positive += other.positive;
        self.negative += other.negative;
        self.non_finite += other.non_finite;
        self.overflowed += other.overflowed;
    }

    pub fn is_exact(&self) -> bool {
        self.max_error == 0.0 && self.overflowed == 0
    }

    /// Whether totals that were summed in F32 can be believed. Squares of extreme values overflow
    /// or vanish there, and a NaN spoils them; such runs are summed again with [`Self::add_pair`].
    pub fn survived_f32(&self) -> bool {
        let all_zero = self.max_error == 0.0 && self.positive + self.negative == 0;
        (self.squared_error + self.squared_original + self.squared_output).is_finite()
            && (self.squared_original > 1e-24 || all_zero)
            && (self.max_error > 1e-15 || self.max_error == 0.0)
    }
}

/// Totals over the magnitudes of the steps of a tensor's blocks.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ScaleSums {
    pub count: u64,
    pub sum: f64,
    pub min: f32,
    pub max: f32,
    /// Blocks of non-zero weights whose scale was too small for its type.
    pub floored: u64,
    /// Blocks whose scale was too large for its type.
    pub saturated: u64,
}

/// The totals are kept in lanes, since a single one would have to wait for itself at every addition.
struct ScaleLanes {
    sums: [f64; 8],
    mins: [f32; 8],
    maxes: [f32; 8],
}

impl ScaleLanes {
    #[inline(always)]
    fn add(&mut self, scales: &[f32]) {
        let Self { sums, mins, maxes } = self;
        for (lane, scale) in scales.iter().enumerate() {
            let scale = scale.abs();
            sums[lane] += f64::from(scale);
            mins[lane] = if scale < mins[lane] { scale } else { mins[lane] };
            maxes[lane] = if scale > maxes[lane] { scale } else { maxes[lane] };
        }
    }
}

impl ScaleSums {
    /// `step` multiplies a scale by a positive constant.
    pub fn of(scales: &[f32], step: impl Fn(f32) -> f32) -> Self {
        let mut lanes = ScaleLanes { sums: [0.0; 8], mins: [f32::INFINITY; 8], maxes: [0.0; 8] };
        let (whole, tail) = scales.as_chunks::<8>();
        for scales in whole {
            lanes.add(scales);
        }
        lanes.add(tail);
        let ScaleLanes { sums, mins, maxes } = lanes;
        Self {
            count: scales.len() as u64,
            sum: sums.iter().sum::<f64>() * f64::from(step(1.0)),
            min: step(mins.into_iter().fold(f32::INFINITY, f32::min)),
            max: step(maxes.into_iter().fold(0.0, f32::max)),
            ..Self::default()
        }
    }

    pub fn merge(&mut self, other: &Self) {
        if other.count > 0 {
            self.min = if self.count == 0 { other.min } else { self.min.min(other.min) };
        }
        self.count += other.count;
        self.sum += other.sum;
        self.max = self.max.max(other.max);
        self.floored += other.floored;
        self.saturated += other.saturated;
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measured {
    pub errors: ErrorSums,
    pub scales: ScaleSums,
    /// These are counted among the values that are copied or cast.
    pub passed_on: NonFinite,
}

impl Measured {
    pub fn merge(&mut self, other: &Self) {
        self.errors.merge(&other.errors);
        self.scales.merge(&other.scales);
        self.passed_on.nan += other.passed_on.nan;
        self.passed_on.infinite += other.passed_on.infinite;
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NonFinite {
    pub nan: u64,
    pub infinite: u64,
}

impl NonFinite {
    /// The values are little-endian. A type other than the usual floats counts as finite.
    pub fn count(dtype: Dtype, bytes: &[u8]) -> Self {
        match dtype {
            Dtype::F16 => Self::among(bytes, f16::from_le_bytes, f16::is_finite, f16::is_nan),
            Dtype::BF16 => Self::among(bytes, bf16::from_le_bytes, bf16::is_finite, bf16::is_nan),
            Dtype::F32 => Self::among(bytes, f32::from_le_bytes, f32::is_finite, f32::is_nan),
            Dtype::F64 => Self::among(bytes, f64::from_le_bytes, f64::is_finite, f64::is_nan),
            _ => Self::default(),
        }
    }

    fn among<T: Copy, const SIZE: usize>(
        bytes: &[u8],
        parse: impl Fn([u8; SIZE]) -> T,
        is_finite: impl Fn(T) -> bool,
        is_nan: impl Fn(T) -> bool,
    ) -> Self {
        let values = bytes.as_chunks().0.iter().map(|&bits| parse(bits));
        // Without an early end, this loop is vectorized.
        if values.clone().fold(true, |all, value| all & is_finite(value)) {
            return Self::default();
        }
        let nan = values.clone().filter(|&value| is_nan(value)).count() as u64;
        Self { nan, infinite: values.filter(|&value| !is_finite(value)).count() as u64 - nan }
    }
}
