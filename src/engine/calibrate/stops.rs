//! Where in a layer calibration stops, and what each matrix there is to reproduce.

use crate::engine::math::{Binary, Unary};
use crate::engine::spec::{Experts, Layer, ModelSpec, Op, Step, Value};

pub enum Stop<'a> {
    Input(InputStop),
    Experts(ExpertsStop<'a>),
}

/// One stop in every pass of a layer.
pub enum Stops<'a> {
    Inputs(Vec<InputStop>),
    Experts(Vec<ExpertsStop<'a>>),
}

pub struct ExpertsStop<'a> {
    pub step: usize,
    pub mixture: &'a Experts,
    pub output: FollowedOutput,
}

/// A stop before the matrices that multiply one of the spec's inputs.
pub struct InputStop {
    pub number: usize,
    pub value: Value,
    /// The first step that reads it.
    pub step: usize,
    /// This is present if a single matrix multiplies the input.
    pub output: Option<FollowedOutput>,
}

impl InputStop {
    /// Returns the value in which the two models are compared, and the step after the one that makes it.
    pub fn compared(&self) -> (usize, Value) {
        self.output.as_ref().map_or((self.step, self.value), |output| (output.end, output.value))
    }
}

/// A matrix's product or a mixture's output, followed through the sums that it goes into.
pub struct FollowedOutput {
    pub value: Value,
    /// The step after the one that makes it.
    pub end: usize,
    /// What the product has been multiplied by on the way.
    pub factor: f32,
    /// Whether it is the residual stream, or goes into a norm of its whole row.
    pub is_normalized: bool,
}

pub fn of<'a>(spec: &ModelSpec, layer: &'a Layer) -> Vec<Stop<'a>> {
    let stop = |(step, Step { op, .. }): (usize, &'a Step)| match *op {
        Op::Experts(ref mixture) => Some(Stop::Experts(ExpertsStop {
            step,
            mixture,
            output: follow(spec, &layer.steps, step),
        })),
        Op::Linear { input: value, weight } => {
            let number = spec.weights[weight].input?;
            let weights = &spec.inputs[number].weights;
            let output = (weights.len() == 1).then(|| follow(spec, &layer.steps, step));
            (weights[0] == weight).then_some(Stop::Input(InputStop { number, value, step, output }))
        }
        _ => None,
    };
    layer.steps.iter().enumerate().filter_map(stop).collect()
}

/// Pairs up the stops of a layer's passes, which have the same ones in the same order.
pub fn abreast(passes: Vec<Vec<Stop>>) -> Vec<Stops> {
    let mut passes = Vec::from_iter(passes.into_iter().map(Vec::into_iter));
    let next = || {
        let (mut inputs, mut mixtures) = (Vec::new(), Vec::new());
        for pass in &mut passes {
            match pass.next()? {
                Stop::Input(input) => inputs.push(input),
                Stop::Experts(mixture) => mixtures.push(mixture),
            }
        }
        Some(if mixtures.is_empty() { Stops::Inputs(inputs) } else { Stops::Experts(mixtures) })
    };
    std::iter::from_fn(next).collect()
}

/// Goes on while a single step reads the value, and only scales it or adds to it. A product is never
/// followed past a matrix that is still to be calibrated. A mixture's output is, since a shared expert
/// comes between it and the residual stream.
fn follow(spec: &ModelSpec, steps: &[Step], first: usize) -> FollowedOutput {
    let value = steps[first].output;
    let mut output = FollowedOutput { value, end: first + 1, factor: 1.0, is_normalized: false };
    let is_product = matches!(steps[first].op, Op::Linear { .. });
    let is_bias = |term: Value| {
        steps.iter().any(|step| step.output.id == term.id && matches!(step.op, Op::Load(_)))
    };
    for (number, step) in steps.iter().enumerate().skip(first + 1) {
        let is_followed = |value: &Value| value.id == output.value.id;
        match step.op {
            Op::Experts(_) => break,
            Op::Linear { weight, .. } if is_product && spec.weights[weight].input.is_some() => {
                break;
            }
            _ if !step.op.inputs().iter().any(is_followed) => continue,
            _ if !step.last_uses.iter().any(is_followed) => break,
            Op::Elementwise { function: Unary::Scale(factor), other: None, .. }
                if factor != 0.0 =>
            {
                output.factor *= factor;
            }
            Op::Elementwise {
                input,
                function: Unary::Identity,
                other: Some((Binary::Add, term)),
            } if input.width == term.width => {
                output.is_normalized |= !is_bias(term);
            }
            Op::RmsNorm { input, run, .. } => {
                output.is_normalized |= run == input.width;
                break;
            }
            _ => break,
        }
        output.value = step.output;
        output.end = number + 1;
    }
    output
}
