//! The rotation's matrix, and the reads of rotated tensors.

use std::sync::Arc;

use half::bf16;
use rand::prelude::*;

use super::devices::levels;
use super::math::assert_close;
use crate::engine::io::Floats;
use crate::engine::kernels::cpu::{CpuKernels, Mixing};
use crate::engine::tensor::{AxisChange, FloatReader, MatrixChange, Rotation, Tensor};

fn drawn(count: usize, random: &mut StdRng) -> Vec<f32> {
    (0..count).map(|_| bf16::from_f32(random.random_range(-1.0..1.0)).to_f32()).collect()
}

pub fn floats(shape: &[usize], values: Vec<f32>) -> Tensor {
    Tensor::of_floats(shape.iter().map(|&extent| extent as u64).collect(), Floats(values))
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    let reader = FloatReader::new(tensor).unwrap();
    reader.read_f32(0..tensor.elements(), &mut Default::default()).unwrap().to_vec()
}

fn rotation(width: usize) -> Rotation {
    let mut random = StdRng::seed_from_u64(width as u64);
    Rotation::new((0..width).map(|_| random.random()))
}

/// Returns the rotation's images of the unit vectors at these positions.
fn images(width: usize, positions: &[usize]) -> Vec<Vec<f32>> {
    let unit = |&position: &usize| (0..width).map(move |at| f32::from(at == position));
    let units = floats(&[positions.len(), width], positions.iter().flat_map(unit).collect());
    let columns = Some(AxisChange::Rotate(Arc::new(rotation(width))));
    let change = MatrixChange { columns, ..MatrixChange::default() };
    let rotated = values(&units.rotated(change, false, &Arc::default()).unwrap());
    rotated.chunks(width).map(<[f32]>::to_vec).collect()
}

#[test]
fn the_matrix_is_orthogonal_and_spreads_each_channel_over_the_whole_width() {
    for width in [6, 25, 64, 576, 960, 2880] {
        let images = images(width, &[0, 1, 2, width / 2, width - 2, width - 1]);
        for (row, first) in images.iter().enumerate() {
            for (column, second) in images.iter().enumerate() {
                let product: f32 = first.iter().zip(second).map(|(a, b)| a * b).sum();
                assert!((product - f32::from(row == column)).abs() < 1e-4, "{width}: {product}");
            }
            assert!(first.iter().all(|entry| entry * entry * width as f32 <= 2.001), "{width}");
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_bits_along_either_axis() {
    let mut random = StdRng::seed_from_u64(1);
    for width in [24, 128, 576] {
        let (mixing, factors) = (Mixing::new(width), drawn(width, &mut random));
        let row = drawn(width, &mut random);
        let mut expected = row.clone();
        CpuKernels::default().rotate((&mixing, &factors), &mut expected, 1);
        for (level, inner) in levels().into_iter().flat_map(|it| [(it, 1), (it, 19)]) {
            let mut lines = Vec::from_iter(row.iter().flat_map(|&value| vec![value; inner]));
            CpuKernels::at_level(level).rotate((&mixing, &factors), &mut lines, inner);
            assert!(lines.chunks(inner).zip(&expected).all(|(line, &it)| line == vec![it; inner]));
        }
    }
}

/// Multiplies the runs along one axis by the dense matrix. Their values lie `stride` apart.
fn by_dense_matrix(values: &[f32], gains: &[f32], stride: usize) -> Vec<f32> {
    let width = gains.len();
    let matrix = images(width, &Vec::from_iter(0..width));
    let rotated = |at: usize| {
        let position = at / stride % width;
        let first = at - position * stride;
        let term =
            |from: usize| values[first + from * stride] * gains[from] * matrix[from][position];
        (0..width).map(term).sum()
    };
    (0..values.len()).map(rotated).collect()
}

#[derive(Clone, Copy)]
enum Axis {
    Kept,
    Rotated(usize),
    Scaled,
}

#[test]
fn any_range_of_a_rotated_tensor_is_the_dense_product_rounded_once() {
    use Axis::{Kept, Rotated, Scaled};
    let mut random = StdRng::seed_from_u64(2);
    let bands = Arc::default();
    // The last two are large enough for several steps, and for several threads.
    for (shape, axes, is_read_by_columns) in [
        ([1, 5, 48], [Kept, Rotated(48)], false),
        ([3, 5, 48], [Scaled, Rotated(48)], true),
        ([3, 24, 70], [Rotated(24), Kept], false),
        ([1, 12, 96], [Rotated(6), Rotated(96)], false),
        ([2, 40, 84], [Rotated(40), Rotated(12)], false),
        ([2, 7, 50], [Scaled, Scaled], false),
        ([1, 3000, 12], [Scaled, Rotated(12)], false),
        ([1, 4, 66_003], [Rotated(4), Scaled], false),
    ] {
        let mut expected = drawn(shape.iter().product(), &mut random);
        let wide = floats(&shape, expected.clone());
        let like = Tensor { dtype: safetensors::Dtype::BF16, ..wide.clone() };
        let stored = wide.cast_like(&like).unwrap();
        let [rows, columns] = [(0, shape[2]), (1, 1)].map(|(axis, stride)| match axes[axis] {
            Kept => None,
            Rotated(width) => {
                let gains = drawn(width, &mut random);
                expected = by_dense_matrix(&expected, &gains, stride);
                let rotation = rotation(width).after_gains(floats(&[width], gains));
                Some(AxisChange::Rotate(Arc::new(rotation)))
            }
            Scaled => {
                let scales = drawn(shape[axis + 1], &mut random);
                for (at, value) in expected.iter_mut().enumerate() {
                    *value *= scales[at / stride % scales.len()];
                }
                Some(AxisChange::Scale(floats(&[scales.len()], scales).into()))
            }
        });
        let change = MatrixChange { rows, columns, is_read_by_columns };
        let [wide, narrow] =
            [true, false].map(|widens| stored.rotated(change.clone(), widens, &bands).unwrap());
        let whole = values(&wide);
        assert_close(&whole, &expected, &format!("{shape:?}"));
        let reader = FloatReader::new(&narrow).unwrap();
        for _ in 0..6 {
            let start = random.random_range(0..whole.len());
            let end = random.random_range(start..=whole.len());
            let mut buffers = Default::default();
            let found = reader.read_f32(start as u64..end as u64, &mut buffers).unwrap();
            let rounded = whole[start..end].iter().map(|&value| bf16::from_f32(value).to_f32());
            assert!(found.iter().copied().eq(rounded), "{shape:?}, {start}..{end}");
        }
    }
}
