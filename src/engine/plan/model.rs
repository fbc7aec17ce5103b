//! Plans the running of the model: on which text, in how much memory, and with which tensors.

use std::collections::{BTreeSet, HashMap};

use safetensors::Dtype;

use super::Plan;
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::{Reason, names};
use crate::engine::chat::{Template, records};
use crate::engine::checkpoint::{Checkpoint, InputFile};
use crate::engine::model::{Model, Sequences, Tokenizer, Turns, approximated};
use crate::engine::options::{CalibrationText, Effort, MIN_LENGTH, Options, Text};
use crate::engine::recipe::{Action, Findings, PlannedTensor};
use crate::engine::spec::{ModelSpec, Place, unsupported};
use crate::engine::targets::{Request, Target};

/// Sampling needs every layer for every token, which is slow once they do not all fit the device.
const MAX_SAMPLED_PARAMETERS: u64 = 2_000_000_000;
const CALIBRATION_LENGTH: usize = 256;
const EVALUATION_LENGTH: usize = 512;

pub struct PlannedModel {
    pub original: Model,
    /// For each of the model's weights.
    pub stored: Vec<Stored>,
    pub calibration: Option<Calibrating>,
    /// The text, and the report's name for it.
    pub evaluation: Option<(Sequences, &'static str)>,
    pub memory_bytes: u64,
}

/// Where the result has a weight.
pub struct Stored {
    /// Of its tensor in the plan.
    pub index: usize,
    pub place: Place,
}

pub struct Calibrating {
    pub source: CalibrationText,
    /// `None` if the model is to write it.
    pub text: Option<Sequences>,
    /// Present if it is to write conversations too.
    pub turns: Option<Turns>,
    pub tokens: usize,
    /// Of a sequence, at most.
    pub length: usize,
    /// Otherwise the text only gives activations their scales.
    pub rounds_weights: bool,
    pub measures_activations: bool,
    /// Whether a backward pass comes first.
    pub uses_gradients: bool,
}

/// What the job asks for. Otherwise `usual`, or less for a model whose layers never look so far back.
fn sequence_length(spec: &ModelSpec, options: &Options, usual: usize) -> Result<usize> {
    if let Some(asked) = options.sequence_length.map(|asked| asked as usize) {
        let too_long =
            || invalid("sequence_length", format!("this model takes at most {}", spec.max_length));
        return (asked <= spec.max_length).then_some(asked).ok_or_else(too_long);
    }
    if spec.max_length < MIN_LENGTH {
        let context = spec.max_length;
        return Err(unsupported(format!("a context of {context} tokens is too short to run")));
    }
    Ok(spec.widest_window().unwrap_or(usual).clamp(MIN_LENGTH, usual).min(spec.max_length))
}

/// The tokens to evaluate on, and the report's name for them. `files` have the tokenizer.
pub fn evaluation_text(
    spec: &ModelSpec,
    files: &[InputFile],
    options: &Options,
) -> Result<(Sequences, &'static str)> {
    let length = sequence_length(spec, options, EVALUATION_LENGTH)?;
    let own = options.evaluation_text.as_ref();
    let own =
        own.map(|Text(text)| records::plain_text("evaluation_text", text, files)).transpose()?;
    let text = Tokenizer::new(files, spec)?.for_evaluation(own.as_deref(), length)?;
    Ok((text, if own.is_some() { "own" } else { "builtin" }))
}

impl Calibrating {
    fn new(
        model: &Model,
        options: &Options,
        files: &[InputFile],
        findings: &mut Findings,
    ) -> Result<Self> {
        let tokenizer = || Tokenizer::new(files, model.spec());
        let is_small = model.parameters <= MAX_SAMPLED_PARAMETERS;
        let uses_gradients = options.effort == Effort::Best;
        let usual = if is_small || uses_gradients {
            CalibrationText::Sampled
        } else {
            CalibrationText::Builtin
        };
        let (source, wanted) =
            (options.calibration.clone().unwrap_or(usual), options.wanted_tokens());
        let length = sequence_length(model.spec(), options, CALIBRATION_LENGTH)?;
        let text = match &source {
            CalibrationText::Sampled => None,
            CalibrationText::Builtin => Some(tokenizer()?.builtin_calibration(wanted, length)?),
            CalibrationText::Own(Text(text)) => {
                let text = records::plain_text("calibration", text, files)?;
                Some(tokenizer()?.for_calibration(&text, wanted, length)?)
            }
        };
        let turns = || {
            let turns = |template| Turns::new(&template, &tokenizer()?, length);
            Template::of(files)?.map(turns).transpose()
        };
        let turns = match text.is_none().then(turns).unwrap_or(Ok(None)) {
            Err(Error::Input { message, .. }) => {
                let message = format!("the sampled text has no conversations, since {message}");
                findings.warn("no_sampled_chats", message);
                None
            }
            turns => turns?,
        };
        Ok(Self {
            tokens: text.as_ref().map_or(wanted, |text| text.tokens.len()),
            source,
            text,
            turns,
            length,
            rounds_weights: options.is_calibrated(),
            measures_activations: options.stores_activation_scales(),
            uses_gradients,
        })
    }
}

impl PlannedModel {
    /// A plan that is blocked may have no target.
    pub(super) fn new(
        request: &Request,
        target: Option<&dyn Target>,
        plan: &mut Plan,
    ) -> Result<Self> {
        let Request { checkpoint, options, recognized, .. } = request;
        let original =
            Model::new(recognized.as_ref().map_err(Error::repeat)?.clone(), &checkpoint.tensors)?;
        let files = &checkpoint.side_files;
        let calibration = (options.needs_calibration_text())
            .then(|| Calibrating::new(&original, options, files, &mut plan.findings));
        let evaluation = options.evaluate.then(|| evaluation_text(original.spec(), files, options));
        let mut planned = Self {
            calibration: calibration.transpose()?,
            evaluation: evaluation.transpose()?,
            original,
            stored: Vec::new(),
            memory_bytes: 0,
        };
        planned.memory_bytes = planned.memory_needed(options);
        planned.check_texts(&mut plan.findings, options)?;
        planned.warn_of_approximations(&mut plan.findings);
        if let Some(target) = target.filter(|_| !plan.findings.is_blocked()) {
            planned.stored = planned.find_stored(target, &plan.tensors)?;
            planned.warn_of_uncalibrated(plan);
        }
        Ok(planned)
    }

    /// The calibration, if it rounds the weights.
    pub fn rounding(&self) -> Option<&Calibrating> {
        self.calibration.as_ref().filter(|planned| planned.rounds_weights)
    }

    fn memory_needed(&self, options: &Options) -> u64 {
        let (model, calibration) = (&self.original, self.calibration.as_ref());
        let needs = [
            calibration
                .filter(|plan| plan.text.is_none())
                .map(|plan| model.sampling_bytes(plan.tokens, plan.length)),
            calibration.map(|plan| model.measuring_bytes(plan.tokens)),
            self.rounding().map(|plan| model.calibration_bytes(plan.tokens)),
            calibration.filter(|plan| plan.uses_gradients).map(|_| model.backward_bytes()),
            self.rounding().and(options.budget()).map(|_| model.probing_bytes()),
            self.evaluation
                .as_ref()
                .map(|(text, _)| model.evaluation_bytes(text.tokens.len(), text.length)),
        ];
        needs.into_iter().flatten().max().unwrap_or(0)
    }

    fn check_texts(&self, findings: &mut Findings, options: &Options) -> Result<()> {
        if let Some(Calibrating { tokens, .. }) = self.calibration
            && tokens < options.wanted_tokens() / 2
        {
            let message = format!(
                "the calibration text has only {tokens} tokens; more text, or calibration=sampled, is likely to do better"
            );
            findings.warn("short_calibration_text", message);
        }
        let Some((evaluated, _)) = &self.evaluation else { return Ok(()) };
        match self.calibration.as_ref().and_then(|calibration| calibration.text.as_ref()) {
            Some(seen) if evaluated.overlaps(seen) => Err(invalid(
                "evaluation_text",
                "calibration sees the same passages, which would flatter the result; use another text",
            )),
            _ => Ok(()),
        }
    }

    fn warn_of_approximations(&self, findings: &mut Findings) {
        let blocks = approximated(&self.original.spec().body).join(" and ");
        if self.calibration.as_ref().is_some_and(|plan| plan.uses_gradients) && !blocks.is_empty() {
            let message = format!(
                "the backward pass only approximates {blocks}, so effort=best gains less on this model than on others"
            );
            findings.warn("approximate_gradients", message);
        }
    }

    fn warn_of_uncalibrated(&self, plan: &mut Plan) {
        let weights = self.original.spec().weights.iter().zip(&self.stored).enumerate();
        let mut names = BTreeSet::new();
        for (id, (weight, stored)) in weights.filter(|_| self.rounding().is_some()) {
            let planned = &plan.tensors[stored.index];
            let is_searched = match &planned.action {
                Action::Blocks(recipe) => recipe.kind.codebook().is_some(),
                _ => planned.recipe().is_some_and(|recipe| recipe.method.search),
            };
            if weight.input.is_some() && is_searched && self.reader(id, &plan.tensors).is_none() {
                names.insert(planned.tensor.name.clone());
            }
        }
        let message = "these tensors are only searched, since the scheme's blocks straddle the experts of a stack, \
                       which format=compressed-tensors stores apart, or a codebook's vectors do not follow the inputs";
        plan.findings.warn_of("not_calibrated", message, names.into_iter().collect());
    }

    /// A format may store either of a tied pair, and leave out the other.
    fn find_stored(&self, target: &dyn Target, tensors: &[PlannedTensor]) -> Result<Vec<Stored>> {
        let is_kept = |planned: &PlannedTensor| {
            planned.is_written() || planned.reason == Some(Reason::InMetadata)
        };
        let written = tensors.iter().enumerate().filter(|(_, planned)| is_kept(planned));
        let by_name: HashMap<_, _> = written.map(|(index, p)| (&p.tensor.name, index)).collect();
        let find = |place: &Place| {
            Some(Stored { index: *by_name.get(&place.tensor)?, place: place.clone() })
        };
        let spec = self.original.spec();
        let places = Vec::from_iter((0..spec.weights.len()).map(|id| target.place(spec, id)));
        let pair = [ModelSpec::EMBEDDING, spec.head_weight()];
        let (mut stored, mut missing) = (Vec::new(), Vec::new());
        for (id, place) in places.iter().enumerate() {
            let mut partners = pair.iter().filter(|_| self.original.is_tied && pair.contains(&id));
            match find(place).or_else(|| partners.find_map(|&id| find(&places[id]))) {
                Some(found) => stored.push(found),
                None => missing.push(&spec.weights[id].name),
            }
        }
        if missing.is_empty() {
            return Ok(stored);
        }
        let missing = names::list(&missing);
        Err(Fault::MissingTensors
            .because(format!("the model cannot run without {missing}, which the rules drop")))
    }

    /// The model that the written files hold. Integers are never changed, but may be no tensors there.
    pub fn result(&self, written: &Checkpoint) -> Result<Model> {
        let integers = self.original.weights.iter().filter(|weight| weight.dtype == Dtype::I64);
        let tensors = Vec::from_iter(integers.chain(&written.tensors).cloned());
        self.original.with_weights(self.stored.iter().map(|stored| &stored.place), &tensors)
    }
}
