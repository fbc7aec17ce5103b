//! Lazy tensors. A transform reads no weight: it gives a view that computes them as they are read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::{Codes, FloatReader, Storage, Tensor};
use crate::engine::base::error::Result;
use crate::engine::io::{Axis, Source, View};
use crate::engine::kernels::cpu::narrow;
use crate::engine::scheme::FloatType;

/// Scattered runs are fetched with one read if that wastes no more than this factor.
const MAX_READ_WASTE: u64 = 4;
const SMALL_READ_ELEMENTS: u64 = 1 << 16;

/// The caller vouches that axes, ranges and shapes suit the tensor.
#[derive(Clone, Debug, PartialEq)]
pub enum Transform {
    /// Changes each value, and makes the tensor F32.
    Map(Function),
    Reshape(Vec<u64>),
    /// Swaps the last two axes.
    Transpose,
    /// One entry of the first axis, without that axis.
    Index(u64),
    /// Every `step`th position of `range` along an axis.
    Slice {
        axis: usize,
        range: Range<u64>,
        step: u64,
    },
    /// Position `i` along the axis is taken from position `order[i]`. Only the first axis may
    /// change its length.
    Permute {
        axis: usize,
        order: Arc<[u32]>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Add(f32),
    /// `-exp(x)`, which makes a rate of decay of its stored logarithm.
    NegativeExp,
    LogOfNegative,
    /// `ln(1 + exp(x))`.
    Softplus,
}

impl Function {
    fn apply(self, value: f32) -> f32 {
        match self {
            Self::Add(term) => value + term,
            Self::NegativeExp => -value.exp(),
            Self::LogOfNegative => (-value).ln(),
            Self::Softplus => value.max(0.0) + (-value.abs()).exp().ln_1p(),
        }
    }

    fn inverse(self) -> Option<Self> {
        match self {
            Self::Add(term) => Some(Self::Add(-term)),
            Self::NegativeExp => Some(Self::LogOfNegative),
            Self::LogOfNegative => Some(Self::NegativeExp),
            Self::Softplus => None,
        }
    }
}

impl Transform {
    pub fn rows(range: Range<u64>) -> Self {
        Self::Slice { axis: 0, range, step: 1 }
    }

    /// Takes the positions along an axis for an array of the shape `table`, and swaps that array's
    /// last two axes.
    pub fn transpose_positions(axis: usize, table: [u64; 3]) -> Self {
        let [outer, down, across] = table;
        let source = |position: u64| {
            let (block, within) = (position / (down * across), position % (down * across));
            (block * down * across + within % down * across + within / down) as u32
        };
        Self::Permute { axis, order: (0..outer * down * across).map(source).collect() }
    }

    pub fn shape_after(&self, shape: &[u64]) -> Vec<u64> {
        let mut after = shape.to_vec();
        match self {
            Self::Map(_) => {}
            Self::Reshape(wanted) => after.clone_from(wanted),
            Self::Transpose => after.swap(shape.len() - 2, shape.len() - 1),
            Self::Index(_) => drop(after.remove(0)),
            Self::Slice { axis, range, step } => {
                after[*axis] = (range.end - range.start).div_ceil(*step);
            }
            Self::Permute { axis, order } => after[*axis] = order.len() as u64,
        }
        after
    }

    /// What undoes this transform of a tensor of `shape`. `None` if it loses values, or their precision.
    pub fn inverse(&self, shape: &[u64]) -> Option<Self> {
        match self {
            Self::Map(function) => function.inverse().map(Self::Map),
            Self::Reshape(_) => Some(Self::Reshape(shape.to_vec())),
            Self::Transpose => Some(Self::Transpose),
            Self::Index(_) | Self::Slice { .. } => None,
            Self::Permute { axis, order } => {
                let mut back: Vec<_> = (0..order.len() as u32).collect();
                back.sort_by_key(|&position| order[position as usize]);
                Some(Self::Permute { axis: *axis, order: back.into() })
            }
        }
    }

    /// `view` has one axis for each extent of its tensor's shape, and so has the result.
    pub(super) fn rearrange(&self, mut view: View, shape_after: &[u64]) -> View {
        let element_bytes = view.element_bytes() as u64;
        let (bits, rank) = (view.bits, view.axes.len());
        match self {
            Self::Map(_) => {}
            Self::Reshape(_) if view.is_contiguous() => view.axes = Axis::row_major(shape_after),
            Self::Reshape(_) => {
                view = View::contiguous(
                    Arc::new(Interleaved::new(vec![view], 1)),
                    0,
                    bits,
                    shape_after,
                );
            }
            Self::Transpose => view.axes.swap(rank - 2, rank - 1),
            Self::Index(entry) => view.offset += entry * view.axes.remove(0).stride * element_bytes,
            Self::Slice { axis, range, step } => {
                let stride = view.axes[*axis].stride;
                view.offset += range.start * stride * element_bytes;
                view.axes[*axis] = Axis { len: shape_after[*axis], stride: stride * step };
            }
            Self::Permute { axis, order } => {
                let inner = shape_after[axis + 1..].iter().product();
                let elements = shape_after.iter().product();
                let source = Permuted { view, order: order.clone(), inner, elements };
                view = View::contiguous(Arc::new(source), 0, bits, shape_after);
            }
        }
        view
    }
}

impl Tensor {
    /// Applies each of `steps` in turn. The tensor's elements have to be whole bytes.
    pub fn transformed(&self, steps: &[Transform]) -> Result<Self> {
        steps.iter().try_fold(self.clone(), |tensor, step| tensor.after(step))
    }

    fn after(self, step: &Transform) -> Result<Self> {
        let shape = step.shape_after(&self.shape);
        if let Transform::Map(function) = *step {
            let reader = FloatReader::new(&self)?;
            let source = Arc::new(Mapped { reader, function, output: FloatType::F32 });
            let storage = Storage::Plain(View::contiguous(source, 0, 32, &shape));
            return Ok(Self { dtype: Dtype::F32, storage, ..self });
        }
        let view = step.rearrange(self.values()?.0, &shape);
        let codes = self.codes().and_then(|codes| codes.after(step));
        let share = u128::from(self.stored_bytes) * u128::from(view.elements());
        Ok(Self {
            stored_bytes: (share / u128::from(self.elements().max(1))) as u64,
            storage: storage_like(&self, view, codes),
            shape,
            ..self
        })
    }

    /// Casts the tensor to the float type of `other`, as loading it into that tensor would.
    pub fn cast_like(&self, other: &Self) -> Result<Self> {
        let output =
            FloatType::for_reading(other.dtype).filter(|float| float.dtype() != self.dtype);
        let Some(output) = output else { return Ok(self.clone()) };
        let reader = FloatReader::new(self)?;
        let source = Arc::new(Mapped { reader, function: Function::Add(-0.0), output });
        let view = View::contiguous(source, 0, 8 * output.bytes() as u32, &self.shape);
        Ok(Self { dtype: output.dtype(), storage: Storage::Plain(view), ..self.clone() })
    }

    /// Stacks one or more float tensors of one shape along a new first axis.
    pub fn stack(entries: &[Self]) -> Result<Self> {
        let with_axis =
            |it: &Self| it.transformed(&[Transform::Reshape([&[1], &it.shape[..]].concat())]);
        Self::concatenate(&entries.iter().map(with_axis).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Joins one or more float tensors whose shapes differ along `axis` alone. The result takes its
    /// name and its file from the first.
    pub fn concatenate(parts: &[Self], axis: usize) -> Result<Self> {
        let first = &parts[0];
        if parts.len() == 1 {
            return Ok(first.clone());
        }
        let kind = |part: &Self| (part.dtype, part.is_quantized());
        if parts.iter().any(|part| kind(part) != kind(first)) {
            let widen = |part: &Self| part.transformed(&[Transform::Map(Function::Add(0.0))]);
            return Self::concatenate(&parts.iter().map(widen).collect::<Result<Vec<_>>>()?, axis);
        }
        let mut shape = first.shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let views = parts.iter().map(|part| Ok(part.values()?.0)).collect::<Result<Vec<_>>>()?;
        let bits = views[0].bits;
        let source = Arc::new(Interleaved::new(views, shape[..axis].iter().product()));
        let codes = parts.iter().map(Self::codes).collect::<Option<Vec<_>>>();
        let codes = codes.and_then(|codes| Codes::concatenate(&codes, axis, &shape));
        Ok(Self {
            storage: storage_like(first, View::contiguous(source, 0, bits, &shape), codes),
            stored_bytes: parts.iter().map(|part| part.stored_bytes).sum(),
            shape,
            ..first.clone()
        })
    }
}

/// A view of decoded values still counts as quantized.
pub(super) fn storage_like(original: &Tensor, view: View, codes: Option<Codes>) -> Storage {
    match codes {
        Some(codes) => Storage::Rearranged(view, Arc::new(codes)),
        None if original.is_quantized() => Storage::Decoded(view),
        None => Storage::Plain(view),
    }
}

struct Mapped {
    reader: FloatReader,
    function: Function,
    output: FloatType,
}

impl Source for Mapped {
    fn size(&self) -> u64 {
        self.output.bytes() as u64 * self.reader.view.elements()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut buffers = Default::default();
        let size = self.output.bytes() as u64;
        let range = offset / size..(offset + buffer.len() as u64) / size;
        let values = self.reader.read_f32(range, &mut buffers).map_err(io::Error::other)?;
        let mapped = Vec::from_iter(values.iter().map(|&value| self.function.apply(value)));
        narrow(self.output, &mapped, buffer);
        Ok(())
    }
}

struct Permuted {
    view: View,
    order: Arc<[u32]>,
    /// The elements that one position of the permuted axis holds.
    inner: u64,
    elements: u64,
}

impl Permuted {
    /// The runs of the view that make up a range of the result.
    fn runs(&self, wanted: Range<u64>) -> Vec<Range<u64>> {
        let mut runs = Vec::<Range<u64>>::new();
        let positions = self.order.len() as u64;
        let mut at = wanted.start;
        while at < wanted.end {
            let (line, within) = (at / self.inner, at % self.inner);
            let position = u64::from(self.order[(line % positions) as usize]);
            let start = (line - line % positions + position) * self.inner + within;
            let count = (self.inner - within).min(wanted.end - at);
            match runs.last_mut() {
                Some(last) if last.end == start => last.end += count,
                _ => runs.push(start..start + count),
            }
            at += count;
        }
        runs
    }
}

impl Source for Permuted {
    fn size(&self) -> u64 {
        self.elements * self.view.element_bytes() as u64
    }

    fn read_at(&self, offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let size = self.view.element_bytes();
        let count = (buffer.len() / size) as u64;
        let runs = self.runs(offset / size as u64..offset / size as u64 + count);
        let first = runs.iter().map(|run| run.start).min().unwrap_or(0);
        let span = runs.iter().map(|run| run.end).max().unwrap_or(0) - first;
        let is_dense = span <= SMALL_READ_ELEMENTS.max(MAX_READ_WASTE * count);
        let window = is_dense.then(|| self.view.read_vec(first, span as usize)).transpose()?;
        for run in runs {
            let (now, later) = buffer.split_at_mut((run.end - run.start) as usize * size);
            match &window {
                Some(window) => {
                    let start = (run.start - first) as usize * size;
                    now.copy_from_slice(&window[start..][..now.len()]);
                }
                None => self.view.read(run.start, now)?,
            }
            buffer = later;
        }
        Ok(())
    }
}

/// Views that take turns: each gives one piece of its elements, and then the next one does.
pub(super) struct Interleaved {
    views: Vec<View>,
    /// Where each view's piece ends within one round, in elements.
    ends: Vec<u64>,
    rounds: u64,
}

impl Interleaved {
    pub(super) fn new(views: Vec<View>, rounds: u64) -> Self {
        let accumulate = |end: &mut u64, view: &View| {
            *end += view.elements() / rounds;
            Some(*end)
        };
        Self { ends: views.iter().scan(0, accumulate).collect(), views, rounds }
    }

    fn round_elements(&self) -> u64 {
        self.ends[self.ends.len() - 1]
    }
}

impl Source for Interleaved {
    fn size(&self) -> u64 {
        self.rounds * self.round_elements() * self.views[0].element_bytes() as u64
    }

    fn read_at(&self, offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let size = self.views[0].element_bytes();
        let mut at = offset / size as u64;
        while !buffer.is_empty() {
            let (round, within) = (at / self.round_elements(), at % self.round_elements());
            let part = self.ends.partition_point(|&end| end <= within);
            let piece = self.views[part].elements() / self.rounds;
            let left = self.ends[part] - within;
            let count = left.min((buffer.len() / size) as u64);
            let (now, later) = buffer.split_at_mut(count as usize * size);
            self.views[part].read((round + 1) * piece - left, now)?;
            buffer = later;
            at += count;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each value is its own position.
    fn counting(shape: &[u64]) -> Tensor {
        let values: Vec<_> = (0..shape.iter().product::<u64>()).map(|at| at as f32).collect();
        let source: Arc<dyn Source> = Arc::new(bytemuck::cast_slice(&values).to_vec());
        Tensor::plain("w".into(), shape.to_vec(), Dtype::F32, &source, 0)
    }

    /// Reads in pieces of five, so that reads begin in the middle of rows.
    fn values(tensor: &Tensor) -> Vec<u32> {
        let view = tensor.values().unwrap().0;
        let read = |start| view.read_vec(start, 5.min(view.elements() - start) as usize).unwrap();
        let bytes: Vec<_> = (0..view.elements()).step_by(5).flat_map(read).collect();
        bytemuck::pod_collect_to_vec(&bytes).into_iter().map(|value: f32| value as u32).collect()
    }

    #[test]
    fn each_transform_moves_values_as_its_name_says() {
        let after = |steps: &[Transform]| values(&counting(&[2, 2, 3]).transformed(steps).unwrap());
        let columns = Transform::Permute { axis: 2, order: [2, 0, 1].into() };
        assert_eq!(after(&[Transform::Index(1), Transform::Transpose]), [6, 9, 7, 10, 8, 11]);
        assert_eq!(after(&[columns]), [2, 0, 1, 5, 3, 4, 8, 6, 7, 11, 9, 10]);
        let odd = Transform::Slice { axis: 0, range: 1..12, step: 4 };
        assert_eq!(after(&[Transform::Transpose, Transform::Reshape(vec![12]), odd]), [3, 5, 10]);
        let pairs = Transform::transpose_positions(0, [2, 2, 3]);
        let steps = [Transform::Reshape(vec![12]), pairs, Transform::Map(Function::Add(1.0))];
        assert_eq!(after(&steps), [1, 4, 2, 5, 3, 6, 7, 10, 8, 11, 9, 12]);
        let joined = Tensor::concatenate(&[counting(&[2, 3]), counting(&[2, 1])], 1).unwrap();
        assert_eq!(values(&joined), [0, 1, 2, 0, 3, 4, 5, 1]);
    }

    #[test]
    fn an_inverse_restores_the_tensor() {
        let tensor = counting(&[6, 20_000]);
        for step in [
            Transform::transpose_positions(0, [1, 2, 3]),
            Transform::transpose_positions(1, [10, 50, 40]),
            Transform::Map(Function::Add(1.0)),
        ] {
            let back = step.inverse(&tensor.shape).unwrap();
            assert_eq!(values(&tensor.transformed(&[step, back]).unwrap()), values(&tensor));
        }
    }
}
