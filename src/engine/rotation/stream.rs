//! Finds, from a model's graph, what a rotation of the residual stream does to each weight.
//!
//! Going back from the head shows which values are summed into the stream, and so which weights write
//! it. Going forward then shows what reads them. A step that is not known to commute with the rotation
//! is refused, so a new operation cannot be rotated wrongly.

use std::collections::{HashMap, HashSet};

use super::refusal;
use crate::engine::base::error::{Error, Result};
use crate::engine::math::{Binary, Unary};
use crate::engine::spec::{Layer, ModelSpec, Op, Step, Value, WeightId};

/// How a value, or one axis of a weight, differs from the original's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Basis {
    /// A matrix that reads the stream through a norm takes over that norm's gains.
    Stream { gains: Option<WeightId> },
    /// Each head of attention's values has this width, and is rotated by itself.
    Heads { width: usize },
    /// Each channel is divided by a scale. The site is the weight of a norm, or a matrix that reads it.
    Divided { site: WeightId },
    /// The columns that read a divided value are multiplied by its scales.
    Multiplied { site: WeightId },
}

impl Basis {
    pub const STREAM: Self = Self::Stream { gains: None };

    /// An orthogonal matrix is undone by the same one on the other side, and a scale by its inverse.
    fn for_reader(self) -> Self {
        match self {
            Self::Divided { site } => Self::Multiplied { site },
            rotated => rotated,
        }
    }
}

/// This has the basis of each value that changes, by the value's id.
pub type Bases = HashMap<usize, Basis>;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Change {
    pub rows: Option<Basis>,
    /// A vector's only axis counts as its columns.
    pub columns: Option<Basis>,
    /// If the weight holds a norm's gains, this is the basis of that norm's output.
    pub normalized: Option<Basis>,
}

/// A model's steps in the order in which they run, with each expert's before its mixture.
pub struct Graph<'a> {
    pub spec: &'a ModelSpec,
    pub steps: Vec<&'a Step>,
    producers: HashMap<usize, &'a Op>,
    /// Maps the id of an expert's input to the value that its rows are taken from.
    routed: HashMap<usize, Value>,
}

fn is_linear(function: Unary) -> bool {
    matches!(function, Unary::Identity | Unary::Scale(_))
}

impl<'a> Graph<'a> {
    pub fn new(spec: &'a ModelSpec) -> Self {
        let mut graph =
            Self { spec, steps: Vec::new(), producers: HashMap::new(), routed: HashMap::new() };
        spec.body.iter().chain([&spec.head]).for_each(|layer| graph.add(layer));
        graph
    }

    fn add(&mut self, layer: &'a Layer) {
        for step in &layer.steps {
            if let Op::Experts(mixture) = &step.op {
                for expert in &mixture.experts {
                    self.routed.insert(expert.input.id, mixture.input);
                    self.add(&expert.layer);
                }
            }
            self.steps.push(step);
            self.producers.insert(step.output.id, &step.op);
        }
    }

    pub fn producer(&self, value: Value) -> Option<&'a Op> {
        self.producers.get(&value.id).copied()
    }

    /// Returns the weight that a value was loaded from.
    fn loaded(&self, value: Value) -> Option<WeightId> {
        match self.producer(value)? {
            Op::Load(weight) => Some(*weight),
            _ => None,
        }
    }

    fn name(&self, weight: WeightId) -> &str {
        &self.spec.weights[weight].name
    }

    /// Returns the ids of the stream's values, and of all the terms that are summed into them.
    fn terms(&self) -> Result<HashSet<usize>> {
        let mut last = self.spec.head_input;
        while let Some(&Op::Elementwise { input, other: None, .. }) = self.producer(last) {
            last = input;
        }
        if let Some(&Op::RmsNorm { input, .. }) = self.producer(last) {
            last = input;
        }
        let mut terms = HashSet::new();
        let mut waiting = vec![last];
        while let Some(value) = waiting.pop() {
            if terms.insert(value.id) {
                waiting.extend(self.terms_of(value)?);
            }
        }
        Ok(terms)
    }

    /// Returns the values that have to be rotated for this one to be.
    fn terms_of(&self, value: Value) -> Result<Vec<Value>> {
        let hidden = self.spec.hidden;
        let several = || refusal("this model mixes several residual streams");
        let op = self.producer(value).filter(|_| value.width == hidden).ok_or_else(several)?;
        Ok(match *op {
            Op::Embed(_) | Op::Linear { .. } | Op::Load(_) => Vec::new(),
            Op::Experts(ref mixture) => mixture.experts.iter().map(|it| it.output).collect(),
            Op::RmsNorm { input, run, gains: None, .. } if run == hidden => vec![input],
            Op::RmsNorm { gains: Some(gains), .. } => {
                let name = self.loaded(gains).map_or("a norm", |weight| self.name(weight));
                return Err(refusal(format!(
                    "`{name}` scales each channel of what goes into the residual stream, and no matrix follows that could take over these gains"
                )));
            }
            Op::Elementwise { input, function, other } if is_linear(function) => match other {
                None => vec![input],
                Some((Binary::Add, term)) if term.width == hidden => vec![input, term],
                // One factor for all of a token's channels commutes with the rotation.
                Some((Binary::Multiply, factor)) if factor.width == 1 => vec![input],
                Some(_) => return Err(not_linear(op, "writes")),
            },
            Op::Rearrange { input, .. } if input.width > hidden => return Err(several()),
            _ => return Err(not_linear(op, "writes")),
        })
    }

    /// Rotates the stream, and all that is made of it without a matrix.
    pub fn stream_bases(&self) -> Result<Bases> {
        let terms = self.terms()?;
        let mut bases: HashMap<_, _> = terms.iter().map(|&id| (id, Basis::STREAM)).collect();
        for Step { op, output, .. } in &self.steps {
            let of = |value: &Value| self.basis(&bases, *value);
            let read = op.inputs().iter().filter_map(of).count();
            let is_term = terms.contains(&output.id);
            let basis = match *op {
                _ if read == 0 => continue,
                Op::Linear { .. } => continue,
                Op::Experts(ref mixture) if read == 1 && of(&mixture.input).is_some() => continue,
                // Such a step has made terms of all its inputs that are as wide as the stream.
                Op::Elementwise { .. } | Op::RmsNorm { .. } if is_term => continue,
                Op::Elementwise { input, function, other: None } if is_linear(function) => {
                    of(&input)
                }
                Op::RmsNorm { input, run, gains, .. }
                    if read == 1
                        && run == self.spec.hidden
                        && of(&input) == Some(Basis::STREAM) =>
                {
                    let weight = gains.map(|it| self.loaded(it).filter(|_| it.width == run));
                    (weight != Some(None)).then_some(Basis::Stream { gains: weight.flatten() })
                }
                _ => None,
            };
            bases.insert(output.id, basis.ok_or_else(|| not_linear(op, "reads"))?);
        }
        let is_rotated = |value: &Value| self.basis(&bases, *value).is_some();
        let mixes_bases = |step: &&Step| match &step.op {
            Op::Experts(mixture) if !terms.contains(&step.output.id) => {
                mixture.experts.iter().any(|expert| is_rotated(&expert.output))
            }
            _ => false,
        };
        match is_rotated(&self.spec.logits) || self.steps.iter().any(mixes_bases) {
            true => Err(refusal("this model passes the residual stream on without a linear layer")),
            false => Ok(bases),
        }
    }

    /// Takes the rotation out of the stream's `bases`, and has each norm divide its output by scales
    /// instead. The head's input is not rounded, so it stays as it is.
    pub fn scale_norms(&self, bases: Bases) -> Bases {
        let of_head = self.basis(&bases, self.spec.head_input);
        let divided = |(id, basis)| match basis {
            Basis::Stream { gains: Some(site) } if Some(basis) != of_head => {
                Some((id, Basis::Divided { site }))
            }
            _ => None,
        };
        bases.into_iter().filter_map(divided).collect()
    }

    fn basis(&self, bases: &Bases, value: Value) -> Option<Basis> {
        bases.get(&self.routed.get(&value.id).unwrap_or(&value).id).copied()
    }

    /// Returns what has to happen to each weight, at its id, for the values to have these bases.
    pub fn changes(&self, bases: &Bases) -> Result<Vec<Change>> {
        let mut changes = vec![None; self.spec.weights.len()];
        let mut record = |weight: WeightId, change: Change| {
            let agrees = *changes[weight].get_or_insert(change) == change;
            let conflict = || refusal(format!("`{}` is used in two ways", self.name(weight)));
            agrees.then_some(()).ok_or_else(conflict)
        };
        for Step { op, output, .. } in &self.steps {
            let own = self.basis(bases, *output);
            match *op {
                Op::Embed(weight) => record(weight, Change { columns: own, ..Change::default() })?,
                Op::Linear { input, weight } => {
                    let columns = self.basis(bases, input).map(Basis::for_reader);
                    record(weight, Change { rows: own, columns, normalized: None })?;
                }
                Op::LookUp { table, .. } => record(table, Change::default())?,
                _ => {}
            }
            // What happens to a small weight follows from the step that reads it.
            for input in op.inputs() {
                let Some(weight) = self.loaded(input) else { continue };
                let normalized = own.filter(|_| matches!(op, Op::RmsNorm { .. }));
                let columns = self.basis(bases, input);
                record(weight, Change { rows: None, columns, normalized })?;
            }
        }
        let known = |(weight, change): (WeightId, Option<Change>)| {
            change.ok_or_else(|| {
                refusal(format!(
                    "`{}` may read the residual stream, and belongs to a part of the model that quantd does not run",
                    self.name(weight)
                ))
            })
        };
        changes.into_iter().enumerate().map(known).collect()
    }
}

fn not_linear(op: &Op, verb: &str) -> Error {
    let what = match op {
        Op::Elementwise { .. } => "an operation on single channels",
        Op::RmsNorm { .. } => "a norm that cannot be folded",
        Op::Convolve { .. } | Op::Delay { .. } => "a convolution",
        Op::LookUp { .. } | Op::ReadRows { .. } => "a further table of embeddings",
        Op::Rearrange { .. } | Op::Join { .. } => "an operation on parts of a row",
        _ => "an operation that is no linear layer",
    };
    refusal(format!("{what} {verb} this model's residual stream"))
}
