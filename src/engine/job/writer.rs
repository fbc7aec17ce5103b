//! Produces one output file.

use std::collections::VecDeque;

use super::peaks::PeakFinder;
use super::reorder::Reorder;
use super::work::{Work, WriteContext};
use super::{arrival, values};
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::encode::{
    Chunk, Pending, Pool, Sink, TensorEncoder, blocks, carry, convert, quantize,
};
use crate::engine::io::{PieceWriter, WrittenFile};
use crate::engine::kernels::{Lane, Measured};
use crate::engine::recipe::{Action, OutputFile, PlannedTensor};

enum Queued {
    Computing(Pending<Chunk>),
    Ready(Box<Chunk>),
    EndOfTensor,
}

struct Writer<'p, 'a> {
    context: &'a WriteContext<'a>,
    peaks: &'p PeakFinder<'a>,
    pool: &'p Pool<'a>,
    queue: VecDeque<Queued>,
    /// How many of the steps are with the pool.
    computing: usize,
    output: PieceWriter<'a>,
    /// The tensor that the oldest step belongs to, with its totals and held-back parts so far.
    tensor: usize,
    current: Measured,
    reorder: Reorder,
    finished: Vec<Measured>,
}

pub fn write_file<'a>(
    context: &'a WriteContext<'a>,
    peaks: &PeakFinder<'a>,
    pool: &Pool<'a>,
    file: &'a OutputFile,
) -> Result<(WrittenFile, Vec<Measured>)> {
    let Work { destination, scratch, progress, .. } = context.work;
    progress.check()?;
    let mut writer = Writer {
        context,
        peaks,
        pool,
        queue: VecDeque::new(),
        computing: 0,
        output: PieceWriter::create(destination, &file.path, &file.pieces, scratch)?,
        tensor: file.tensors.start,
        current: Measured::default(),
        reorder: Reorder::new(scratch),
        finished: Vec::with_capacity(file.tensors.len()),
    };
    std::thread::scope(|scope| {
        let mut next_peak = peaks.ahead(scope, pool, file.tensors.clone());
        file.tensors.clone().try_for_each(|index| writer.add_tensor(index, &mut next_peak))
    })?;
    writer.drain_to(0)?;
    let written = writer.output.finish()?;
    destination.announce(&written);
    Ok((written, writer.finished))
}

impl<'a> Sink<'a> for Writer<'_, 'a> {
    fn chunk_weights(&self) -> u64 {
        self.context.chunk_weights
    }

    fn progress(&self) -> &'a Progress {
        self.context.work.progress
    }

    fn pool(&self) -> &Pool<'a> {
        self.pool
    }

    fn submit(
        &mut self,
        task: impl FnOnce(&mut dyn Lane) -> Result<Chunk> + Send + 'a,
    ) -> Result<()> {
        self.queue.push_back(Queued::Computing(self.pool.submit(task)));
        self.computing += 1;
        self.drain_to(self.context.lookahead)
    }

    fn push(&mut self, chunk: Chunk) {
        self.queue.push_back(Queued::Ready(Box::new(chunk)));
    }
}

impl<'a> Writer<'_, 'a> {
    fn add_tensor(&mut self, index: usize, peak: impl FnOnce() -> Result<f32>) -> Result<()> {
        let WriteContext { work, calibrated, .. } = self.context;
        let PlannedTensor { tensor, action, .. } = &work.plan.tensors[index];
        if !tensor.has_arrived() {
            self.drain_to(0)?;
            arrival::wait_for(tensor, work.progress)?;
        }
        match action {
            _ if calibrated.expects(index) => self.copy_calibrated(index)?,
            Action::Drop | Action::Tie => work.progress.advance(tensor.elements()),
            Action::Keep => convert::copy(self, tensor)?,
            Action::Convert(float) => convert::convert(self, tensor, *float)?,
            Action::Blocks(recipe) if recipe.carried => {
                carry::into_blocks(self, tensor, recipe.kind)?
            }
            Action::Quantize(recipe) if recipe.carried => {
                carry::into_layout(self, tensor, &recipe.layout)?
            }
            Action::Blocks(recipe) => blocks::quantize(self, tensor, recipe)?,
            Action::Quantize(recipe) => {
                let encoder = TensorEncoder::new(tensor, recipe, peak)?;
                let kept = self.peaks.take_resident(index);
                quantize(self, encoder, kept)?;
            }
        }
        self.queue.push_back(Queued::EndOfTensor);
        Ok(())
    }

    fn copy_calibrated(&mut self, index: usize) -> Result<()> {
        self.drain_to(0)?;
        for chunk in self.context.calibrated.wait_for(index)? {
            self.submit(move |_| chunk())?;
        }
        Ok(())
    }

    /// Writes chunks until at most so many are still `computing`. With 0 it empties the queue.
    fn drain_to(&mut self, computing: usize) -> Result<()> {
        while computing == 0 || self.computing > computing {
            self.context.work.progress.check()?;
            match self.queue.pop_front() {
                Some(Queued::Computing(pending)) => {
                    self.computing -= 1;
                    self.write(pending.wait()?)?;
                }
                Some(Queued::Ready(chunk)) => self.write(*chunk)?,
                Some(Queued::EndOfTensor) => self.end_tensor()?,
                None => break,
            }
        }
        Ok(())
    }

    fn write(&mut self, chunk: Chunk) -> Result<()> {
        let recipe = self.context.work.plan.tensors[self.tensor].recipe();
        for (part, bytes) in chunk.parts {
            match recipe.and_then(|recipe| self.reorder.spool_for(&recipe.layout, part)) {
                Some(spool) => _ = spool.append(&bytes)?,
                None => self.output.write(self.tensor, part, bytes)?,
            }
        }
        self.current.merge(&chunk.measured);
        self.context.work.progress.advance(chunk.elements as u64);
        Ok(())
    }

    fn end_tensor(&mut self) -> Result<()> {
        let Work { plan, progress, .. } = self.context.work;
        let planned = &plan.tensors[self.tensor];
        values::check(planned, &self.current, plan.kept_by_name.as_deref())
            .map_err(|error| error.in_file(&plan.input_paths[planned.tensor.file]))?;
        if let Some(recipe) = planned.recipe() {
            self.reorder.flush(&recipe.layout, self.context.chunk_weights, |part, bytes| {
                progress.check()?;
                Ok(self.output.write(self.tensor, part, bytes)?)
            })?;
        }
        self.finished.push(std::mem::take(&mut self.current));
        self.tensor += 1;
        Ok(())
    }
}
