//! Quantizes the matrices of a model as the calibration text passes them.
//!
//! That is in the model's order and not the files', so they wait in a spool for the writers.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rayon::prelude::*;

use super::Work;
use super::coder::Coder;
use super::pool::{Pending, Pool};
use super::writer::{Chunk, Writer};
use crate::engine::base::error::Result;
use crate::engine::base::lock;
use crate::engine::io::{Part, SourceExt, Span, Spool};
use crate::engine::kernels::Measured;
use crate::engine::math::Math;
use crate::engine::model::{SLAB_WEIGHTS, Statistics};
use crate::engine::plan::{Action, PlannedTensor};
use crate::engine::tensor::{FloatReader, Tensor};

/// How soon a waiting writer notices a cancellation.
const PATIENCE: Duration = Duration::from_millis(20);
/// Weights that one task fits, or stores.
const SPAN_WEIGHTS: u64 = 1 << 19;

/// Tensors are known by their place in the plan.
pub struct Calibrated {
    due: HashSet<usize>,
    spool: Mutex<Spool>,
    finished: Mutex<HashMap<usize, Vec<SpooledChunk>>>,
    arrival: Condvar,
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
        let peaks = spans
            .into_par_iter()
            .map(|span| work.progress.check().and_then(|()| reader.peak(span)));
        largest = largest.max(peaks.try_reduce(|| 0.0, |a, b| Ok(a.max(b)))?);
    }
    Ok(largest)
}

/// The kernels want it near 1.
pub fn relative(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

fn searches(planned: &PlannedTensor) -> bool {
    matches!(planned.action, Action::Blocks(_)) || planned.recipe().is_some_and(|r| r.method.search)
}

impl Calibrated {
    /// It expects each of the model's matrices whose scales the plan would search.
    pub fn new(Work { plan, scratch, .. }: Work) -> Self {
        let model = plan.model.iter().filter(|model| model.calibration.is_some());
        let readers = model.flat_map(|model| {
            model.original.readers().into_iter().flatten().map(|name| model.places[&name])
        });
        Self {
            due: readers.filter(|&index| searches(&plan.tensors[index])).collect(),
            spool: Spool::new(scratch).into(),
            finished: Mutex::default(),
            arrival: Condvar::new(),
        }
    }

    pub fn expects(&self, index: usize) -> bool {
        self.due.contains(&index)
    }

    pub fn add<M: Math>(
        &self,
        (math, pool): (&M, &Pool),
        work: Work,
        index: usize,
        statistics: &Statistics<M::Matrix>,
    ) -> Result<()> {
        let (tensors, planned) = (&work.plan.tensors, &work.plan.tensors[index]);
        let others = planned.siblings.iter().filter(|&&sibling| sibling != index);
        let family = others.chain([&index]).map(|&member| &tensors[member].tensor);
        let coder = Arc::new(Coder::new(&planned.tensor, &planned.action, || peak(family, work))?);
        let (tiles, importance) = (coder.tiles, Arc::new(relative(&statistics.importance)));
        let whole_rows = (tiles.block_rows, tiles.cols);
        let spans =
            Vec::from_iter(Span::covering(0..tiles.rows, tiles.cols, whole_rows, SPAN_WEIGHTS));
        let mut spooled = Vec::new();
        for slab in spans.chunks((SLAB_WEIGHTS / spans[0].elements()).max(1)) {
            work.progress.check()?;
            let fit = |&span| {
                let (coder, importance) = (coder.clone(), importance.clone());
                pool.submit(move |lane| coder.fit(lane, span, &importance))
            };
            let (fits, first, last) =
                (Vec::from_iter(slab.iter().map(fit)), slab[0], slab[slab.len() - 1]);
            let rows = first.row as usize..(last.row + last.rows) as usize;
            let weights = math.load(coder.reader(), rows, tiles.cols as usize)?;
            let fits = fits.into_iter().map(Pending::wait).collect::<Result<Vec<_>>>()?;
            let grid = coder.grid(Vec::from_iter(fits.iter().map(|fit| &fit.lines[..])).concat());
            let indices = math.gptq(&weights, &statistics.factor, &statistics.order, &grid)?;
            let fits = fits.into_par_iter().zip(indices.par_chunks(first.elements()));
            let chunks = fits.map(|(fit, indices)| coder.finish(fit, indices));
            for chunk in chunks.collect::<Result<Vec<_>>>()? {
                spooled.push(self.hold(chunk)?);
            }
        }
        spooled.push(self.hold(coder.last_chunk())?);
        lock(&self.finished).insert(index, spooled);
        self.arrival.notify_all();
        Ok(())
    }

    fn hold(&self, Chunk { parts, measured, elements }: Chunk) -> Result<SpooledChunk> {
        let append = |(part, bytes): (Part, Vec<u8>)| Ok((part, lock(&self.spool).append(&bytes)?));
        Ok(SpooledChunk {
            parts: parts.into_iter().map(append).collect::<Result<_>>()?,
            measured,
            elements,
        })
    }

    /// Waits for the tensor, and hands it to the writer.
    pub fn copy<'a>(&'a self, writer: &mut Writer<'_, 'a>, index: usize) -> Result<()> {
        writer.drain()?;
        let mut finished = lock(&self.finished);
        while !finished.contains_key(&index) {
            writer.shared.work.progress.check()?;
            let waited = self.arrival.wait_timeout(finished, PATIENCE);
            finished = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let chunks = finished.remove(&index).unwrap_or_default();
        drop(finished);
        for SpooledChunk { parts, measured, elements } in chunks {
            let read = |(part, at): (Part, Range<u64>)| {
                Ok((part, lock(&self.spool).read_up_to(at.start, at.end - at.start)?))
            };
            let parts = parts.into_iter().map(read);
            writer.submit(move |_| {
                Ok(Chunk { parts: parts.collect::<Result<_>>()?, measured, elements })
            })?;
        }
        Ok(())
    }
}
