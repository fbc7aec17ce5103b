//! Finds the largest magnitudes that global scales have to cover.
//!
//! That takes a pass over a tensor and its siblings before the first chunk can be made. So it runs a
//! little ahead of the writer. A GPU keeps the weights until their turn. The CPU reads them again, soon
//! enough to find them in the page cache.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::Scope;

use super::arrival;
use super::work::WriteContext;
use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::encode::{Pending, Pool, ResidentSpan, TensorEncoder};
use crate::engine::io::Span;
use crate::engine::kernels::cuda::ResidentPool;
use crate::engine::recipe::Recipe;
use crate::engine::scheme::GlobalScale;
use crate::engine::tensor::FloatReader;

/// Each writer's scan is one tensor ahead, and the writers share this many more. What is scanned takes
/// memory on the card, which is slow to allocate.
const SHARED_TENSORS_AHEAD: usize = 2;

pub struct PeakFinder<'a> {
    context: &'a WriteContext<'a>,
    /// Each of the plan's tensors has an entry, which its scan fills.
    scans: Vec<Mutex<Option<Scan>>>,
    memory: Arc<ResidentPool>,
    writers: usize,
}

#[derive(Default)]
struct Scan {
    peak: f32,
    kept: Vec<Option<ResidentSpan>>,
}

impl<'a> PeakFinder<'a> {
    pub fn new(context: &'a WriteContext<'a>, writers: usize) -> Self {
        let scans = context.work.plan.tensors.iter().map(|_| Mutex::default()).collect();
        Self { context, scans, memory: Arc::default(), writers }
    }

    /// Each call of the result gives the peak for the next of these tensors that needs one.
    pub fn ahead<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        pool: &'s Pool<'a>,
        tensors: Range<usize>,
    ) -> impl FnMut() -> Result<f32> {
        let has_global_scale = |&index: &usize| {
            self.plain_recipe(index).is_some_and(|recipe| recipe.layout.global != GlobalScale::None)
        };
        let wanted = Vec::from_iter(tensors.filter(has_global_scale));
        let (sender, peaks) = mpsc::sync_channel(SHARED_TENSORS_AHEAD / self.writers);
        let with_siblings = move |index: usize| {
            let mut members = self.context.work.plan.tensors[index].siblings.iter().chain([&index]);
            members.try_fold(0f32, |peak, &member| Ok(peak.max(self.peak(pool, member)?)))
        };
        if !wanted.is_empty() {
            scope.spawn(move || {
                wanted.into_iter().all(|index| sender.send(with_siblings(index)).is_ok())
            });
        }
        move || peaks.recv().unwrap_or(Err(Error::Cancelled))
    }

    /// Takes the weights that the scan of a tensor has left on the card.
    pub fn take_resident(&self, index: usize) -> Vec<Option<ResidentSpan>> {
        let mut scan = lock(&self.scans[index]);
        scan.as_mut().map(|scan| std::mem::take(&mut scan.kept)).unwrap_or_default()
    }

    /// Returns `None` for a calibrated or carried tensor, which no writer encodes.
    fn plain_recipe(&self, index: usize) -> Option<&'a Recipe> {
        let WriteContext { work, calibrated, .. } = *self.context;
        work.plan.tensors[index].recipe().filter(|it| !it.carried && !calibrated.expects(index))
    }

    fn peak(&self, pool: &Pool<'a>, index: usize) -> Result<f32> {
        // A sibling in another file is asked for by two writers, of which the second waits here.
        let mut known = lock(&self.scans[index]);
        if let Some(known) = &*known {
            return Ok(known.peak);
        }
        let WriteContext { work, chunk_weights, lookahead, .. } = *self.context;
        let tensor = &work.plan.tensors[index].tensor;
        let progress = work.progress;
        arrival::wait_for(tensor, progress)?;
        if let Some(recipe) = self.plain_recipe(index) {
            // An encoder's spans do not depend on its peak.
            let encoder = Arc::new(TensorEncoder::new(tensor, recipe, || Ok(0.0))?);
            if let Some(spans) = encoder.spans(chunk_weights) {
                let scan = Scan::over(spans, lookahead, |span| {
                    let (encoder, memory) = (encoder.clone(), self.memory.clone());
                    pool.submit(move |lane| {
                        progress.check().and_then(|()| encoder.scan_peak(lane, span, &memory))
                    })
                })?;
                return Ok(known.insert(scan).peak);
            }
        }
        let reader = Arc::new(FloatReader::new(tensor)?);
        let scan =
            Scan::over(Span::flat(reader.view.elements(), chunk_weights), lookahead, |span| {
                let reader = reader.clone();
                pool.submit(move |_| progress.check().and_then(|()| Ok((reader.peak(span)?, None))))
            })?;
        Ok(known.insert(scan).peak)
    }
}

impl Scan {
    /// Keeps only so many spans on the lanes, so that the writers' chunks do not queue behind them.
    fn over(
        spans: impl Iterator<Item = Span>,
        at_once: usize,
        submit: impl Fn(Span) -> Pending<(f32, Option<ResidentSpan>)>,
    ) -> Result<Self> {
        let mut tasks = spans.map(submit).fuse();
        let mut running = VecDeque::from_iter(tasks.by_ref().take(at_once));
        let mut found = Self::default();
        while let Some(task) = running.pop_front() {
            let (peak, kept) = task.wait()?;
            running.extend(tasks.next());
            found.peak = found.peak.max(peak);
            found.kept.push(kept);
        }
        Ok(found)
    }
}
