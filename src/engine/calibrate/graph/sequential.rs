//! Runs the original graph beside the quantized one, and rounds each weight so that the second gives the
//! first's output. [`crate::engine::calibrate::sequential`] has the method.

use super::parts::PartSource;
use super::patches::Patches;
use super::stops::{Stop, Stops};
use crate::engine::base::error::{Fault, Result};
use crate::engine::calibrate::finished::FinishedTensors;
use crate::engine::calibrate::matrices::MatrixQuantizer;
use crate::engine::calibrate::regression::Regression;
use crate::engine::calibrate::rounding;
use crate::engine::calibrate::slab::Shift;
use crate::engine::inference::{Array, Interpreter, Lifetimes, Program, Values};
use crate::engine::math::{Binary, Quantizing};
use crate::engine::model::Random;
use crate::engine::plan::CalibratedMatrix;
use crate::engine::recipe::Action;
use crate::engine::targets::onnx::{Network, Ranges, Use};

/// A Hessian is summed over at most about so many rows, which are drawn from all batches alike.
const MAX_ROWS: usize = 1 << 15;
/// A wide one gets only the rows that so many multiply-adds pay for, but some for each of its columns.
const HESSIAN_WORK: usize = 1 << 35;
const MIN_ROWS_PER_COLUMN: usize = 3;
/// Rows wait until there are so many, since a product of few is slow.
const ROWS_AT_ONCE: usize = 2048;
/// Calibrating a weight counts as much progress as writing it so many times.
const WORK_PER_WEIGHT: u64 = 50;

pub struct GraphPass<'a, M: Quantizing> {
    /// The first stream sums the Hessians, and the others round.
    pub maths: &'a [M],
    pub network: &'a Network,
    pub actions: &'a [Action],
    pub ranges: &'a Ranges,
    pub stops: &'a Stops<'a>,
}

/// Some rows of the quantized model's input, of how the original's differ from those, and of how
/// the original's residual stream does.
#[derive(Default)]
struct Rows {
    inputs: Vec<f32>,
    differences: Vec<f32>,
    drift: Vec<f32>,
}

fn difference(original: &Array, quantized: &Array) -> Result<Vec<f32>> {
    Ok(original.floats()?.into_iter().zip(quantized.floats()?).map(|(a, b)| a - b).collect())
}

/// Picks `count` of so many `rows`, one at random from each of as many equal stretches.
fn pick(rows: usize, count: usize, random: &mut Random) -> Vec<usize> {
    let start = |stretch: usize| stretch * rows / count;
    (0..count).map(|it| start(it) + random.below(start(it + 1) - start(it)) as usize).collect()
}

impl<M: Quantizing> GraphPass<'_, M> {
    fn work_of(&self, matrices: &[CalibratedMatrix]) -> u64 {
        matrices
            .iter()
            .map(|it| WORK_PER_WEIGHT * self.network.weights[it.tensor].tensor.elements())
            .sum()
    }

    /// Returns what [`Self::run`] adds to the progress.
    pub fn work(&self) -> u64 {
        self.stops.matrices.iter().map(|matrices| self.work_of(matrices)).sum()
    }

    pub fn run(
        &self,
        interpreter: &mut Interpreter,
        samples: &[Values],
        finished: &FinishedTensors,
    ) -> Result<()> {
        let lifetimes = Lifetimes::new(&self.network.model);
        let rewritten = self.network.rewrite(self.actions, self.ranges)?;
        let parts = PartSource::new(self.network, self.actions, Some(finished));
        let result = Program { model: &rewritten, parts: &|index, part| parts.get(index, part) };
        let (mut original, mut quantized) = (samples.to_vec(), samples.to_vec());
        for (stop, matrices) in self.stops.stops.iter().zip(&self.stops.matrices) {
            let live = lifetimes.live_at(stop.position);
            original =
                interpreter.compute(Program::whole(&self.network.model), &original, &live)?;
            quantized = interpreter.compute(result, &quantized, &live)?;
            self.quantize(stop, matrices, [&original, &quantized], finished)?;
            interpreter.progress.advance(self.work_of(matrices));
        }
        Ok(())
    }

    fn quantize(
        &self,
        stop: &Stop,
        matrices: &[CalibratedMatrix],
        sides: [&[Values]; 2],
        finished: &FinishedTensors,
    ) -> Result<()> {
        let (math, progress) = (&self.maths[0], finished.progress);
        let [outputs, width] = stop.weight.matrix().map(|size| size as usize);
        // Comparing the inputs serves any number of matrices. One that is not tall has fewer outputs.
        let encoder =
            (matrices.len() == 1 && outputs <= width).then(|| finished.encoder(matrices[0].tensor));
        let weights =
            encoder.map(|encoder| math.load_weights(encoder?.reader(), width)).transpose()?;
        let regression = self.regress(stop, sides, weights.as_ref(), finished)?;
        let (hessian, found) = regression.finish(&stop.weight.tensor.name, true, progress)?;
        let shift = found
            .map_or(Shift::None, if weights.is_some() { Shift::Added } else { Shift::OfInputs });
        let factored = hessian.factor(false, progress)?;
        drop(hessian);
        let method = &*rounding::choose(None);
        let quantizer = MatrixQuantizer {
            math,
            streams: &self.maths[1..],
            method,
            finished,
            bounds_shifts: true,
        };
        quantizer.quantize(matrices, &factored, &shift, false).map(drop)
    }

    /// With the stop's `weights`, this regresses the errors of their outputs, and otherwise those of their inputs.
    fn regress(
        &self,
        stop: &Stop,
        [original, quantized]: [&[Values]; 2],
        weights: Option<&M::Weights>,
        finished: &FinishedTensors,
    ) -> Result<Regression<'_, M>> {
        let (math, input) = (&self.maths[0], &stop.node.inputs[0]);
        let [outputs, width] = stop.weight.matrix().map(|size| size as usize);
        let all_patches =
            quantized.iter().map(|values| patches(stop, values)).collect::<Result<Vec<_>>>()?;
        let total: usize = all_patches.iter().map(|patches| patches.rows).sum();
        let most = (HESSIAN_WORK / width.pow(2)).min(MAX_ROWS).max(MIN_ROWS_PER_COLUMN * width);
        let taken = |patches: &Patches| (patches.rows * most).div_ceil(total.max(most));
        let compared = if weights.is_some() { outputs } else { width };
        let mut regression = Regression::new(
            math,
            width,
            compared,
            all_patches.iter().map(taken).sum(),
            quantized.len(),
        )?;
        let (mut rows, mut random) = (Rows::default(), Random::default());
        for (number, patches) in all_patches.iter().enumerate() {
            finished.progress.check()?;
            let (wanted, got) = (&original[number], &quantized[number]);
            // A graph whose shapes follow its values, as a detector's do, may have drifted to others.
            let reference = |name: &str| {
                if wanted[name].kind == got[name].kind { &wanted[name] } else { &got[name] }
            };
            let (inputs, differences) =
                (got[input].floats()?, difference(reference(input), &got[input])?);
            let is_stream = |name: &&str| {
                got.get(*name)
                    .is_some_and(|it| it.is_float() && it.elements() == patches.rows * outputs)
            };
            let stream = stop.residual.filter(|_| weights.is_some()).filter(is_stream);
            let drift = stream.map(|name| difference(reference(name), &got[name])).transpose()?;
            for row in pick(patches.rows, taken(patches), &mut random) {
                patches.append(&inputs, row, &mut rows.inputs);
                patches.append(&differences, row, &mut rows.differences);
                rows.drift
                    .extend(drift.iter().flat_map(|drift| &drift[row * outputs..][..outputs]));
            }
            if rows.inputs.len() >= ROWS_AT_ONCE * width || number + 1 == quantized.len() {
                self.add(&mut regression, std::mem::take(&mut rows), weights, [outputs, width])?;
            }
        }
        Ok(regression)
    }

    fn add(
        &self,
        regression: &mut Regression<M>,
        rows: Rows,
        weights: Option<&M::Weights>,
        [outputs, width]: [usize; 2],
    ) -> Result<()> {
        let (math, count) = (&self.maths[0], rows.inputs.len() / width);
        if count == 0 {
            return Ok(());
        }
        let mut errors = math.upload(rows.differences, width)?;
        if let Some(weights) = weights {
            errors = math.matmul(&errors, weights)?;
        }
        if rows.drift.len() == count * outputs {
            errors = math.combine(errors, Binary::Add, &math.upload(rows.drift, outputs)?)?;
        }
        regression.add(&math.upload(rows.inputs, width)?, &errors, vec![1.0; count])
    }
}

fn patches(Stop { weight, node, .. }: &Stop, values: &Values) -> Result<Patches> {
    let input = values.get(&node.inputs[0]).filter(|array| array.is_float());
    let found = input.and_then(|input| match weight.has(Use::Product) {
        true => Patches::of_product(input.shape(), weight.matrix()[1] as usize),
        false => Patches::of_convolution(input.shape(), node, &weight.tensor.shape),
    });
    found.ok_or_else(|| {
        Fault::GraphFailed
            .because(format!("the input of `{}` does not suit its shape", weight.tensor.name))
    })
}
