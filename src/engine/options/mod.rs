//! What a job is asked to do, and the checks that need no checkpoint.

mod choices;
mod custom;
mod fields;
mod formats;
mod limits;
mod model;
mod rules;
mod runtimes;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use choices::{Activations, Effort, KvCache, Scheme};
pub use custom::{Calibration, Custom, Store};
pub use fields::{Fields, FromField, Size};
pub use formats::Format;
pub use limits::Limits;
pub use model::{CalibrationText, MIN_LENGTH, MIN_TEXT_BYTES, Text};
pub use rules::{Rule, RuleSet, Treatment};
pub use runtimes::{Card, Runtime};

use super::base::error::{Result, invalid};
use super::scheme::{Threshold, ValueType};

const MAX_GROUP_SIZE: u64 = 65_536;
const MIN_SHARD_BYTES: u64 = 1 << 20;

/// A job's options. All are optional.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Options {
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    pub scheme: Scheme,
    /// `gguf` by default for GGUF's schemes, `onnx` for an ONNX model, and otherwise `safetensors`.
    pub format: Format,
    pub effort: Effort,
    /// Weights that share a scale in the integer schemes and ternary: a multiple of 8. By default
    /// a row for `int8` and `ternary`, and otherwise the largest of 128, 64 and 32 that fits. In `mlx`
    /// it is 32, 64 or 128, and by default 64. In `onnx` it is 32 by default.
    #[schema(minimum = 8, maximum = 65536)]
    pub group_size: Option<u64>,
    /// `false` gives each group of an integer scheme a zero point. In `mlx` each has a bias, whatever
    /// this says.
    pub symmetric: bool,
    /// Lets symmetric integers under 8 bits use negative scales, which lowers their error. On by
    /// default in the `safetensors`, `compressed-tensors` and `onnx` formats.
    pub signed_scales: Option<bool>,
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<Threshold>,
    /// The parameter of `threshold`.
    #[schema(minimum = 0)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold_value: Option<f64>,
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom: Option<Custom>,
    /// Lets a release's tensors of under 8 bits keep their own type in place of the scheme's, where the
    /// format has it. On by default in a job that says nothing of its scheme or its size.
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carry_over: Option<bool>,
    /// Folds a rotation of a language model's residual stream into its weights first, which spreads
    /// their outliers. Adapters and drafters for the original no longer fit, and a tied head is untied.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rotate: bool,
    /// The first rule that matches a tensor's name decides its scheme.
    pub rules: Vec<Rule>,
    /// Refuse the job if a matrix cannot take the scheme asked for it. In `onnx`, no weight then gets
    /// more bits for the error that it causes.
    pub strict: bool,
    pub limits: Limits,
    /// Which dict of a PyTorch file holds the weights, as a dotted path. `.` takes every tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_key: Option<String>,
    /// For `compressed-tensors`. The default is `dynamic` for `fp8` and `fp8_block`, else `none`. For
    /// `onnx`, `none` quantizes only the weights, and `dynamic` leaves convolutions computing in floats.
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activations: Option<Activations>,
    /// For `compressed-tensors`: has the server cache keys and values in this type.
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_cache: Option<KvCache>,
    /// For `compressed-tensors`: the number of GPUs that the model will be split among.
    #[schema(minimum = 1, maximum = 1024)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor_parallel: Option<u64>,
    /// For `gguf`: llama.cpp's name for how the tokenizer splits text, where quantd cannot tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenizer_pre: Option<String>,
    /// What calibration runs the model on: `sampled` (text that the model writes), `builtin`, or a
    /// text of your own. The default is `sampled`, but `builtin` for an embedding model and, unless
    /// `effort=best`, for a model of over 2 billion parameters.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationText>,
    /// How many tokens calibration runs, if the text has them. The default is 131072 on a GPU or
    /// with `effort=best`, and otherwise 16384. On a CPU, `effort=auto` gives a large model fewer.
    #[schema(minimum = 256, maximum = 1048576)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration_tokens: Option<u64>,
    /// How many tokens a sequence has in calibration and in evaluation. The defaults are 256 and 512.
    /// The built-in evaluation's sequences have at most 128.
    #[schema(minimum = 16, maximum = 2048)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence_length: Option<u64>,
    /// Run the original and the result, and report how their predictions, embeddings or scores differ.
    /// A calibrated job always does.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub evaluate: bool,
    /// A text to evaluate on, in place of the built-in one. Its first 8192 tokens are used. An embedder
    /// or a reranker takes its lines for queries and documents, in turns.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evaluation_text: Option<Text>,
    /// The size that the weight files have to fit. Each tensor gets the type, among those of the
    /// scheme's family, that loses the least quality within it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_bytes: Option<u64>,
    /// Try mixes of the scheme's family, and keep the smallest that holds `limits.max_kl_divergence`,
    /// or the limits on an ONNX model's outputs.
    /// It takes about six times as long. `target_bytes` is then the largest size to try.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub smallest: bool,
    /// For every format but `burnpack` and `onnx`: cuts the result into files of about this size at
    /// most, which are hashed and written side by side. By default one input file gives one, and
    /// GGUF is one file. A sharded input is cut further, towards 32 files of 64 MiB or more.
    #[schema(minimum = 1048576)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_shard_bytes: Option<u64>,
    #[serde(skip)]
    pub unstated: Unstated,
}

/// Says which options got a default that the input may still change.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Unstated {
    pub format: bool,
    pub effort: bool,
    #[serde(default)]
    pub scheme: bool,
}

/// Two jobs with the same options are the same job, however they came by them.
impl PartialEq for Unstated {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::read(Fields::default()).expect("every option is optional")
    }
}

impl Options {
    /// Reads the options from what remains of a request, and fills in the defaults.
    pub fn from_fields(fields: Fields) -> Result<Self> {
        Self::read(fields)?.checked()
    }

    fn checked(mut self) -> Result<Self> {
        self.effort = self.resolved_effort();
        self.check_relevance()?;
        self.check_values()?;
        self.check_format()?;
        self.check_model()?;
        self.with_defaults()
    }

    /// Checks each option by itself, which can be done before all of them have arrived.
    pub fn read(mut fields: Fields) -> Result<Self> {
        let scheme = fields.take("scheme")?;
        let format = fields.take("format")?;
        let target_bytes = fields.take_size("target_bytes")?;
        let smallest = fields.take("smallest")?.unwrap_or(false);
        let fits_gguf =
            (target_bytes.is_some() || smallest) && format.is_some_and(Format::has_block_types);
        let runtime: Option<Runtime> = fields.take("runtime")?;
        let usual = if fits_gguf { Scheme::Q4KM } else { Scheme::Int8 };
        let names_scheme = scheme.is_some();
        let scheme = scheme.or(runtime.map(Runtime::usual_scheme)).unwrap_or(usual);
        let (effort, limits) = (fields.take("effort")?, fields.take("limits")?.unwrap_or_default());
        let unstated = Unstated {
            format: format.is_none() && runtime.is_none(),
            effort: effort.is_none_or(|it| it == Effort::Auto),
            scheme: !names_scheme,
        };
        let format = format.or(runtime.and_then(|runtime| runtime.format_for(scheme)));
        let options = Self {
            runtime,
            scheme,
            format: format.unwrap_or(Self::usual_format(scheme, &limits)),
            effort: effort.unwrap_or(Effort::Auto),
            group_size: fields.take("group_size")?,
            symmetric: fields.take("symmetric")?.unwrap_or(true),
            signed_scales: fields.take("signed_scales")?,
            threshold: fields.take("threshold")?,
            threshold_value: fields.take("threshold_value")?,
            custom: fields.take("custom")?,
            carry_over: fields.take("carry_over")?,
            rotate: fields.take("rotate")?.unwrap_or(false),
            rules: fields.take("rules")?.unwrap_or_default(),
            strict: fields.take("strict")?.unwrap_or(false),
            limits,
            state_key: fields.take("state_key")?,
            activations: fields.take("activations")?,
            kv_cache: fields.take("kv_cache")?,
            tensor_parallel: fields.take("tensor_parallel")?,
            tokenizer_pre: fields.take("tokenizer_pre")?,
            calibration: fields.take("calibration")?,
            calibration_tokens: fields.take("calibration_tokens")?,
            sequence_length: fields.take("sequence_length")?,
            evaluate: fields.take("evaluate")?.unwrap_or(false),
            evaluation_text: fields.take("evaluation_text")?,
            target_bytes,
            smallest,
            max_shard_bytes: fields.take_size("max_shard_bytes")?,
            unstated,
        };
        fields.refuse(&Limits::KEYS, |key| {
            format!(r#"is a limit, and so goes in `limits`, as in limits={{"{key}": ...}}"#)
        })?;
        fields.finish().map(|()| options)
    }

    pub fn uses(&self, wanted: impl Fn(Scheme) -> bool) -> bool {
        let named_by_rule =
            |rule: &Rule| matches!(rule.scheme, Treatment::Scheme(scheme) if wanted(scheme));
        wanted(self.scheme)
            || self.rules.iter().any(named_by_rule)
            || self.ladder().iter().any(|&scheme| wanted(scheme))
    }

    /// Whether a release's narrow codes keep their own type, whatever the scheme.
    pub fn carries_over(&self) -> bool {
        let shapes_scheme =
            self.group_size.is_some() || !self.symmetric || self.activations.is_some();
        let is_open = self.unstated.scheme && !shapes_scheme && self.budget().is_none();
        self.carry_over.unwrap_or(is_open)
    }

    /// Writes down that default, so that a stored job and the key of its result have it.
    pub fn settle_for_release(&mut self) {
        self.carry_over = Some(self.carries_over());
    }

    /// An option that would do nothing is a mistake, so it is refused rather than ignored.
    fn check_relevance(&self) -> Result<()> {
        use Scheme::{Custom, Ternary};
        let integers = &Scheme::INTEGERS;
        let grouped = [&integers[..], &[Ternary]].concat();
        let options: [(&str, bool, &[Scheme]); 6] = [
            ("group_size", self.group_size.is_some(), &grouped),
            ("symmetric", !self.symmetric, integers),
            ("signed_scales", self.signed_scales == Some(true), &integers[..integers.len() - 1]),
            ("threshold", self.threshold.is_some(), &[Ternary]),
            ("threshold_value", self.threshold_value.is_some(), &[Ternary]),
            ("custom", self.custom.is_some(), &[Custom]),
        ];
        for (key, given, schemes) in options {
            let names = Vec::from_iter(schemes.iter().map(Scheme::to_string)).join(", ");
            let problem = format!("applies to {names}, but the scheme is {}", self.scheme);
            refuse_if(given && !self.uses(|scheme| schemes.contains(&scheme)), key, problem)?;
        }
        Ok(())
    }

    fn check_values(&self) -> Result<()> {
        let signed = self.signed_scales == Some(true);
        if let Some(size) = self.group_size
            && (size == 0 || size > MAX_GROUP_SIZE || !size.is_multiple_of(8))
        {
            let expected = format!("a multiple of 8 from 8 to {MAX_GROUP_SIZE}");
            return Err(invalid("group_size", format!("expected {expected}, found {size}")));
        }
        let problem = "cannot be combined with symmetric=false";
        refuse_if(signed && !self.symmetric, "signed_scales", problem)?;
        let rounds_all = self.budget().is_some() || self.scheme.float().is_some();
        let problem = "cannot be combined with a scheme of floats, `target_bytes` or `smallest`";
        refuse_if(self.carry_over == Some(true) && rounds_all, "carry_over", problem)?;
        let problem = "cannot be combined with `rotate`, which changes every weight";
        refuse_if(self.carry_over == Some(true) && self.rotate, "carry_over", problem)?;
        let is_q7s = self.custom.as_ref().is_some_and(|custom| custom.value == ValueType::Q7S);
        refuse_if(is_q7s, "custom.value", "q7s is only what int8 becomes in onnx")?;
        let is_small = self.max_shard_bytes.is_some_and(|bytes| bytes < MIN_SHARD_BYTES);
        refuse_if(is_small, "max_shard_bytes", format!("expected at least {MIN_SHARD_BYTES}"))?;
        RuleSet::compile(&self.rules).map(drop)
    }

    fn with_defaults(mut self) -> Result<Self> {
        self.evaluate |= self.evaluation_text.is_some() || self.limits.max_kl_divergence.is_some();
        let can_be_signed = self.symmetric && self.uses(Scheme::is_narrow_integer);
        self.signed_scales.get_or_insert(can_be_signed && self.format.takes_signed_scales());
        if self.uses(|scheme| scheme == Scheme::Custom) {
            self.custom.get_or_insert_default();
        }
        if self.uses(|scheme| scheme == Scheme::Ternary) {
            let rule = *self.threshold.get_or_insert(Threshold::Optimal);
            self.threshold_value = threshold_parameter(rule, self.threshold_value)?;
        }
        Ok(self)
    }
}

fn refuse_if(is_wrong: bool, key: &str, problem: impl std::fmt::Display) -> Result<()> {
    if is_wrong { Err(invalid(key, problem)) } else { Ok(()) }
}

fn threshold_parameter(rule: Threshold, given: Option<f64>) -> Result<Option<f64>> {
    let refuse = |problem: &str| Err(invalid("threshold_value", problem));
    let (default, max) = match rule {
        Threshold::Optimal if given.is_none() => return Ok(None),
        Threshold::Optimal => return refuse("threshold=optimal takes none; choose another rule"),
        Threshold::AbsMax => (Some(0.7), 1.0),
        Threshold::AbsMean => (Some(0.7), 100.0),
        Threshold::Percentile => (Some(50.0), 100.0),
        Threshold::MeanStd => (Some(1.0), 100.0),
        Threshold::Manual => (None, 1e38),
    };
    match given.or(default) {
        Some(value) if (0.0..=max).contains(&value) => Ok(Some(value)),
        Some(value) => refuse(&format!("threshold={rule} takes 0 to {max:?}, found {value:?}")),
        None => refuse("threshold=manual needs it"),
    }
}
