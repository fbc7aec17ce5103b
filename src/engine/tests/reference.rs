//! A plain F64 reading of the formats, which shares no arithmetic with the kernels.

use safetensors::SafeTensors;

use crate::engine::scheme::{GlobalScale, Layout, ScaleType, ValueType};

/// A float with these widths of exponent and mantissa, and no special values.
fn float_value(code: u64, exponent_bits: u32, mantissa_bits: u32) -> f64 {
    let bias = (1 << (exponent_bits - 1)) - 1;
    let fraction = (code % (1 << mantissa_bits)) as f64 / f64::from(1 << mantissa_bits);
    let exponent = ((code >> mantissa_bits) % (1 << exponent_bits)) as i32;
    let sign = if (code >> (exponent_bits + mantissa_bits)) % 2 == 1 { -1.0 } else { 1.0 };
    sign * if exponent == 0 {
        fraction * 2f64.powi(1 - bias)
    } else {
        (1.0 + fraction) * 2f64.powi(exponent - bias)
    }
}

fn code_value(value: ValueType, code: u64) -> f64 {
    let span = 1i64 << value.bits();
    match value {
        ValueType::E4M3 => float_value(code, 4, 3),
        ValueType::E5M2 => float_value(code, 5, 2),
        ValueType::E2M1 => float_value(code, 2, 1),
        _ => ((code as i64 + span / 2) % span - span / 2) as f64,
    }
}

/// Every value that a code may take.
pub fn code_values(value: ValueType) -> Vec<f64> {
    let (low, high) = value.range();
    let all = (0..1 << value.bits()).map(|code| code_value(value, code));
    all.filter(|&value| (f64::from(low)..=f64::from(high)).contains(&value)).collect()
}

fn scale_value(scale: ScaleType, code: u64) -> f64 {
    match scale {
        ScaleType::F32 => float_value(code, 8, 23),
        ScaleType::F16 => float_value(code, 5, 10),
        ScaleType::Bf16 => float_value(code, 8, 7),
        ScaleType::Ue4m3 => float_value(code, 4, 3),
        ScaleType::Ue8m0 => 2f64.powi(code as i32 - 127),
    }
}

fn field(bytes: &[u8], first_bit: u64, bits: u32) -> u64 {
    (0..u64::from(bits))
        .map(|i| u64::from(bytes[((first_bit + i) / 8) as usize] >> ((first_bit + i) % 8) & 1) << i)
        .sum()
}

/// One weight as it is stored.
pub struct Stored {
    pub block: u64,
    pub code: f64,
    pub zero_point: f64,
    pub step: f64,
}

impl Stored {
    pub fn value(&self) -> f64 {
        (self.code - self.zero_point) * self.step
    }
}

/// The codes, scales, zero points and global scale of the one tensor in a file of either format.
fn parts(file: &[u8], layout: &Layout, code_bytes: usize, scale_bytes: usize) -> [Vec<u8>; 4] {
    if file.starts_with(b"NRUB") {
        let start = (10 + field(file, 48, 32) as usize).next_multiple_of(256);
        let (codes, rest) = file[start..].split_at(code_bytes);
        let (scales, global) = rest.split_at(scale_bytes);
        assert_eq!(global.len(), if layout.global == GlobalScale::None { 0 } else { 4 });
        return [codes, scales, &[], global].map(<[u8]>::to_vec);
    }
    let tensors = SafeTensors::deserialize(file).unwrap();
    let part = |name| tensors.tensor(name).map(|view| view.data().to_vec()).unwrap_or_default();
    ["w:codes", "w:scales", "w:zero_points", "w:global_scale"].map(part)
}

pub fn read(file: &[u8], layout: &Layout) -> Vec<Stored> {
    let (rank, packing) = (layout.shape.len(), layout.packing);
    let mut order: Vec<usize> = (0..rank).collect();
    order.swap(rank - 1, rank - 1 - packing.axis);
    let along = order[rank - 1];
    let word_bits = u64::from(packing.word_bytes) * 8;
    let line_bits = (layout.shape[along] * u64::from(packing.bits)).div_ceil(word_bits) * word_bits;
    let grid = |axis: usize| layout.shape[axis].div_ceil(layout.block[axis]);
    let count: u64 = layout.shape.iter().product();
    let code_bytes = count / layout.shape[along] * line_bits / 8;
    let scale_bytes = (0..rank).map(grid).product::<u64>() * u64::from(layout.scale.bits()) / 8;
    let [codes, scales, zero_points, global] =
        parts(file, layout, code_bytes as usize, scale_bytes as usize);
    assert_eq!((codes.len() as u64, scales.len() as u64), (code_bytes, scale_bytes));
    let global = if global.is_empty() { 1.0 } else { float_value(field(&global, 0, 32), 8, 23) };

    let stored = |index: u64| {
        let at = |axis: usize| {
            index / layout.shape[axis + 1..].iter().product::<u64>() % layout.shape[axis]
        };
        let line =
            order[..rank - 1].iter().fold(0, |line, &axis| line * layout.shape[axis] + at(axis));
        let block =
            order.iter().fold(0, |block, &axis| block * grid(axis) + at(axis) / layout.block[axis]);
        let code = field(
            &codes,
            line * line_bits + at(along) * u64::from(packing.bits),
            layout.value.bits(),
        );
        let scale = field(&scales, block * u64::from(layout.scale.bits()), layout.scale.bits());
        Stored {
            block,
            code: code_value(layout.value, code),
            zero_point: zero_points.get(block as usize).map_or(0.0, |&byte| f64::from(byte as i8)),
            step: scale_value(layout.scale, scale) * global,
        }
    };
    (0..count).map(stored).collect()
}
