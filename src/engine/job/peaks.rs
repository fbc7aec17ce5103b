//! Finds the largest magnitudes that global scales have to cover.
//!
//! That takes a pass over a tensor and its siblings before the first chunk can be made. So it runs a
//! little ahead of the writer: not so far that the weights leave the page cache in between.

use std::ops::Range;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::Scope;

use super::writer::Shared;
use crate::engine::base::error::{Error, Result};
use crate::engine::encode::Pool;
use crate::engine::io::Span;
use crate::engine::scheme::GlobalScale;
use crate::engine::tensor::FloatReader;

const TENSORS_AHEAD: usize = 2;

/// Of each of the plan's tensors, once it is known.
pub struct Peaks(Vec<OnceLock<f32>>);

impl Peaks {
    pub fn new(tensors: usize) -> Self {
        Self(vec![OnceLock::new(); tensors])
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

    fn of<'a>(&self, shared: &'a Shared<'a>, pool: &Pool<'a>, index: usize) -> Result<f32> {
        if let Some(&known) = self.0[index].get() {
            return Ok(known);
        }
        let reader = Arc::new(FloatReader::new(&shared.work.plan.tensors[index].tensor)?);
        let search = |span| {
            let (reader, progress) = (reader.clone(), shared.work.progress);
            pool.submit(move |_| progress.check().and_then(|()| reader.peak(span)))
        };
        let (mut spans, mut peak) =
            (Span::flat(reader.view.elements(), shared.chunk).peekable(), 0f32);
        // A few at a time, so that the writers' chunks do not queue behind them.
        while spans.peek().is_some() {
            for task in Vec::from_iter(spans.by_ref().take(shared.lookahead).map(search)) {
                peak = peak.max(task.wait()?);
            }
        }
        Ok(*self.0[index].get_or_init(|| peak))
    }
}
