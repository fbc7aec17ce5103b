//! How errors in a matrix's outputs add up in the model's predictions: the Fisher information `GᵀG`,
//! where `G` is the loss's gradient at those outputs, with labels drawn from the model itself.
//!
//! It only weighs errors, so a part of it serves: we keep square blocks along its diagonal. The experts
//! of a mixture all write to one output, so their last matrices share that output's information.
//!
//! A few tokens have most of a gradient's energy, and a plain sum would describe only those. So each
//! token's gradient is capped, and the sum is then scaled back up to the energy of the whole gradients.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use super::hessian::{Diagonal, Factorization};
use super::token_weights::{median, row_rms};
use crate::engine::base::Progress;
use crate::engine::base::error::{Fault, Result};
use crate::engine::io::{Source, Spool};
use crate::engine::math::{Gradients, Quantizing, Runs, Unary};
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
    energies: HashMap<WeightId, Energy>,
}

/// The sums of the squares of a weight's gradients.
#[derive(Default)]
struct Energy {
    whole: f64,
    capped: f64,
}

impl Energy {
    /// Takes the RMS of each token's gradient, and returns the factors that cap them at their median.
    fn cap(&mut self, sizes: &[f32]) -> Vec<f32> {
        // Where most tokens get no gradient, the median of all would silence the rest.
        let reached = Vec::from_iter(sizes.iter().copied().filter(|&size| size > 0.0));
        let limit = if reached.is_empty() { 0.0 } else { median(&reached) };
        for &size in sizes {
            self.whole += f64::from(size).powi(2);
            self.capped += f64::from(size.min(limit)).powi(2);
        }
        sizes.iter().map(|&size| if size > limit { limit / size } else { 1.0 }).collect()
    }

    fn restoring_factor(&self) -> f32 {
        if self.capped > 0.0 { (self.whole / self.capped) as f32 } else { 1.0 }
    }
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
        let factors = self.energies.entry(weight).or_default().cap(&row_rms(math, gradient, run)?);
        let factors = math.upload(factors, 1)?;
        for first in (0..run).step_by(FISHER_BLOCK) {
            let count = FISHER_BLOCK.min(run - first);
            let blank = || math.zeros(count, count);
            let mut sum = self.blocks.remove(&(weight, first)).map_or_else(blank, Ok)?;
            let columns = math.rearrange(gradient, Runs::Slice { run, first, count })?;
            math.add_weighted_hessian(&mut sum, &columns, &factors)?;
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
        let (blocks, shared, energies) = Default::default();
        let mut sums = Sums { runner, blocks, shared, energies };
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
            let restore = Unary::Scale(sums.energies[&weight].restoring_factor());
            let block = math.download(&math.elementwise(block, restore, None)?)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_gradients_are_capped_at_the_median_and_their_energy_is_restored() {
        let mut energy = Energy::default();
        assert_eq!(energy.cap(&[0.0; 2]), [1.0; 2]);
        assert_eq!(energy.restoring_factor(), 1.0);
        let factors = energy.cap(&[0.0, 0.0, 0.0, 0.0, 1.0, 2.0, 16.0]);
        assert_eq!(factors, [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.125]);
        assert_eq!(energy.restoring_factor(), 29.0);
    }
}
