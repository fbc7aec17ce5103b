//! Measures what the rounding of one weight alone does to a graph's outputs.

use super::parts::PartSource;
use crate::engine::base::error::Result;
use crate::engine::inference::{Divergence, Interpreter, Lifetimes, Program, Values};
use crate::engine::recipe::{Action, PlannedTensor};
use crate::engine::targets::onnx::{Network, Ranges};

pub struct Trials<'a, 'i> {
    interpreter: &'a mut Interpreter<'i>,
    network: &'a Network,
    ranges: &'a Ranges,
    samples: &'a [Values],
    /// These are the original's outputs.
    expected: Vec<Values>,
}

impl<'a, 'i> Trials<'a, 'i> {
    pub fn new(
        interpreter: &'a mut Interpreter<'i>,
        network: &'a Network,
        ranges: &'a Ranges,
        samples: &'a [Values],
    ) -> Result<Self> {
        let expected =
            interpreter.compute(Program::whole(&network.model), samples, &network.outputs())?;
        Ok(Self { interpreter, network, ranges, samples, expected })
    }

    /// Returns [`Divergence::loss`] for each action of each tensor, and counts each as a unit of progress.
    /// A trial runs only the part of the graph that follows its weight.
    pub fn losses(&mut self, actions: &[Vec<Action>]) -> Result<Vec<Vec<f64>>> {
        let Network { model, weights, .. } = self.network;
        let lifetimes = Lifetimes::new(model);
        let mut order =
            Vec::from_iter((0..actions.len()).filter(|&index| !actions[index].is_empty()));
        order.sort_by_key(|&index| weights[index].position);
        let (mut before, mut losses) = (self.samples.to_vec(), vec![Vec::new(); actions.len()]);
        for index in order {
            let live = lifetimes.live_at(weights[index].position);
            before = self.interpreter.compute(Program::whole(model), &before, &live)?;
            for action in &actions[index] {
                losses[index].push(self.loss(index, action, &before)?);
                self.interpreter.progress.advance(1);
            }
        }
        Ok(losses)
    }

    /// Returns the losses of all that a budget may choose.
    pub fn of_choices(&mut self, tensors: &[PlannedTensor]) -> Result<Vec<Vec<f64>>> {
        self.losses(&Vec::from_iter(tensors.iter().map(|planned| planned.choices.clone())))
    }

    fn loss(&mut self, index: usize, action: &Action, before: &[Values]) -> Result<f64> {
        if matches!(action, Action::Keep) {
            return Ok(0.0);
        }
        let mut actions = vec![Action::Keep; self.network.weights.len()];
        actions[index] = action.clone();
        let model = &self.network.rewrite(&actions, self.ranges)?;
        let parts = PartSource::new(self.network, &actions, None);
        let program = Program { model, parts: &|index, part| parts.get(index, part) };
        let divergence = Divergence::of(self.interpreter, program, before, &self.expected)?;
        Ok(divergence.loss())
    }
}
