//! Tunes the scales of the rounded model by gradient descent on its KL divergence from the original.
//!
//! Rounding sees one matrix at a time, and cannot know how the errors of several add up. Here the whole
//! model is on the device, and each scale gets a factor, which Adam moves in one pass over a text. A
//! second pass gains nothing, and neither does tuning the codes on so few tokens. The first batch is
//! held out, and the factors are dropped unless they help it.

use std::collections::HashMap;
use std::sync::Arc;

use super::finished::FinishedTensors;
use crate::engine::base::error::Result;
use crate::engine::math::{AdamStep, Gradients, TUNING_STATE};
use crate::engine::model::{
    Backward, Batch, Loaded, Runner, Sequences, ValueGradients, Visited, backward_tokens,
};
use crate::engine::plan::{CalibratedMatrix, Columns};
use crate::engine::spec::{Layer, WeightId};

/// Distilling takes about as long as running its text so many times.
pub const RUNS: usize = 5;
/// A step moves a factor by about this much, once so many steps have warmed up. The rate then falls to 0.
const RATE: f32 = 7e-4;
const WARM_UP: f32 = 4.0;

/// One of the model's weights, as it was rounded.
struct RoundedWeight<'a, M: Gradients> {
    weights: Arc<M::Weights>,
    /// This is `None` if the weight's scales are too coarse to be tuned.
    tuning: Option<Tuning<'a, M::Matrix>>,
}

struct Tuning<'a, T> {
    /// See [`Gradients::tune_scales`].
    state: T,
    matrix: &'a CalibratedMatrix,
    /// Each of the weight's rows is this row of the matrix.
    rows: Vec<u32>,
}

struct Student<'a, M: Gradients> {
    runner: &'a Runner<'a, M>,
    backward: Backward<'a, M>,
    rounded: HashMap<WeightId, RoundedWeight<'a, M>>,
    /// The body's layers and the head, with the weights as they were rounded.
    layers: Vec<Loaded<'a, M>>,
    original_head: Loaded<'a, M>,
    /// Whether a batch's values all wait for the way back. Otherwise they are computed again.
    keeps_values: bool,
}

/// Returns the factors for [`FinishedTensors::release`]. The `matrices` have to be finished.
pub fn distil<M: Gradients>(
    runner: &Runner<M>,
    text: &Sequences,
    matrices: &[Vec<CalibratedMatrix>],
    finished: &FinishedTensors,
    spare_bytes: u64,
) -> Result<HashMap<usize, Vec<f32>>> {
    let tokens = backward_tokens(text.tokens.len());
    let batches = Batch::of_text(text, tokens);
    let is_tunable = |matrix| tuned_group(runner, matrix, finished);
    let groups = matrices.iter().flatten().map(is_tunable).collect::<Result<Vec<_>>>()?;
    if batches.len() < 2 || groups.iter().all(Option::is_none) {
        runner.progress.skip(RUNS as u64 * runner.model.work(text.tokens.len()));
        return Ok(HashMap::new());
    }
    let mut wanted = batches.clone();
    runner.run_body(&mut wanted)?;
    let keeps_values = runner.model.all_values_bytes(tokens) <= spare_bytes;
    let mut student = Student::load(runner, text.length, matrices, finished, keeps_values)?;
    let before = student.divergence(&batches[0], &wanted[0])?;
    for (number, (batch, wanted)) in batches.iter().zip(&wanted).enumerate().skip(1) {
        let left = 1.0 - (number - 1) as f32 / batches.len() as f32;
        let rate = RATE * left * (number as f32 / WARM_UP).min(1.0);
        student.learn(batch, wanted, AdamStep::new(number, rate))?;
    }
    let after = student.divergence(&batches[0], &wanted[0])?;
    tracing::debug!(before, after, "distilled the scales");
    if after < before { student.factors(finished) } else { Ok(HashMap::new()) }
}

/// How many neighbours in a matrix's rows share a factor. A tied head gets none, since its scales
/// serve the embedding too.
fn tuned_group<M: Gradients>(
    runner: &Runner<M>,
    matrix: &CalibratedMatrix,
    finished: &FinishedTensors,
) -> Result<Option<usize>> {
    let is_tied = runner.model.is_tied && matrix.holds(runner.model.spec().head_weight());
    let group = finished.encoder(matrix.tensor)?.tunable_group();
    Ok(group.filter(|_| matrix.columns == Columns::Same && !is_tied))
}

impl<'a, M: Gradients> Student<'a, M> {
    fn load(
        runner: &'a Runner<'a, M>,
        length: usize,
        matrices: &'a [Vec<CalibratedMatrix>],
        finished: &FinishedTensors,
        keeps_values: bool,
    ) -> Result<Self> {
        let (math, spec) = (runner.math, runner.model.spec());
        let with_widths = spec
            .inputs
            .iter()
            .zip(matrices)
            .flat_map(|(input, matrices)| matrices.iter().map(|matrix| (matrix, input.width)));
        let mut rounded = HashMap::<_, RoundedWeight<M>>::new();
        for (matrix, width) in with_widths {
            let values = matrix.columns.by_output(finished.values(matrix)?, width);
            let whole = math.upload(values, width)?;
            let group = tuned_group(runner, matrix, finished)?;
            for (id, rows) in matrix.outputs()? {
                let weights = Arc::new(math.to_weights(math.select_rows(&whole, &rows)?)?);
                let state = group.map(|group| math.zeros(rows.len(), TUNING_STATE * width / group));
                let tuning = state.transpose()?.map(|state| Tuning { state, matrix, rows });
                rounded.insert(id, RoundedWeight { weights, tuning });
            }
        }
        let mut layers = Vec::<Loaded<M>>::new();
        for (position, layer) in spec.body.iter().chain([&spec.head]).enumerate() {
            let earlier = spec.previous_pass(position).map(|earlier| layers[earlier].clone());
            let mut known = earlier.unwrap_or_else(|| Loaded::empty(layer));
            let own =
                every_matrix(layer).filter_map(|id| Some((id, rounded.get(&id)?.weights.clone())));
            known.matrices.extend(own);
            layers.push(runner.load_with_experts(layer, Some(&known))?);
        }
        let (backward, original_head) = (Backward::new(runner, length)?, runner.load(&spec.head)?);
        Ok(Self { runner, backward, rounded, layers, original_head, keeps_values })
    }

    /// Returns one of the layers with the factors so far.
    fn tuned(&self, position: usize) -> Result<Loaded<'a, M>> {
        let mut loaded = self.layers[position].clone();
        for (id, weights) in &mut loaded.matrices {
            if let Some(tuning) = self.rounded.get(id).and_then(|it| it.tuning.as_ref()) {
                *weights = Arc::new(self.runner.math.with_tuned_scales(weights, &tuning.state)?);
            }
        }
        Ok(loaded)
    }

    /// `wanted` is the same batch, once it has passed the original's body.
    fn divergence(&self, batch: &Batch<M::Matrix>, wanted: &Batch<M::Matrix>) -> Result<f64> {
        let (runner, head) = (self.runner, self.layers.len() - 1);
        let mut batches = [batch.clone()];
        (0..head)
            .try_for_each(|position| runner.run(&self.tuned(position)?, &mut batches, None))?;
        let found = runner.logits(&self.tuned(head)?, &batches[0])?;
        let expected = runner.logits(&self.original_head, wanted)?;
        let scores = runner.math.score([&expected, &found], &batch.tokens)?;
        Ok(scores.iter().map(|score| f64::from(score.kl_divergence)).sum())
    }

    fn learn(
        &mut self,
        batch: &Batch<M::Matrix>,
        wanted: &Batch<M::Matrix>,
        step: AdamStep,
    ) -> Result<()> {
        let (runner, math, head) = (self.runner, self.runner.math, self.layers.len() - 1);
        let (mut running, mut tapes) = ([batch.clone()], [batch.clone()]);
        for position in 0..head {
            let loaded = self.tuned(position)?;
            match self.keeps_values {
                true => tapes = [self.backward.replay(&loaded, &tapes[0])?],
                false => self.backward.record(&loaded, &mut running, &mut tapes)?,
            }
        }
        let mut pending = ValueGradients::new();
        for position in (1..=head).rev() {
            let loaded = self.tuned(position)?;
            let values = self.backward.replay(&loaded, &tapes[0])?;
            if position == head {
                // The labels cancel, which leaves the difference between the two models' predictions.
                let logits = runner.model.spec().logits;
                let expected = runner.logits(&self.original_head, wanted)?;
                let expected = math.loss_gradient(&expected, &batch.tokens)?;
                let found = math.loss_gradient(values.get(logits), &batch.tokens)?;
                pending.insert(logits.id, math.subtract(&found, expected)?);
            } else {
                runner.count(loaded.layer, (RUNS - 1) * batch.tokens.len());
            }
            let visit =
                &mut |visited: Visited<M::Matrix>| tune(math, &mut self.rounded, visited, step);
            self.backward.propagate(&loaded, &values, &mut pending, visit)?;
        }
        Ok(())
    }

    /// Returns the factors of each tuned tensor, row by row.
    fn factors(&self, finished: &FinishedTensors) -> Result<HashMap<usize, Vec<f32>>> {
        let mut factors = HashMap::new();
        for Tuning { state, matrix, rows } in
            self.rounded.values().filter_map(|it| it.tuning.as_ref())
        {
            let state = self.runner.math.download(state)?;
            let groups = state.len() / rows.len() / TUNING_STATE;
            let count = finished.encoder(matrix.tensor)?.tiles.rows as usize * groups;
            let all: &mut Vec<f32> =
                factors.entry(matrix.tensor).or_insert_with(|| vec![1.0; count]);
            for (&row, state) in rows.iter().zip(state.chunks(TUNING_STATE * groups)) {
                let own = &mut all[(matrix.rows.start as usize + row as usize) * groups..];
                own.iter_mut()
                    .zip(state.chunks(TUNING_STATE))
                    .for_each(|(factor, state)| *factor += state[0]);
            }
        }
        Ok(factors)
    }
}

fn every_matrix(layer: &Layer) -> impl Iterator<Item = WeightId> {
    layer.inner().chain([layer]).flat_map(Layer::matrices)
}

fn tune<M: Gradients>(
    math: &M,
    rounded: &mut HashMap<WeightId, RoundedWeight<M>>,
    visited: Visited<M::Matrix>,
    step: AdamStep,
) -> Result<()> {
    let Visited::Product { shares, inputs, gradient } = visited else { return Ok(()) };
    if !shares.iter().any(|(id, _)| rounded.get(id).is_some_and(|it| it.tuning.is_some())) {
        return Ok(());
    }
    let rows = Vec::from_iter(shares.iter().map(|&(_, rows)| rows));
    for ((id, _), gradient) in shares.iter().zip(math.weight_gradients(gradient, inputs, &rows)?) {
        if let Some(RoundedWeight { weights, tuning: Some(tuning) }) = rounded.get_mut(id) {
            math.tune_scales(&mut tuning.state, weights, &gradient, step)?;
        }
    }
    Ok(())
}
