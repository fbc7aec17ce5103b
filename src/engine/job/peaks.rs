//! Finds the largest magnitudes that global scales have to cover.
//!
//! That takes a pass over a tensor and its siblings before the first chunk can be made. So it runs a
//! little ahead of the writer. A GPU keeps the weights until their turn. The CPU reads them again, soon
//! enough to find them in the page cache.

use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::Scope;

use super::writer::Shared;
use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::encode::{KeptSpan, Pending, Pool, TensorEncoder};
use crate::engine::io::Span;
use crate::engine::kernels::cuda::Shelf;
use crate::engine::scheme::GlobalScale;
use crate::engine::tensor::FloatReader;

const TENSORS_AHEAD: usize = 2;

pub struct Peaks {
    /// For each of the plan's tensors, once it has had its pass.
    found: Vec<Mutex<Option<Found>>>,
    shelf: Arc<Shelf>,
}

#[derive(Default)]
struct Found {
    peak: f32,
    kept: Vec<Option<KeptSpan>>,
}

impl Peaks {
    pub fn new(tensors: usize) -> Self {
        Self { found: (0..tensors).map(|_| Mutex::default()).collect(), shelf: Arc::default() }
    }

    /// Each call gives the peak for the next of these tensors that needs one.
    pub fn ahead<'s, 'a: 's>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        shared: &'a Shared<'a>,
        pool: &'s Pool<'a>,
        tensors: Range<usize>,
    ) -> impl FnMut() -> Result<f32> {
        let planned = &shared.work.plan.tensors;
        let needs_one = |&index: &usize| {
            let recipe = planned[index].recipe().filter(|_| !shared.calibrated.expects(index));
            recipe.is_some_and(|recipe| recipe.layout.global != GlobalScale::None)
        };
        let (needy, (sender, found)) =
            (Vec::from_iter(tensors.filter(needs_one)), mpsc::sync_channel(TENSORS_AHEAD));
        let of_family = move |index: usize| {
            let mut family = planned[index].siblings.iter().chain([&index]);
            family.try_fold(0f32, |peak, &member| Ok(peak.max(self.of(shared, pool, member)?)))
        };
        if !needy.is_empty() {
            scope.spawn(move || {
                needy.into_iter().all(|index| sender.send(of_family(index)).is_ok())
            });
        }
        move || found.recv().unwrap_or(Err(Error::Cancelled))
    }

    /// What the pass over a tensor has left on the card.
    pub fn take_kept(&self, index: usize) -> Vec<Option<KeptSpan>> {
        lock(&self.found[index])
            .as_mut()
            .map(|found| std::mem::take(&mut found.kept))
            .unwrap_or_default()
    }

    fn of<'a>(&self, shared: &'a Shared<'a>, pool: &Pool<'a>, index: usize) -> Result<f32> {
        // A sibling in another file is asked for by two writers, of which the second waits here.
        let mut known = lock(&self.found[index]);
        if let Some(known) = &*known {
            return Ok(known.peak);
        }
        let (planned, progress) = (&shared.work.plan.tensors[index], shared.work.progress);
        let recipe = planned.recipe().filter(|_| !shared.calibrated.expects(index));
        // Its spans do not depend on its peak.
        let encoder = recipe
            .map(|recipe| TensorEncoder::new(&planned.tensor, recipe, || Ok(0.0)).map(Arc::new));
        let encoder = encoder.transpose()?;
        let found = match encoder
            .as_ref()
            .and_then(|encoder| Some((encoder, encoder.spans(shared.chunk)?)))
        {
            Some((encoder, spans)) => Found::over(spans, shared.lookahead, |span| {
                let (encoder, shelf) = (encoder.clone(), self.shelf.clone());
                pool.submit(move |lane| {
                    progress.check().and_then(|()| encoder.survey(lane, span, &shelf))
                })
            }),
            None => {
                let reader = Arc::new(FloatReader::new(&planned.tensor)?);
                Found::over(
                    Span::flat(reader.view.elements(), shared.chunk),
                    shared.lookahead,
                    |span| {
                        let reader = reader.clone();
                        pool.submit(move |_| {
                            progress.check().and_then(|()| Ok((reader.peak(span)?, None)))
                        })
                    },
                )
            }
        };
        Ok(known.insert(found?).peak)
    }
}

impl Found {
    /// Takes so many spans at a time, so that the writers' chunks do not queue behind them.
    fn over(
        spans: impl Iterator<Item = Span>,
        at_once: usize,
        survey: impl Fn(Span) -> Pending<(f32, Option<KeptSpan>)>,
    ) -> Result<Self> {
        let (mut spans, mut found) = (spans.peekable(), Self::default());
        while spans.peek().is_some() {
            for task in Vec::from_iter(spans.by_ref().take(at_once).map(&survey)) {
                let (peak, kept) = task.wait()?;
                found.peak = found.peak.max(peak);
                found.kept.push(kept);
            }
        }
        Ok(found)
    }
}
