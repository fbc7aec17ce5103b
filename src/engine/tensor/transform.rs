//! The steps that make one tensor of another. A transform reads no weight: it gives a view that computes them as they are read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::engine::io::{Axis, Source, View};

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
    pub(super) fn apply(self, value: f32) -> f32 {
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
