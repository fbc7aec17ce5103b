//! The Hessian of each linear layer's squared error: `XᵀX` of its inputs on the calibration text.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::engine::base::Progress;
use crate::engine::base::error::{Fault, Result};
use crate::engine::math::{Binary, Math, Unary};
use crate::engine::model::{BATCH_TOKENS, Batch, Observer, Route, Runner, Sequences};
use crate::engine::spec::Expert;

/// A short text shows chance ties between inputs. So each input's energy is raised by this share of
/// itself, and of the median's. The mean would not do: one input can outweigh all the others.
const DAMPING: f32 = 0.05;
/// A head that is also the embedding is read row by row too, where errors cannot cancel. This share
/// of the mean energy stands for that use.
const LOOKUP_DAMPING: f32 = 0.25;
/// An expert may get fewer tokens than its matrices have columns, which leaves its Hessians blind
/// in most directions. So it is also shown this many tokens for each column, whatever their routes.
/// Together they count as one routed token for each column, and so fade as real ones come.
const TOP_UP: usize = 2;
/// An expert with so many routed tokens for each column needs no others.
const WELL_FED: usize = 16;

/// Of one input, which one or more matrices read.
pub struct Hessian<T> {
    /// Its number in the spec.
    pub input: usize,
    pub is_representative: bool,
    first_reader: String,
    matrix: T,
    /// Its diagonal.
    energies: Vec<f32>,
    is_lookup: bool,
}

/// A damped Hessian, ready for GPTQ.
pub struct Factored<T> {
    /// The columns, from the quietest to the loudest.
    pub order: Vec<u32>,
    /// See [`Math::cholesky`].
    pub cholesky: T,
    /// The share of the input's energy that an error in each column costs, once the quieter
    /// columns have made up for what they can.
    pub importance: Vec<f32>,
    /// The same without a tied head's use as the embedding, which a budget weighs by itself.
    pub product_importance: Vec<f32>,
}

/// Sums the Hessians as the text passes.
struct Survey<'a, M: Math, F> {
    runner: &'a Runner<'a, M>,
    /// By the numbers of their inputs.
    open: BTreeMap<usize, M::Matrix>,
    visit: F,
    /// What each row of the running expert is multiplied by, and those of its current rows.
    row_scales: Vec<f32>,
    current_scales: Option<M::Matrix>,
    /// The Hessians of the layer around the running expert.
    outer: BTreeMap<usize, M::Matrix>,
    routed: Routed,
}

/// For each layer with experts, how many tokens went to each of them.
pub type Routed = BTreeMap<usize, Vec<u64>>;

/// Runs the text, and gives `visit` each Hessian. Another stream of the device may use that.
pub fn survey<M: Math>(
    runner: &Runner<M>,
    text: &Sequences,
    visit: impl FnMut(Hessian<M::Matrix>) -> Result<()>,
) -> Result<Routed> {
    let spec = runner.model.spec();
    let mut survey = Survey {
        runner,
        open: BTreeMap::new(),
        visit,
        row_scales: Vec::new(),
        current_scales: None,
        outer: BTreeMap::new(),
        routed: Routed::new(),
    };
    let mut batches = Batch::of_text(text, BATCH_TOKENS);
    for layer in &spec.body {
        runner.run(&runner.load(layer)?, &mut batches, None, &mut survey)?;
        survey.close_all()?;
        runner.count(text.tokens.len());
    }
    for batch in batches {
        survey.input(spec.last_input(), batch.get(spec.head_input))?;
    }
    survey.close_all()?;
    Ok(survey.routed)
}

impl<M: Math, F: FnMut(Hessian<M::Matrix>) -> Result<()>> Survey<'_, M, F> {
    fn close_all(&mut self) -> Result<()> {
        let Runner { math, model, .. } = self.runner;
        let spec = model.spec();
        while let Some((input, matrix)) = self.open.pop_first() {
            let reader = &spec.weights[spec.inputs[input].readers[0]];
            (self.visit)(Hessian {
                input,
                is_representative: reader.is_representative(),
                first_reader: reader.name.clone(),
                energies: math.diagonal(&matrix)?,
                matrix,
                is_lookup: model.is_tied && input == spec.last_input(),
            })?;
        }
        Ok(())
    }
}

impl<M: Math, F: FnMut(Hessian<M::Matrix>) -> Result<()>> Observer<M::Matrix> for Survey<'_, M, F> {
    fn input(&mut self, number: usize, rows: &M::Matrix) -> Result<()> {
        let Runner { math, model, .. } = self.runner;
        let width = model.spec().inputs[number].width;
        let mut sum = self.open.remove(&number).map_or_else(|| math.zeros(width, width), Ok)?;
        let scale = |scales| {
            math.elementwise(math.copy(rows)?, Unary::Identity, Some((Binary::Multiply, scales)))
        };
        let scaled = self.current_scales.as_ref().map(scale).transpose()?;
        math.add_hessian(&mut sum, scaled.as_ref().unwrap_or(rows))?;
        self.open.insert(number, sum);
        Ok(())
    }

    /// A routed token's error counts as much as the router weighs the expert's output.
    fn begin_expert(&mut self, expert: &Expert, route: &Route, tokens: usize) -> Vec<u32> {
        let weights = &self.runner.model.spec().weights;
        let matrices = || expert.layer.matrices().map(|id| &weights[id]);
        let layer = matrices().find_map(|weight| weight.layer).unwrap_or(0);
        let counts = self.routed.entry(layer).or_default();
        counts.push(route.rows.len() as u64);
        let columns = matrices().map(|weight| weight.columns()).max().unwrap_or(1);
        let more =
            if route.rows.len() < WELL_FED * columns { tokens.min(TOP_UP * columns) } else { 0 };
        let squares: f32 = route.weights.iter().map(|weight| weight * weight).sum();
        let typical = (squares / route.rows.len() as f32).sqrt().max(f32::MIN_POSITIVE);
        self.row_scales = route.weights.iter().map(|weight| weight / typical).collect();
        self.row_scales.extend(std::iter::repeat_n((TOP_UP as f32).recip().sqrt(), more));
        self.outer = std::mem::take(&mut self.open);
        // Rows go by position and then by sequence. An even step could meet only some sequences.
        let row = |number: usize| (number * tokens / more + number % (tokens / more)) as u32;
        (0..more).map(row).collect()
    }

    fn expert_rows(&mut self, rows: Range<usize>) -> Result<()> {
        self.current_scales = Some(self.runner.math.upload(self.row_scales[rows].to_vec(), 1)?);
        Ok(())
    }

    fn end_expert(&mut self) -> Result<()> {
        self.current_scales = None;
        self.close_all()?;
        self.open = std::mem::take(&mut self.outer);
        Ok(())
    }
}

impl<T> Hessian<T> {
    pub fn factor(self, math: &impl Math<Matrix = T>, progress: &Progress) -> Result<Factored<T>> {
        let Self { first_reader, matrix: hessian, energies, is_lookup, .. } = self;
        let mut order: Vec<_> = (0..energies.len() as u32).collect();
        order.sort_by(|&a, &b| energies[a as usize].total_cmp(&energies[b as usize]));
        let total = energies.iter().sum::<f32>() + 1e-10;
        let median = energies[order[order.len() / 2] as usize].max(total * 1e-9);
        let weigh = |lookup: f32| -> Result<(T, Vec<f32>)> {
            let damp = |energy: &f32| energy + DAMPING * (energy + median) + lookup;
            let damped: Vec<_> = energies.iter().map(damp).collect();
            let factor =
                total.is_finite().then(|| math.cholesky(&hessian, &order, &damped, progress));
            let factor = factor.transpose()?.flatten().ok_or_else(|| {
                Fault::NonFiniteWeights.because(format!(
                    "the model computes NaN or infinity before it reaches `{first_reader}`; repair the checkpoint"
                ))
            })?;
            let mut importance = vec![0.0; order.len()];
            for (&column, pivot) in order.iter().zip(math.diagonal(&factor)?) {
                importance[column as usize] = pivot * pivot / total;
            }
            Ok((factor, importance))
        };
        let (mut factor, mut importance) = weigh(0.0)?;
        let product_importance = importance.clone();
        if is_lookup {
            drop(factor);
            (factor, importance) = weigh(LOOKUP_DAMPING * total / order.len() as f32)?;
        }
        Ok(Factored { order, cholesky: factor, importance, product_importance })
    }
}
