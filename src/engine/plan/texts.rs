//! Chooses the texts that a model is calibrated and evaluated on, and how much of each.

use super::{Hardware, Processor};
use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Result, invalid};
use crate::engine::chat::Template;
use crate::engine::checkpoint::{InputFile, side_files};
use crate::engine::data_set::{self, DataSetUsed, Read};
use crate::engine::model::{
    Model, PASSAGE_TOKENS, Sampling, Sequences, Tokenizer, Turns, builtin_calibration,
    builtin_evaluation, builtin_openings,
};
use crate::engine::options::{CalibrationText, Effort, MIN_LENGTH, Options, Text};
use crate::engine::recipe::Findings;
use crate::engine::spec::{ModelSpec, unsupported};

/// Sampling needs every layer for every token, which is slow once they do not all fit the device.
const MAX_SAMPLED_PARAMETERS: u64 = 2_000_000_000;
const CALIBRATION_LENGTH: usize = 256;
const EVALUATION_LENGTH: usize = 512;
/// A calibration runs many tokens on a GPU or with `effort=best`, and otherwise few.
const MANY_TOKENS: usize = 131_072;
const FEW_TOKENS: usize = 16_384;
/// On a CPU, `effort=auto` keeps the product of tokens and active weights within this.
const CPU_TOKEN_WEIGHTS: u64 = 1 << 45;
const LEAST_CPU_TOKENS: usize = 2048;
/// The check of a calibration gets one position per sequence for this many calibration tokens.
const TOKENS_PER_CHECKED_POSITION: usize = 64;
/// A model with no tokenizer samples this many sequences to be evaluated on.
const SAMPLED_SEQUENCES: usize = 64;

pub struct CalibrationPlan {
    pub source: CalibrationText,
    /// This is `None` if the model is to sample the text.
    pub text: Option<Sequences>,
    pub data_set: Option<DataSetUsed>,
    /// This is present if the model is to sample conversations too.
    pub turns: Option<Turns>,
    /// Some sampled sequences start with these tokens.
    pub openings: Vec<Vec<u32>>,
    /// So many sequences are sampled side by side. This is 1 for any other text.
    pub sampled_at_once: usize,
    /// The tokenizer puts this token before every text.
    pub prefix: Option<u32>,
    /// A user's text may have fewer `tokens` than are wanted.
    pub wanted_tokens: usize,
    pub tokens: usize,
    /// No sequence has more tokens than this.
    pub length: usize,
    /// If this is false, the text only serves to find the scales of activations.
    pub rounds_weights: bool,
    pub measures_activations: bool,
    /// Whether a backward pass comes first.
    pub uses_gradients: bool,
    /// This is present if the scales are distilled. It has the sequences that this adds to the text.
    pub distillation: Option<Sequences>,
    pub safeguards: Safeguards,
}

/// Every job has both safeguards. Tests turn them off, to show what the others achieve alone.
#[derive(Clone, Copy)]
pub struct Safeguards {
    pub weighs_tokens: bool,
    pub checks_shifts: bool,
}

pub struct EvaluationPlan {
    /// This is `None` if the model is to sample the text, for lack of a tokenizer.
    pub text: Option<Sequences>,
    /// The report's name for the text.
    pub source: &'static str,
    pub data_set: Option<DataSetUsed>,
    /// These warnings say what was left out of a data set.
    pub warnings: Vec<Warning>,
    pub tokens: usize,
    pub length: usize,
}

/// Makes a model's texts. Each use of its tokenizer starts a process, so they share what they can.
pub struct Texts<'a> {
    model: &'a Model,
    options: &'a Options,
    files: &'a [InputFile],
    tokenizer: Result<Tokenizer<'a>>,
    turns: std::cell::OnceCell<Result<Option<Turns>>>,
}

impl CalibrationPlan {
    pub fn sampling(&self) -> Sampling<'_> {
        let Self { tokens, length, prefix, .. } = *self;
        let (at_once, turns) = (self.sampled_at_once, self.turns.as_ref());
        Sampling { tokens, length, at_once, prefix, turns, openings: &self.openings }
    }

    /// Returns what the text and the measurements on it depend on, besides the input and the options.
    pub fn key(&self, device: &str) -> String {
        let Self { wanted_tokens, sampled_at_once, rounds_weights, .. } = self;
        format!(
            "{wanted_tokens} tokens on {device}, {sampled_at_once} sequences at once, rounding weights: {rounds_weights}"
        )
    }

    pub fn distilled_tokens(&self) -> Option<usize> {
        self.distillation.as_ref().map(|added| self.tokens + added.tokens.len())
    }
}

impl EvaluationPlan {
    fn on(text: Sequences, source: &'static str) -> Self {
        Self {
            tokens: text.tokens.len(),
            length: text.length,
            text: Some(text),
            source,
            data_set: None,
            warnings: Vec::new(),
        }
    }
}

/// Returns the job's `sequence_length`, or else `usual`, capped by the model's window and context.
pub(super) fn sequence_length(spec: &ModelSpec, options: &Options, usual: usize) -> Result<usize> {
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

/// Returns the default number of calibration tokens, which depends on no free memory or thread count.
fn usual_tokens(active_weights: u64, effort: Effort, processor: Processor) -> usize {
    match (effort, processor) {
        (Effort::Best, _) | (Effort::Auto | Effort::Calibrated, Processor::Gpu) => MANY_TOKENS,
        (Effort::Auto, Processor::Cpu { .. }) => {
            let affordable = (CPU_TOKEN_WEIGHTS / active_weights.max(1)).max(1);
            (1usize << affordable.ilog2()).clamp(LEAST_CPU_TOKENS, FEW_TOKENS)
        }
        _ => FEW_TOKENS,
    }
}

/// Turns a fault of the user's files into `None`.
fn unless_unusable<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Input { .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl<'a> Texts<'a> {
    pub fn new(model: &'a Model, options: &'a Options, files: &'a [InputFile]) -> Self {
        let tokenizer = Tokenizer::new(files, model.spec());
        Self { model, options, files, tokenizer, turns: Default::default() }
    }

    fn tokenizer(&self) -> Result<&Tokenizer<'a>> {
        self.tokenizer.as_ref().map_err(Error::repeat)
    }

    /// Returns the chat turns for sequences of `length` tokens, or `None` without a chat template.
    fn turns(&self, length: usize) -> Result<Option<Turns>> {
        let turns = self.turns.get_or_init(|| {
            let turns = |template| Turns::new(&template, self.tokenizer()?);
            Template::of(self.files)?.map(turns).transpose()
        });
        Ok(turns.as_ref().map_err(Error::repeat)?.as_ref().map(|turns| turns.within(length)))
    }

    fn usual_source(&self) -> CalibrationText {
        let is_small = self.model.parameters <= MAX_SAMPLED_PARAMETERS;
        // An embedding model was not trained to write, and its samples would be no language.
        let writes = side_files::find(self.files, "modules.json").is_none();
        if writes && (is_small || self.options.effort == Effort::Best) {
            CalibrationText::Sampled
        } else {
            CalibrationText::Builtin
        }
    }

    fn wanted_tokens(
        &self,
        source: &CalibrationText,
        length: usize,
        hardware: Hardware,
        findings: &mut Findings,
    ) -> usize {
        let Self { model, options, .. } = *self;
        if let Some(asked) = options.calibration_tokens {
            return asked as usize;
        }
        let usual = usual_tokens(model.active_weights(), options.effort, hardware.processor);
        let at_once = model.sampled_at_once(usual, length, 0);
        let sampling =
            (*source == CalibrationText::Sampled).then(|| model.sampling_bytes(at_once, length));
        let needed = model.calibration_bytes(usual).max(sampling.unwrap_or(0));
        if usual <= FEW_TOKENS || options.effort == Effort::Best || needed <= hardware.free_bytes {
            return usual;
        }
        let message = format!(
            "calibration runs {FEW_TOKENS} tokens, since {usual} need {} MiB of memory, and this worker has {} MiB free",
            needed.div_ceil(1 << 20),
            hardware.free_bytes >> 20
        );
        findings.warn("fewer_calibration_tokens", message);
        FEW_TOKENS
    }

    fn builtin_text(&self, wanted: usize, length: usize) -> Result<Sequences> {
        let turns = unless_unusable(self.turns(length))?.flatten();
        builtin_calibration(self.tokenizer()?, turns.as_ref(), wanted, length)
    }

    /// Distillation gains most from tokens that the rounding has not seen, so it adds as many of the
    /// built-in text. Returns `None` unless the job distils, for which the whole model has to fit.
    fn distillation(
        &self,
        source: &CalibrationText,
        tokens: usize,
        length: usize,
        hardware: Hardware,
    ) -> Result<Option<Sequences>> {
        let Self { model, options, .. } = *self;
        let wanted = tokens.min(MANY_TOKENS) / length * length;
        let fits = model.distillation_bytes(tokens + wanted) <= hardware.free_bytes;
        if options.effort != Effort::Best || !options.is_calibrated() || !fits {
            return Ok(None);
        }
        let added =
            (*source != CalibrationText::Builtin).then(|| self.builtin_text(wanted, length));
        let added = added.map(unless_unusable).transpose()?.flatten();
        Ok(Some(added.unwrap_or(Sequences { length, tokens: Vec::new() })))
    }

    pub fn calibrating(
        &self,
        hardware: Hardware,
        findings: &mut Findings,
    ) -> Result<CalibrationPlan> {
        let options = self.options;
        let source = options.calibration.clone().unwrap_or_else(|| self.usual_source());
        let length = sequence_length(self.model.spec(), options, CALIBRATION_LENGTH)?;
        let wanted = self.wanted_tokens(&source, length, hardware, findings);
        let mut data_set = None;
        let text = match &source {
            CalibrationText::Sampled => None,
            CalibrationText::Builtin => Some(self.builtin_text(wanted, length)?),
            CalibrationText::Own(Text(text)) => {
                let Read { text, used, warnings } =
                    data_set::read("calibration", text, self.files)?;
                findings.warnings.extend(warnings);
                data_set = used;
                Some(self.tokenizer()?.for_calibration(&text, wanted, length)?)
            }
        };
        let turns = if text.is_none() { self.turns(length) } else { Ok(None) };
        let turns = match turns {
            Err(Error::Input { message, .. }) => {
                let message = format!("the sampled text has no conversations, since {message}");
                findings.warn("no_sampled_chats", message);
                None
            }
            turns => turns?,
        };
        let openings = text.is_none().then(|| self.tokenizer().and_then(builtin_openings));
        let spare = match hardware.processor {
            Processor::Gpu => {
                hardware.free_bytes.saturating_sub(self.model.sampling_bytes(0, length))
            }
            Processor::Cpu { .. } => 0,
        };
        let at_once = self.model.sampled_at_once(wanted, length, spare);
        let tokens = text.as_ref().map_or(wanted, |text| text.tokens.len());
        Ok(CalibrationPlan {
            tokens,
            openings: openings.map(unless_unusable).transpose()?.flatten().unwrap_or_default(),
            sampled_at_once: if text.is_none() { at_once } else { 1 },
            distillation: self.distillation(
                &source,
                tokens,
                text.as_ref().map_or(length, |it| it.length),
                hardware,
            )?,
            wanted_tokens: wanted,
            prefix: unless_unusable(self.tokenizer().and_then(Tokenizer::prefix))?.flatten(),
            source,
            text,
            data_set,
            turns,
            length,
            rounds_weights: options.is_calibrated(),
            measures_activations: options.stores_activation_scales(),
            uses_gradients: options.effort == Effort::Best,
            safeguards: Safeguards { weighs_tokens: true, checks_shifts: true },
        })
    }

    /// Plans the evaluation that the user has asked for.
    pub fn evaluating(&self) -> Result<EvaluationPlan> {
        let length = sequence_length(self.model.spec(), self.options, EVALUATION_LENGTH)?;
        let Some(Text(text)) = &self.options.evaluation_text else {
            return self.builtin(length.min(PASSAGE_TOKENS));
        };
        let Read { text, used, warnings } = data_set::read("evaluation_text", text, self.files)?;
        let text = self.tokenizer()?.for_evaluation(&text, length)?;
        Ok(EvaluationPlan { data_set: used, warnings, ..EvaluationPlan::on(text, "own") })
    }

    /// Plans the evaluation that ends every calibration. A short calibration gets a short one.
    pub fn checking(&self, calibrating: &CalibrationPlan) -> Result<EvaluationPlan> {
        let length = (calibrating.wanted_tokens / TOKENS_PER_CHECKED_POSITION)
            .clamp(PASSAGE_TOKENS / 4, PASSAGE_TOKENS)
            .min(calibrating.length);
        let tokens = SAMPLED_SEQUENCES * length;
        let sampled = EvaluationPlan {
            text: None,
            source: "sampled",
            tokens,
            length,
            data_set: None,
            warnings: Vec::new(),
        };
        Ok(unless_unusable(self.builtin(length))?.unwrap_or(sampled))
    }

    fn builtin(&self, length: usize) -> Result<EvaluationPlan> {
        let turns = unless_unusable(self.turns(length))?.flatten();
        Ok(EvaluationPlan::on(
            builtin_evaluation(self.tokenizer()?, turns.as_ref(), length)?,
            "builtin",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_gives_a_larger_model_fewer_tokens_unless_the_job_names_its_effort() {
        let cpu = Processor::Cpu { threads: 16 };
        let sizes = [100_000_000, 1_600_000_000, 3_000_000_000, 7_000_000_000, 70_000_000_000];
        let tokens = |effort, processor| sizes.map(|size| usual_tokens(size, effort, processor));
        assert_eq!(tokens(Effort::Auto, cpu), [16_384, 16_384, 8192, 4096, 2048]);
        assert_eq!(tokens(Effort::Calibrated, cpu), [16_384; 5]);
        assert_eq!(tokens(Effort::Auto, Processor::Gpu), [131_072; 5]);
    }
}
