//! How errors in a matrix's outputs add up in the model's predictions: the Fisher information `GᵀG`,
//! where `G` is the loss's gradient at those outputs, with labels drawn from the model itself.
//!
//! It only weighs errors, so a part of it serves: we keep square blocks along its diagonal. The experts
//! of a mixture all write to one output, so their last matrices share that output's information.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use super::hessian::{Diagonal, Factorization};
use crate::engine::base::Progress;
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::{Source, Spool};
use crate::engine::math::{Gradients, Quantizing, Runs};
use crate::engine::model::{
    Backward, Batch, FISHER_BLOCK, Random, Runner, Sequences, ValueGradients, Visited,
    activation_peaks, backward_tokens,
};
use crate::engine::spec::{Expert, WeightId};

/// The backward pass takes about as long as running the text so many times.
pub const RUNS: usize = 4;
/// See [`Diagonal::damped`].
const DAMPING: f32 = 0.075;

pub struct Fisher {
    spool: Spool,
    /// For each block of [`FISHER_BLOCK`] rows of a weight, where it lies in the spool.
    blocks: BTreeMap<WeightId, Vec<Range<u64>>>,
}

/// The blocks so far, on the device.
struct Sums<'a, M: Gradients> {
    runner: &'a Runner<'a, M>,
    /// The keys have a weight and the block's first row.
    blocks: BTreeMap<(WeightId, usize), M::Matrix>,
    /// Maps each expert's last matrix to the first expert's, under which their sums are kept.
    shared: HashMap<WeightId, WeightId>,
}

fn last_matrix(expert: &Expert) -> WeightId {
    expert.layer.matrices().last().expect("an expert has matrices")
}

impl<M: Gradients> Sums<'_, M> {
    fn visit(&mut self, visited: Visited<M::Matrix>) -> Result<()> {
        match visited {
            Visited::Mixture { mixture, gradient } => {
                let first = last_matrix(&mixture.experts[0]);
                self.shared.extend(mixture.experts.iter().map(|it| (last_matrix(it), first)));
                self.add(first, gradient)
            }
            Visited::Product { shares: &[(weight, _)], gradient, .. }
                if self.runner.model.has_own_fisher(weight) =>
            {
                self.add(weight, gradient)
            }
            Visited::Product { .. } => Ok(()),
        }
    }

    fn add(&mut self, weight: WeightId, gradient: &M::Matrix) -> Result<()> {
        let math = self.runner.math;
        let run = self.runner.model.spec().weights[weight].shape[0] as usize;
        for first in (0..run).step_by(FISHER_BLOCK) {
            let count = FISHER_BLOCK.min(run - first);
            let blank = || math.zeros(count, count);
            let mut sum = self.blocks.remove(&(weight, first)).map_or_else(blank, Ok)?;
            let columns = math.rearrange(gradient, Runs::Slice { run, first, count })?;
            math.add_hessian(&mut sum, &columns)?;
            self.blocks.insert((weight, first), sum);
        }
        Ok(())
    }

    /// Takes some batches forward, and their gradients back as far as the body's `first_layer`.
    fn add_batches(
        &mut self,
        backward: &Backward<M>,
        mut batches: Vec<Batch<M::Matrix>>,
        first_layer: usize,
        random: &mut Random,
    ) -> Result<()> {
        let (runner, math, spec) = (self.runner, self.runner.math, self.runner.model.spec());
        let mut tapes = batches.clone();
        for layer in &spec.body {
            backward.record(&runner.load_whole(layer)?, &mut batches, &mut tapes)?;
            runner.count(layer, Batch::rows(&tapes));
        }
        let head = runner.load(&spec.head)?;
        let mut gradients = Vec::new();
        for tape in &tapes {
            let values = backward.replay(&head, tape)?;
            let logits = values.get(spec.logits);
            let draws = Vec::from_iter(tape.tokens.iter().map(|_| random.uniform()));
            let gradient = math.loss_gradient(logits, &math.sample(logits, &draws)?)?;
            let mut pending = ValueGradients::from([(spec.logits.id, gradient)]);
            backward.propagate(&head, &values, &mut pending, &mut |it| self.visit(it))?;
            gradients.push(pending);
        }
        drop(head);
        for layer in spec.body[first_layer.max(1)..].iter().rev() {
            let loaded = runner.load_whole(layer)?;
            for (tape, pending) in tapes.iter().zip(&mut gradients) {
                let values = backward.replay(&loaded, tape)?;
                backward.propagate(&loaded, &values, pending, &mut |it| self.visit(it))?;
            }
            runner.count(layer, (RUNS - 1) * Batch::rows(&tapes));
        }
        Ok(())
    }
}

impl Fisher {
    /// Measures the body's layers from `first_layer` on. With more `spare_bytes`, more batches pass
    /// a layer each time that it is loaded, to the same result.
    pub fn measure<M: Gradients>(
        runner: &Runner<M>,
        text: &Sequences,
        first_layer: usize,
        spare_bytes: u64,
        scratch: &Path,
    ) -> Result<Self> {
        let (math, model) = (runner.math, runner.model);
        let backward = Backward::new(runner, text.length)?;
        let mut sums = Sums { runner, blocks: BTreeMap::new(), shared: HashMap::new() };
        let mut random = Random::FOR_LABELS;
        let batch = backward_tokens(text.tokens.len());
        // The passes of a repeated layer add to the same sums, whose order would then depend on memory.
        let at_once = match model.spec().repeated.passes {
            1 => 1 + (spare_bytes / model.tape_bytes(batch)) as usize,
            _ => 1,
        };
        for batches in Batch::of_text(text, batch).chunks(at_once) {
            sums.add_batches(&backward, batches.to_vec(), first_layer, &mut random)?;
        }
        let mut fisher = Self { spool: Spool::new(scratch), blocks: BTreeMap::new() };
        let mut last_spoiled = None;
        for ((weight, _), block) in sums.blocks {
            runner.progress.check()?;
            let block = math.download(&block)?;
            if !block.iter().fold(true, |are_finite, entry| are_finite & entry.is_finite()) {
                last_spoiled = Some(weight);
            }
            let place = fisher.spool.append(bytemuck::cast_slice(&block))?;
            fisher.blocks.entry(weight).or_default().push(place);
        }
        for (weight, first) in sums.shared {
            fisher.blocks.insert(weight, fisher.blocks[&first].clone());
        }
        let Some(weight) = last_spoiled else { return Ok(fisher) };
        // NaN in the forward pass spoils every gradient, and only that pass shows where it arose.
        activation_peaks(math, model, text, runner.progress)?;
        Err(Fault::NonFiniteWeights.because(format!(
            "the model's gradients are NaN or infinite from `{}` back; repair the checkpoint, or use effort=calibrated",
            model.spec().weights[weight].name
        )))
    }

    /// Returns `None` if no gradient reached the weight.
    pub fn block(&self, weight: WeightId, number: usize) -> Result<Option<Vec<f32>>> {
        let Some(places) = self.blocks.get(&weight) else { return Ok(None) };
        let Range { start, end } = places[number];
        let mut block = vec![0f32; (end - start) as usize / size_of::<f32>()];
        self.spool.read_at(start, bytemuck::cast_slice_mut(&mut block))?;
        Ok(Some(block))
    }

    /// The mean Fisher information of a weight's `rows`, once the rows that are rounded later have
    /// compensated for what they can. Returns `None` if no gradient reached the weight.
    pub fn mean_row_cost(
        &self,
        math: &impl Quantizing,
        weight: WeightId,
        rows: usize,
        progress: &Progress,
    ) -> Result<Option<f64>> {
        let mut total = 0.0;
        for (number, first) in (0..rows).step_by(FISHER_BLOCK).enumerate() {
            let Some(block) = self.block(weight, number)? else { return Ok(None) };
            let size = FISHER_BLOCK.min(rows - first);
            let energy: f64 = block.iter().step_by(size + 1).map(|&entry| f64::from(entry)).sum();
            let share: f32 = factor(math, block, size, progress)?.importance.iter().sum();
            total += energy * f64::from(share);
        }
        Ok((total > 0.0).then_some(total / rows as f64))
    }
}

pub fn factor<M: Quantizing>(
    math: &M,
    block: Vec<f32>,
    size: usize,
    progress: &Progress,
) -> Result<Factorization<M::Matrix>> {
    let message = "the model's gradients are NaN or infinite; repair the checkpoint";
    let not_finite = || Fault::NonFiniteWeights.because(message);
    let diagonal = Diagonal::new(block.iter().step_by(size + 1).copied().collect());
    let diagonal = diagonal.ok_or_else(not_finite)?;
    let damped = diagonal.damped(DAMPING, 0.0);
    diagonal.factor(math, &math.upload(block, size)?, &damped, progress)?.ok_or_else(not_finite)
}
