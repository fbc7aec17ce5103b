//! Holds calibrated tensors until the writers want them.
//!
//! They are made in the model's order and not the files', so they wait in a spool.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::engine::base::error::Result;
use crate::engine::base::{Progress, lock};
use crate::engine::encode::{Chunk, Coder};
use crate::engine::io::{Part, SourceExt, Span, Spool};
use crate::engine::io::{read_item, write_item};
use crate::engine::kernels::Measured;
use crate::engine::plan::{Plan, Reader};
use crate::engine::tensor::{FloatReader, Tensor};

/// How soon a waiting writer notices a cancellation.
const PATIENCE: Duration = Duration::from_millis(20);
/// A file takes one write at a time, so tensors take turns among several.
const SPOOLS: usize = 4;
/// Weights that one task fits, stores or searches.
pub const SPAN_WEIGHTS: u64 = 1 << 19;

/// Tensors are known by their place in the plan.
pub struct Calibrated<'a> {
    plan: &'a Plan,
    pub(super) progress: &'a Progress,
    /// For each of the spec's inputs.
    readers: Vec<Vec<Reader>>,
    /// For each tensor that is calibrated, its coder once that has been made.
    coders: HashMap<usize, Mutex<Option<Arc<Coder>>>>,
    spools: [Mutex<Spool>; SPOOLS],
    held: Mutex<HashMap<usize, Held>>,
    arrival: Condvar,
    /// What has happened since the layers were last saved.
    unsaved: Mutex<Vec<Event>>,
}

#[derive(Serialize, Deserialize)]
enum Event {
    /// In a saved file, the bytes of the chunk's parts follow it.
    Held {
        tensor: usize,
        first_row: u64,
        chunk: SpooledChunk,
    },
    ReaderFinished {
        tensor: usize,
    },
}

#[derive(Default)]
struct Held {
    /// By their first rows.
    chunks: BTreeMap<u64, SpooledChunk>,
    readers_left: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct SpooledChunk {
    parts: Vec<(Part, Range<u64>)>,
    measured: Measured,
    elements: usize,
}

/// The largest magnitude in any of these.
pub fn peak<'a>(tensors: impl Iterator<Item = &'a Tensor>, progress: &Progress) -> Result<f32> {
    let mut largest = 0f32;
    for tensor in tensors {
        let reader = FloatReader::new(tensor)?;
        let spans: Vec<_> = Span::flat(tensor.elements(), SPAN_WEIGHTS).collect();
        let peaks =
            spans.into_par_iter().map(|span| progress.check().and_then(|()| reader.peak(span)));
        largest = largest.max(peaks.try_reduce(|| 0.0, |a, b| Ok(a.max(b)))?);
    }
    Ok(largest)
}

impl<'a> Calibrated<'a> {
    /// Unless the run `is_calibrated`, it expects no tensor.
    pub fn new(
        plan: &'a Plan,
        is_calibrated: bool,
        scratch: &Path,
        progress: &'a Progress,
    ) -> Self {
        let model = plan.model.as_ref().filter(|_| is_calibrated);
        let readers = model.map(|model| model.readers(&plan.tensors)).unwrap_or_default();
        let mut held = HashMap::<_, Held>::new();
        for reader in readers.iter().flatten() {
            held.entry(reader.tensor).or_default().readers_left += 1;
        }
        Self {
            plan,
            progress,
            readers,
            coders: held.keys().map(|&index| (index, Mutex::default())).collect(),
            spools: std::array::from_fn(|_| Spool::new(scratch).into()),
            held: held.into(),
            arrival: Condvar::new(),
            unsaved: Mutex::default(),
        }
    }

    pub fn expects(&self, index: usize) -> bool {
        self.coders.contains_key(&index)
    }

    pub(super) fn readers(&self, input: usize) -> &[Reader] {
        &self.readers[input]
    }

    pub(super) fn name(&self, index: usize) -> &str {
        &self.plan.tensors[index].tensor.name
    }

    /// The experts of a stack share one, so that its peak is found once.
    pub(super) fn coder(&self, index: usize) -> Result<Arc<Coder>> {
        let mut slot = lock(&self.coders[&index]);
        if let Some(coder) = &*slot {
            return Ok(coder.clone());
        }
        let planned = &self.plan.tensors[index];
        let others = planned.siblings.iter().filter(|&&sibling| sibling != index);
        let family = others.chain([&index]).map(|&member| &self.plan.tensors[member].tensor);
        let coder = Coder::new(&planned.tensor, &planned.action, || peak(family, self.progress))?;
        Ok(slot.insert(Arc::new(coder)).clone())
    }

    fn spool(&self, index: usize) -> MutexGuard<'_, Spool> {
        lock(&self.spools[index % SPOOLS])
    }

    pub(super) fn hold(&self, index: usize, first_row: u64, chunk: Chunk) -> Result<()> {
        let Chunk { parts, measured, elements } = chunk;
        let append = |(part, bytes): (Part, Vec<u8>)| Ok((part, self.spool(index).append(&bytes)?));
        let parts = parts.into_iter().map(append).collect::<Result<_>>()?;
        let chunk = SpooledChunk { parts, measured, elements };
        lock(&self.unsaved).push(Event::Held { tensor: index, first_row, chunk: chunk.clone() });
        lock(&self.held).entry(index).or_default().chunks.insert(first_row, chunk);
        Ok(())
    }

    /// Notes that all of a reader's rows are held.
    pub(super) fn finish(&self, reader: &Reader, coder: &Coder) -> Result<()> {
        if reader.rows.end == coder.tiles.rows {
            self.hold(reader.tensor, reader.rows.end, coder.last_chunk())?;
        }
        self.count_finished(reader.tensor);
        Ok(())
    }

    fn count_finished(&self, tensor: usize) {
        lock(&self.unsaved).push(Event::ReaderFinished { tensor });
        lock(&self.held).entry(tensor).or_default().readers_left -= 1;
        self.arrival.notify_all();
    }

    pub(super) fn unsaved_bytes(&self) -> u64 {
        let bytes = |event: &Event| match event {
            Event::Held { chunk, .. } => chunk.parts.iter().map(|(_, at)| at.end - at.start).sum(),
            Event::ReaderFinished { .. } => 0,
        };
        lock(&self.unsaved).iter().map(bytes).sum()
    }

    /// Writes all that has been finished since the last call.
    pub(super) fn save(&self, file: &mut dyn Write) -> Result<()> {
        for event in std::mem::take(&mut *lock(&self.unsaved)) {
            self.progress.check()?;
            write_item(file, &event)?;
            if let Event::Held { tensor, chunk, .. } = event {
                self.read(tensor, chunk)?
                    .parts
                    .iter()
                    .try_for_each(|(_, bytes)| file.write_all(bytes))?;
            }
        }
        Ok(())
    }

    /// Takes what [`Self::save`] wrote in an earlier attempt.
    pub(super) fn restore(&self, file: &mut dyn BufRead) -> Result<()> {
        while !file.fill_buf()?.is_empty() {
            self.progress.check()?;
            match read_item(file)? {
                Event::ReaderFinished { tensor } => self.count_finished(tensor),
                Event::Held {
                    tensor,
                    first_row,
                    chunk: SpooledChunk { parts, measured, elements },
                } => {
                    let read = |(part, at): (Part, Range<u64>)| {
                        let mut bytes = vec![0; (at.end - at.start) as usize];
                        file.read_exact(&mut bytes).map(|()| (part, bytes))
                    };
                    let parts = parts.into_iter().map(read).collect::<io::Result<_>>()?;
                    self.hold(tensor, first_row, Chunk { parts, measured, elements })?;
                }
            }
        }
        lock(&self.unsaved).clear();
        Ok(())
    }

    /// Waits for a tensor. Each of the functions reads one of its chunks.
    pub fn wait_for(&self, index: usize) -> Result<Vec<impl FnOnce() -> Result<Chunk> + Send>> {
        let mut held = lock(&self.held);
        while held[&index].readers_left > 0 {
            self.progress.check()?;
            held =
                self.arrival.wait_timeout(held, PATIENCE).unwrap_or_else(PoisonError::into_inner).0;
        }
        let chunks = held.remove(&index).unwrap_or_default().chunks;
        Ok(chunks.into_values().map(|chunk| move || self.read(index, chunk)).collect())
    }

    fn read(
        &self,
        index: usize,
        SpooledChunk { parts, measured, elements }: SpooledChunk,
    ) -> Result<Chunk> {
        let read = |(part, at): (Part, Range<u64>)| {
            Ok((part, self.spool(index).read_up_to(at.start, at.end - at.start)?))
        };
        Ok(Chunk { parts: parts.into_iter().map(read).collect::<Result<_>>()?, measured, elements })
    }
}
