//! Produces one output file.

use std::collections::VecDeque;
use std::sync::OnceLock;

use super::calibrate::Calibrated;
use super::pool::{Pending, Pool};
use super::reorder::Reorder;
use super::{Measured, Work, blocks, convert, quantize};
use crate::engine::error::{Error, Fault, Result};
use crate::engine::io::{Part, PieceWriter, WrittenFile};
use crate::engine::kernels::{ErrorSums, Lane};
use crate::engine::plan::{Action, OutputFile};

/// What the writers of one run have in common.
pub struct Shared<'a> {
    pub work: Work<'a>,
    pub chunk: u64,
    lookahead: usize,
    calibrated: &'a Calibrated,
    /// Each tensor's largest magnitude, once a global scale has needed it.
    pub peaks: Vec<OnceLock<f32>>,
}

impl<'a> Shared<'a> {
    pub fn new(work: Work<'a>, calibrated: &'a Calibrated, chunk: u64, lookahead: usize) -> Self {
        Self {
            work,
            chunk,
            lookahead,
            calibrated,
            peaks: vec![OnceLock::new(); work.plan.tensors.len()],
        }
    }
}

/// The next bytes of some of a tensor's parts, and what was measured while making them.
#[derive(Default)]
pub struct Chunk {
    pub parts: Vec<(Part, Vec<u8>)>,
    pub measured: Measured,
    pub elements: usize,
}

enum Step {
    Computing(Pending<Chunk>),
    Ready(Box<Chunk>),
    EndOfTensor,
}

pub struct Writer<'p, 'a> {
    pub shared: &'a Shared<'a>,
    pub pool: &'p Pool<'a>,
    steps: VecDeque<Step>,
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
    shared: &'a Shared<'a>,
    pool: &Pool<'a>,
    file: &'a OutputFile,
) -> Result<(WrittenFile, Vec<Measured>)> {
    let Work { plan, destination, scratch, progress, .. } = shared.work;
    progress.check()?;
    let mut writer = Writer {
        shared,
        pool,
        steps: VecDeque::new(),
        computing: 0,
        output: PieceWriter::create(destination, &file.path, &file.pieces, scratch)?,
        tensor: file.tensors.start,
        current: Measured::default(),
        reorder: Reorder::new(scratch),
        finished: Vec::with_capacity(file.tensors.len()),
    };
    for index in file.tensors.clone() {
        let tensor = &plan.tensors[index].tensor;
        match &plan.tensors[index].action {
            _ if shared.calibrated.has(index) => shared.calibrated.copy(&mut writer, index)?,
            Action::Drop | Action::Tie => progress.advance(tensor.elements()),
            Action::Keep => convert::copy(&mut writer, tensor)?,
            Action::Convert(float) => convert::convert(&mut writer, tensor, *float)?,
            Action::Blocks(recipe) => blocks::quantize(&mut writer, tensor, recipe)?,
            Action::Quantize(recipe) => quantize::quantize(&mut writer, index, recipe)?,
        }
        writer.steps.push_back(Step::EndOfTensor);
    }
    writer.drain_to(0)?;
    Ok((writer.output.finish()?, writer.finished))
}

impl<'a> Writer<'_, 'a> {
    pub fn submit(
        &mut self,
        task: impl FnOnce(&mut dyn Lane) -> Result<Chunk> + Send + 'a,
    ) -> Result<()> {
        self.steps.push_back(Step::Computing(self.pool.submit(task)));
        self.computing += 1;
        self.drain_to(self.shared.lookahead)
    }

    pub fn push(&mut self, chunk: Chunk) {
        self.steps.push_back(Step::Ready(Box::new(chunk)));
    }

    fn drain_to(&mut self, computing: usize) -> Result<()> {
        while computing == 0 || self.computing > computing {
            self.shared.work.progress.check()?;
            match self.steps.pop_front() {
                Some(Step::Computing(pending)) => {
                    self.computing -= 1;
                    self.write(pending.wait()?)?;
                }
                Some(Step::Ready(chunk)) => self.write(*chunk)?,
                Some(Step::EndOfTensor) => self.end_tensor()?,
                None => break,
            }
        }
        Ok(())
    }

    fn write(&mut self, chunk: Chunk) -> Result<()> {
        let recipe = self.shared.work.plan.tensors[self.tensor].recipe();
        for (part, bytes) in chunk.parts {
            match recipe.and_then(|recipe| self.reorder.spool_for(&recipe.layout, part)) {
                Some(spool) => _ = spool.append(&bytes)?,
                None => self.output.write(self.tensor, part, bytes)?,
            }
        }
        self.current.errors.merge(&chunk.measured.errors);
        self.current.scales.merge(&chunk.measured.scales);
        self.shared.work.progress.advance(chunk.elements as u64);
        Ok(())
    }

    fn end_tensor(&mut self) -> Result<()> {
        let Work { plan, progress, .. } = self.shared.work;
        let planned = &plan.tensors[self.tensor];
        if let Some(error) = self.bad_values(&self.current.errors) {
            return Err(error.in_file(&plan.input_paths[planned.tensor.file]));
        }
        if let Some(recipe) = planned.recipe() {
            self.reorder.flush(&recipe.layout, self.shared.chunk, |part, bytes| {
                progress.check()?;
                Ok(self.output.write(self.tensor, part, bytes)?)
            })?;
        }
        self.finished.push(std::mem::take(&mut self.current));
        self.tensor += 1;
        Ok(())
    }

    /// A cast passes NaN and infinity on, as masks need. Nothing else may meet or make them.
    fn bad_values(&self, errors: &ErrorSums) -> Option<Error> {
        let planned = &self.shared.work.plan.tensors[self.tensor];
        let (name, scheme) = (&planned.tensor.name, planned.action.scheme_name()?);
        if errors.overflowed > 0 {
            return Some(Fault::ValueOverflow.because(format!(
                "tensor `{name}` has {} values too large for {scheme}; give it a wider scheme or a `keep` rule",
                errors.overflowed
            )));
        }
        let is_cast = !planned.is_quantized() && !planned.tensor.is_quantized();
        (errors.non_finite > 0 && !is_cast).then(|| {
            Fault::NonFiniteWeights.because(format!(
                "tensor `{name}` has {} values that are NaN or infinite; repair the checkpoint, or give the tensor a `keep` rule",
                errors.non_finite
            ))
        })
    }
}
