//! Runs a stored ONNX result beside its original.

use crate::engine::base::error::{Fault, Result};
use crate::engine::containers::onnx;
use crate::engine::inference::{Divergence, Interpreter, Program, Values};
use crate::engine::io::{Destination, WrittenFile};
use crate::engine::targets::onnx::{MODEL, Network};

/// Evaluates each result that a job makes, on the two halves of the samples that are set aside.
pub struct GraphEvaluator<'a> {
    network: &'a Network,
    halves: [Vec<Values>; 2],
    /// These are the original's outputs for both halves, once they have been needed.
    expected: Option<Vec<Values>>,
}

impl<'a> GraphEvaluator<'a> {
    pub fn new(network: &'a Network, halves: [Vec<Values>; 2]) -> Self {
        Self { network, halves, expected: None }
    }

    /// Reads the `files` back, and counts two units of progress.
    pub fn evaluate(
        &mut self,
        interpreter: &mut Interpreter,
        destination: &dyn Destination,
        files: &[WrittenFile],
    ) -> Result<[Divergence; 2]> {
        let open = |path: &str| {
            files.iter().find(|file| file.path == path).map(|file| destination.open(file))
        };
        let stored = open(MODEL).expect("every result has this file")?;
        let result = onnx::read_model(&stored, &mut |path| open(path)?.ok())?;
        let (samples, outputs) = (self.halves.concat(), self.network.outputs());
        let expected = match self.expected.take() {
            Some(known) => known,
            None => interpreter.compute(Program::whole(&self.network.model), &samples, &outputs)?,
        };
        let mut expected = self.expected.insert(expected).iter().enumerate();
        interpreter.progress.advance(1);
        let mut found = [Divergence::default(), Divergence::default()];
        interpreter.run(Program::whole(&result), &samples, &outputs, |values| {
            let (number, original) = expected.next().expect("it has each batch");
            found[usize::from(number >= self.halves[0].len())].add(original, &values)
        })?;
        interpreter.progress.advance(1);
        match found[0].0.iter().find(|(_, sums)| sums.skipped > 0 && sums.compared == 0) {
            None => Ok(found),
            Some((name, _)) => Err(Fault::NonFiniteWeights.because(format!(
                "the original computes only NaN or infinity for `{name}` on the samples; repair the model or the samples"
            ))),
        }
    }
}
