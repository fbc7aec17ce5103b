//! Plans the running of the model: on which text, in how much memory, and with which tensors.

use std::collections::HashMap;

use serde_json::Value;

use super::{Plan, PlannedTensor};
use crate::engine::base::error::{Fault, Result, invalid};
use crate::engine::base::names;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::model::{EMBEDDING, HEAD, Model, Sequences, Settings, Tokenizer};
use crate::engine::options::{CalibrationText, Format, Options, Text};
use crate::engine::targets::gguf;

/// Sampling needs every layer for every token, which is slow once they do not all fit the device.
const MAX_SAMPLED_PARAMETERS: u64 = 2_000_000_000;

pub struct PlannedModel {
    pub original: Model,
    /// For each of the model's tensors, the plan's tensor that stores it.
    pub places: HashMap<String, usize>,
    pub calibration: Option<Calibrating>,
    /// The text, and the report's name for it.
    pub evaluation: Option<(Sequences, &'static str)>,
    pub memory_bytes: u64,
    /// The configuration, if the result has GGUF's names and order of rows.
    gguf_config: Option<Value>,
}

pub struct Calibrating {
    pub source: CalibrationText,
    /// `None` if the model is to write it.
    pub text: Option<Sequences>,
    pub tokens: usize,
}

impl Calibrating {
    fn new<'a>(
        model: &Model,
        options: &Options,
        tokenizer: impl FnOnce() -> Result<Tokenizer<'a>>,
    ) -> Result<Self> {
        let is_small = model.parameters <= MAX_SAMPLED_PARAMETERS;
        let usual = if is_small { CalibrationText::Sampled } else { CalibrationText::Builtin };
        let (source, wanted) =
            (options.calibration.clone().unwrap_or(usual), options.wanted_tokens());
        let text = match &source {
            CalibrationText::Sampled => None,
            CalibrationText::Builtin => Some(tokenizer()?.builtin_calibration(wanted)?),
            CalibrationText::Own(Text(text)) => Some(tokenizer()?.for_calibration(text, wanted)?),
        };
        Ok(Self { tokens: text.as_ref().map_or(wanted, |text| text.tokens.len()), source, text })
    }
}

impl PlannedModel {
    pub(super) fn new(
        original: Model,
        plan: &mut Plan,
        checkpoint: &Checkpoint,
        options: &Options,
    ) -> Result<Self> {
        let tokenizer = || Tokenizer::new(&checkpoint.side_files, &original);
        let calibration =
            options.is_calibrated().then(|| Calibrating::new(&original, options, tokenizer));
        let own_text = options.evaluation_text.as_ref().map(|Text(text)| text.as_str());
        let evaluation = options.evaluate.then(|| tokenizer()?.for_evaluation(own_text));
        let source = if own_text.is_some() { "own" } else { "builtin" };
        let mut planned = Self {
            calibration: calibration.transpose()?,
            evaluation: evaluation.transpose()?.map(|text| (text, source)),
            original,
            places: HashMap::new(),
            memory_bytes: 0,
            gguf_config: checkpoint.config.clone().filter(|_| options.format == Format::Gguf),
        };
        planned.memory_bytes = planned.memory_needed(options);
        planned.check_texts(plan, options)?;
        // A plan that is blocked may have no tensors.
        if plan.blockers.is_empty() {
            planned.places = planned.find_places(&plan.tensors)?;
        }
        Ok(planned)
    }

    fn gguf_settings(&self) -> Result<Option<Settings<'_>>> {
        self.gguf_config.as_ref().map(Settings::for_gguf).transpose()
    }

    fn memory_needed(&self, options: &Options) -> u64 {
        let (model, calibration) = (&self.original, self.calibration.as_ref());
        let needs = [
            calibration.filter(|plan| plan.text.is_none()).map(|_| model.sampling_bytes()),
            calibration.map(|plan| model.survey_bytes(plan.tokens)),
            calibration.and(options.target_bytes).map(|_| model.probing_bytes()),
            self.evaluation.as_ref().map(|(text, _)| model.evaluation_bytes(text.tokens.len())),
        ];
        needs.into_iter().flatten().max().unwrap_or(0)
    }

    fn check_texts(&self, plan: &mut Plan, options: &Options) -> Result<()> {
        if let Some(Calibrating { tokens, .. }) = self.calibration
            && tokens < options.wanted_tokens() / 2
        {
            let message = format!(
                "the calibration text has only {tokens} tokens; more text, or calibration=sampled, is likely to do better"
            );
            plan.warn("short_calibration_text", message);
        }
        let Some((evaluated, _)) = &self.evaluation else { return Ok(()) };
        let quantizes_inputs = |scheme| options.quantizes_activations(scheme);
        if options.format == Format::CompressedTensors && options.uses(quantizes_inputs) {
            let message = "model_quality is of the weights alone; a server that also quantizes the activations does somewhat more damage";
            plan.warn("activations_not_evaluated", message);
        }
        match self.calibration.as_ref().and_then(|calibration| calibration.text.as_ref()) {
            Some(seen) if evaluated.overlaps(seen) => Err(invalid(
                "evaluation_text",
                "calibration sees the same passages, which would flatter the result; use another text",
            )),
            _ => Ok(()),
        }
    }

    fn find_places(&self, tensors: &[PlannedTensor]) -> Result<HashMap<String, usize>> {
        let written = tensors.iter().enumerate().filter(|(_, planned)| planned.is_written());
        let by_name: HashMap<_, _> =
            written.map(|(index, p)| (p.tensor.name.as_str(), index)).collect();
        let settings = self.gguf_settings()?;
        let find = |name: &str| match &settings {
            Some(settings) => by_name.get(settings.place_of(name)?.0.as_str()),
            None => by_name.get(name),
        };
        let (mut places, mut missing) = (HashMap::new(), Vec::new());
        for name in self.original.tensors.keys() {
            let is_shared = self.original.is_tied && [EMBEDDING, HEAD].contains(&name.as_str());
            match find(name).or(find(EMBEDDING).or(find(HEAD)).filter(|_| is_shared)) {
                Some(&index) => drop(places.insert(name.clone(), index)),
                None => missing.push(name),
            }
        }
        if missing.is_empty() {
            return Ok(places);
        }
        missing.sort();
        let missing = names::list(&missing);
        Err(Fault::MissingTensors
            .because(format!("the model cannot run without {missing}, which the rules drop")))
    }

    /// The model that the written files hold.
    pub fn result(&self, plan: &Plan, stored: Checkpoint) -> Result<Model> {
        let by_name: HashMap<_, _> = stored.tensors.iter().map(|t| (&t.name, t)).collect();
        let (mut model, settings) = (self.original.clone(), self.gguf_settings()?);
        for (name, tensor) in &mut model.tensors {
            let found = by_name.get(&plan.tensors[self.places[name]].tensor.name);
            let found = found.filter(|found| found.shape == tensor.shape).ok_or_else(|| {
                std::io::Error::other(format!("the result does not read back with `{name}`"))
            })?;
            *tensor = match &settings {
                Some(settings) => gguf::restore_rows(settings, found)?,
                None => (*found).clone(),
            };
        }
        Ok(model)
    }
}
