//! Quantizes the matrices of a model as the calibration text passes them.
//!
//! That is in the model's order and not the files', so they wait in a spool for the writers.

use std::collections::HashMap;
use std::ops::Range;

use rayon::prelude::*;

use super::coder::{Coder, Fit};
use super::writer::{Chunk, Writer};
use super::{FloatReader, Measured, Work};
use crate::engine::checkpoint::Tensor;
use crate::engine::error::Result;
use crate::engine::io::{Part, SourceExt, Span, Spool};
use crate::engine::kernels::Lane;
use crate::engine::kernels::cpu::CpuKernels;
use crate::engine::kernels::math::Math;
use crate::engine::model::{SLAB_WEIGHTS, Statistics};

/// Weights that one task fits, or stores.
const SPAN_WEIGHTS: u64 = 1 << 19;

/// The finished tensors, by their place in the plan.
pub struct Calibrated {
    spool: Spool,
    tensors: HashMap<usize, Vec<SpooledChunk>>,
}

struct SpooledChunk {
    parts: Vec<(Part, Range<u64>)>,
    measured: Measured,
    elements: usize,
}

/// The largest magnitude in any of these.
pub fn peak<'a>(tensors: impl Iterator<Item = &'a Tensor>, work: Work) -> Result<f32> {
    let mut largest = 0f32;
    for tensor in tensors {
        let reader = FloatReader::new(tensor)?;
        let spans: Vec<_> = Span::flat(tensor.elements(), SPAN_WEIGHTS).collect();
        let peaks = spans.into_par_iter().map(|Span { col, cols, .. }| {
            reader.stream(col..col + cols, work.progress, |run| CpuKernels::default().peak(run))
        });
        largest = largest.max(peaks.try_reduce(|| 0.0, |a, b| Ok(a.max(b)))?);
    }
    Ok(largest)
}

/// The kernels want it near 1.
pub fn relative(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

impl Calibrated {
    pub fn new(work: Work) -> Self {
        Self { spool: Spool::new(work.scratch), tensors: HashMap::new() }
    }

    pub fn has(&self, index: usize) -> bool {
        self.tensors.contains_key(&index)
    }

    /// Quantizes the plan's tensor of this index, unless the plan does not search its scales.
    pub fn add<M: Math>(
        &mut self,
        (math, lanes): (&M, &mut [Box<dyn Lane>]),
        work: Work,
        index: usize,
        statistics: &Statistics<M::Matrix>,
    ) -> Result<()> {
        let (tensors, planned) = (&work.plan.tensors, &work.plan.tensors[index]);
        if planned.recipe().is_some_and(|recipe| !recipe.method.search) {
            return Ok(());
        }
        let others = planned.siblings.iter().filter(|&&sibling| sibling != index);
        let family = others.chain([&index]).map(|&member| &tensors[member].tensor);
        let Some(coder) = Coder::new(&planned.tensor, &planned.action, || peak(family, work))?
        else {
            return Ok(());
        };
        let (tiles, importance) = (coder.tiles, relative(&statistics.importance));
        let spans =
            Span::covering(0..tiles.rows, tiles.cols, (tiles.block_rows, tiles.cols), SPAN_WEIGHTS);
        let spans: Vec<_> = spans.collect();
        for slab in spans.chunks((SLAB_WEIGHTS / spans[0].elements()).max(1)) {
            work.progress.check()?;
            let shares = slab.par_chunks(slab.len().div_ceil(lanes.len()));
            let fits = shares.zip(&mut *lanes).flat_map_iter(|(spans, lane)| {
                spans.iter().map(|&span| coder.fit(lane.as_mut(), span, &importance))
            });
            let fits: Vec<Fit> = fits.collect::<Result<_>>()?;
            let grid =
                coder.grid(fits.iter().map(|fit| &fit.lines[..]).collect::<Vec<_>>().concat());
            let (first, last) = (slab[0], slab[slab.len() - 1]);
            let rows = first.row as usize..(last.row + last.rows) as usize;
            let weights = math.load(coder.reader(), rows, tiles.cols as usize)?;
            let indices = math.round(&weights, &statistics.factor, &statistics.order, &grid)?;
            let fits = fits.into_par_iter().zip(indices.par_chunks(first.elements()));
            let chunks = fits.map(|(fit, indices)| coder.finish(fit, indices));
            for chunk in chunks.collect::<Result<Vec<_>>>()? {
                self.hold(index, chunk)?;
            }
        }
        self.hold(index, coder.last_chunk())
    }

    fn hold(&mut self, index: usize, Chunk { parts, measured, elements }: Chunk) -> Result<()> {
        let mut spooled = SpooledChunk { parts: Vec::new(), measured, elements };
        for (part, bytes) in parts {
            spooled.parts.push((part, self.spool.append(&bytes)?));
        }
        self.tensors.entry(index).or_default().push(spooled);
        Ok(())
    }

    pub fn copy<'a>(&'a self, writer: &mut Writer<'_, 'a>, index: usize) -> Result<()> {
        for &SpooledChunk { ref parts, measured, elements } in &self.tensors[&index] {
            let read = |(part, at): &(Part, Range<u64>)| {
                Ok((*part, self.spool.read_up_to(at.start, at.end - at.start)?))
            };
            writer.submit(move |_| {
                Ok(Chunk {
                    parts: parts.iter().map(read).collect::<Result<_>>()?,
                    measured,
                    elements,
                })
            })?;
        }
        Ok(())
    }
}
