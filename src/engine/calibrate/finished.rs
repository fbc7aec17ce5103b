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

use crate::engine::base::error::{Error, Result};
use crate::engine::base::{Progress, lock};
use crate::engine::encode::{Chunk, GridEncoder};
use crate::engine::io::{Part, SourceExt, Span, Spool};
use crate::engine::io::{read_item, write_item};
use crate::engine::kernels::Measured;
use crate::engine::plan::{CalibratedMatrix, Plan};
use crate::engine::tensor::{FloatReader, Tensor};

const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A file takes one write at a time, so tensors take turns among several.
const SPOOLS: usize = 4;
/// One task fits, stores or searches so many weights.
pub const SPAN_WEIGHTS: u64 = 1 << 19;

/// Tensors are known by their place in the plan.
pub struct FinishedTensors<'a> {
    plan: &'a Plan,
    pub(super) progress: &'a Progress,
    /// Each calibrated tensor has an entry, which is filled on first use.
    encoders: HashMap<usize, Mutex<Option<Arc<GridEncoder>>>>,
    spools: [Mutex<Spool>; SPOOLS],
    spooled: Mutex<HashMap<usize, SpooledTensor>>,
    arrival: Condvar,
    /// What has happened since the layers were last saved.
    unsaved: Mutex<Vec<Event>>,
}

#[derive(Serialize, Deserialize)]
enum Event {
    /// In a saved file, the bytes of the chunk's parts follow it.
    #[serde(rename = "Held")]
    ChunkAdded { tensor: usize, first_row: u64, chunk: SpooledChunk },
    #[serde(rename = "ReaderFinished")]
    MatrixFinished { tensor: usize },
}

#[derive(Default)]
struct SpooledTensor {
    /// The keys are the chunks' first rows.
    chunks: BTreeMap<u64, SpooledChunk>,
    /// A tensor that is held back counts one more.
    matrices_left: usize,
    /// Its scales are multiplied by these as it is read, if there are any.
    factors: Arc<[f32]>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SpooledChunk {
    parts: Vec<(Part, Range<u64>)>,
    measured: Measured,
    elements: usize,
}

fn span_of(chunk: &Chunk, row: u64, encoder: &GridEncoder) -> Span {
    let cols = encoder.tiles.cols;
    Span { row, rows: chunk.elements as u64 / cols, col: 0, cols }
}

pub fn peak<'a>(tensors: impl Iterator<Item = &'a Tensor>, progress: &Progress) -> Result<f32> {
    let mut largest = 0f32;
    for tensor in tensors {
        let source = FloatReader::new(tensor)?;
        let spans: Vec<_> = Span::flat(tensor.elements(), SPAN_WEIGHTS).collect();
        let peaks =
            spans.into_par_iter().map(|span| progress.check().and_then(|()| source.peak(span)));
        largest = largest.max(peaks.try_reduce(|| 0.0, |a, b| Ok(a.max(b)))?);
    }
    Ok(largest)
}

impl<'a> FinishedTensors<'a> {
    /// Expects the tensors that hold these `matrices`.
    pub fn new<'m>(
        plan: &'a Plan,
        matrices: impl Iterator<Item = &'m CalibratedMatrix>,
        scratch: &Path,
        progress: &'a Progress,
    ) -> Self {
        let mut spooled = HashMap::<_, SpooledTensor>::new();
        for matrix in matrices {
            spooled.entry(matrix.tensor).or_default().matrices_left += 1;
        }
        Self {
            plan,
            progress,
            encoders: spooled.keys().map(|&index| (index, Mutex::default())).collect(),
            spools: std::array::from_fn(|_| Spool::new(scratch).into()),
            spooled: spooled.into(),
            arrival: Condvar::new(),
            unsaved: Mutex::default(),
        }
    }

    pub fn expects(&self, index: usize) -> bool {
        self.encoders.contains_key(&index)
    }

    pub(super) fn name(&self, index: usize) -> &str {
        &self.plan.tensors[index].tensor.name
    }

    /// The experts of a stack share an encoder, so that its peak is found once.
    pub(super) fn encoder(&self, index: usize) -> Result<Arc<GridEncoder>> {
        let mut slot = lock(&self.encoders[&index]);
        if let Some(encoder) = &*slot {
            return Ok(encoder.clone());
        }
        let planned = &self.plan.tensors[index];
        let others = planned.siblings.iter().filter(|&&sibling| sibling != index);
        let members = others.chain([&index]).map(|&member| &self.plan.tensors[member].tensor);
        let encoder =
            GridEncoder::new(&planned.tensor, &planned.action, || peak(members, self.progress))?;
        Ok(slot.insert(Arc::new(encoder)).clone())
    }

    fn spool(&self, index: usize) -> MutexGuard<'_, Spool> {
        lock(&self.spools[index % SPOOLS])
    }

    pub(super) fn add_chunk(&self, index: usize, first_row: u64, chunk: Chunk) -> Result<()> {
        let Chunk { parts, measured, elements } = chunk;
        let append = |(part, bytes): (Part, Vec<u8>)| Ok((part, self.spool(index).append(&bytes)?));
        let parts = parts.into_iter().map(append).collect::<Result<_>>()?;
        let chunk = SpooledChunk { parts, measured, elements };
        lock(&self.unsaved).push(Event::ChunkAdded {
            tensor: index,
            first_row,
            chunk: chunk.clone(),
        });
        lock(&self.spooled).entry(index).or_default().chunks.insert(first_row, chunk);
        Ok(())
    }

    /// Records that all of a matrix's chunks have been added.
    pub(super) fn finish(&self, matrix: &CalibratedMatrix, encoder: &GridEncoder) -> Result<()> {
        if matrix.rows.end == encoder.tiles.rows {
            self.add_chunk(matrix.tensor, matrix.rows.end, encoder.last_chunk())?;
        }
        self.count_finished(matrix.tensor);
        Ok(())
    }

    fn count_finished(&self, tensor: usize) {
        lock(&self.unsaved).push(Event::MatrixFinished { tensor });
        lock(&self.spooled).entry(tensor).or_default().matrices_left -= 1;
        self.arrival.notify_all();
    }

    pub(super) fn unsaved_bytes(&self) -> u64 {
        let bytes = |event: &Event| match event {
            Event::ChunkAdded { chunk, .. } => {
                chunk.parts.iter().map(|(_, at)| at.end - at.start).sum()
            }
            Event::MatrixFinished { .. } => 0,
        };
        lock(&self.unsaved).iter().map(bytes).sum()
    }

    /// Writes all that has been finished since the last call.
    pub(super) fn save(&self, file: &mut dyn Write) -> Result<()> {
        for event in std::mem::take(&mut *lock(&self.unsaved)) {
            self.progress.check()?;
            write_item(file, &event)?;
            if let Event::ChunkAdded { tensor, chunk, .. } = event {
                for (_, bytes) in self.read(tensor, chunk)?.parts {
                    file.write_all(&bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Takes what [`Self::save`] wrote in an earlier attempt.
    pub(super) fn restore(&self, file: &mut dyn BufRead) -> Result<()> {
        while !file.fill_buf()?.is_empty() {
            self.progress.check()?;
            match read_item(file)? {
                Event::MatrixFinished { tensor } => self.count_finished(tensor),
                Event::ChunkAdded { tensor, first_row, chunk } => {
                    let SpooledChunk { parts, measured, elements } = chunk;
                    let read = |(part, at): (Part, Range<u64>)| {
                        let mut bytes = vec![0; (at.end - at.start) as usize];
                        file.read_exact(&mut bytes).map(|()| (part, bytes))
                    };
                    let parts = parts.into_iter().map(read).collect::<io::Result<_>>()?;
                    self.add_chunk(tensor, first_row, Chunk { parts, measured, elements })?;
                }
            }
        }
        lock(&self.unsaved).clear();
        Ok(())
    }

    /// Waits for a tensor. Each of the functions reads one of its chunks.
    pub fn wait_for(&self, index: usize) -> Result<Vec<impl FnOnce() -> Result<Chunk> + Send>> {
        let mut spooled = lock(&self.spooled);
        while spooled[&index].matrices_left > 0 {
            self.progress.check()?;
            spooled = self
                .arrival
                .wait_timeout(spooled, CANCEL_POLL_INTERVAL)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        let SpooledTensor { chunks, factors, .. } = &spooled[&index];
        let reader = |(&first_row, chunk): (&u64, &SpooledChunk)| {
            let (chunk, factors) = (chunk.clone(), factors.clone());
            move || match self.read(index, chunk)? {
                chunk if factors.is_empty() || chunk.elements == 0 => Ok(chunk),
                chunk => {
                    let encoder = self.encoder(index)?;
                    let own = &factors
                        [factors.len() / encoder.tiles.rows as usize * first_row as usize..];
                    let span = span_of(&chunk, first_row, &encoder);
                    let (fit, indices) = encoder.reopen(chunk, span, own);
                    encoder.finish(fit, &indices)
                }
            }
        };
        Ok(chunks.iter().map(reader).collect())
    }

    /// Keeps the writers from all tensors until [`Self::release`]. No matrix may be finished yet.
    pub(super) fn hold_back(&self) {
        lock(&self.spooled).values_mut().for_each(|tensor| tensor.matrices_left += 1);
    }

    /// Some of the tensors may get `factors` for their scales, as [`GridEncoder::reopen`] takes them.
    pub(super) fn release(&self, mut factors: HashMap<usize, Vec<f32>>) {
        for (index, tensor) in lock(&self.spooled).iter_mut() {
            tensor.factors = factors.remove(index).unwrap_or_default().into();
            tensor.matrices_left -= 1;
        }
        self.arrival.notify_all();
    }

    /// Decodes a finished matrix, as it is stored.
    pub(super) fn values(&self, matrix: &CalibratedMatrix) -> Result<Vec<f32>> {
        let encoder = self.encoder(matrix.tensor)?;
        let cols = encoder.tiles.cols as usize;
        let mut values = vec![0.0; (matrix.rows.end - matrix.rows.start) as usize * cols];
        let (mut rest, mut parts) = (&mut values[..], Vec::new());
        for (&row, chunk) in lock(&self.spooled)[&matrix.tensor].chunks.range(matrix.rows.clone()) {
            parts.extend(rest.split_off_mut(..chunk.elements).map(|own| (row, chunk.clone(), own)));
        }
        parts.into_par_iter().try_for_each(|(first_row, chunk, values)| {
            self.progress.check()?;
            let chunk = self.read(matrix.tensor, chunk)?;
            let span = span_of(&chunk, first_row, &encoder);
            let (fit, indices) = encoder.reopen(chunk, span, &[]);
            encoder.grid(fit.scales).decode(0, &indices, cols, values);
            Ok::<_, Error>(())
        })?;
        Ok(values)
    }

    fn read(&self, index: usize, chunk: SpooledChunk) -> Result<Chunk> {
        let SpooledChunk { parts, measured, elements } = chunk;
        let read = |(part, at): (Part, Range<u64>)| {
            Ok((part, self.spool(index).read_up_to(at.start, at.end - at.start)?))
        };
        Ok(Chunk { parts: parts.into_iter().map(read).collect::<Result<_>>()?, measured, elements })
    }
}
