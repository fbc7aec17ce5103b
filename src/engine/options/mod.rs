//! What a job is asked to do, and the checks that need no checkpoint.

mod custom;
mod fields;
mod limits;
mod rules;
mod serving;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use custom::{Calibration, Custom, Store};
pub use fields::{Fields, FromField, invalid};
pub use limits::Limits;
pub use rules::{Rule, RuleSet, Target};

use super::error::Result;
use super::formats::gguf;
use super::names::{Named, named_enum};
use super::scheme::{FloatType, Threshold};

const MAX_GROUP_SIZE: u64 = 65_536;

named_enum! {
    /// What weights become. `GET /schemes` describes each.
    pub enum Scheme {
        Int8 = "int8",
        Int4 = "int4",
        Int2 = "int2",
        Ternary = "ternary",
        Fp8 = "fp8",
        Fp8Block = "fp8_block",
        Nvfp4 = "nvfp4",
        Mxfp4 = "mxfp4",
        Mxfp8 = "mxfp8",
        Custom = "custom",
        F32 = "f32",
        F16 = "f16",
        Bf16 = "bf16",
        Q8_0 = "q8_0",
        Q6K = "q6_k",
        Q5KM = "q5_k_m",
        Q5KS = "q5_k_s",
        Q5_1 = "q5_1",
        Q5_0 = "q5_0",
        Q4KM = "q4_k_m",
        Q4KS = "q4_k_s",
        Q4_1 = "q4_1",
        Q4_0 = "q4_0",
        Iq4Nl = "iq4_nl",
        Iq4Xs = "iq4_xs",
        Q3KL = "q3_k_l",
        Q3KM = "q3_k_m",
        Q3KS = "q3_k_s",
        Q2K = "q2_k",
        Q2KS = "q2_k_s",
        Tq2_0 = "tq2_0",
        Tq1_0 = "tq1_0",
        Q5K = "q5_k",
        Q4K = "q4_k",
        Q3K = "q3_k",
    }
}

impl Scheme {
    /// The type that this scheme dequantizes or casts to, if it does not quantize.
    pub fn float(self) -> Option<FloatType> {
        match self {
            Self::F32 => Some(FloatType::F32),
            Self::F16 => Some(FloatType::F16),
            Self::Bf16 => Some(FloatType::Bf16),
            _ => None,
        }
    }

    pub fn fits_compressed_tensors(self) -> bool {
        self.float().is_none() && !self.is_gguf() && !matches!(self, Self::Ternary | Self::Custom)
    }

    pub fn is_gguf(self) -> bool {
        gguf::base_type(self).is_some()
    }

    /// The formats that hold it, its default first.
    pub fn formats(self) -> Vec<Format> {
        let holds = |format: &Format| match format {
            Format::Gguf => self.is_gguf() || self.float().is_some(),
            Format::CompressedTensors => self.fits_compressed_tensors(),
            Format::Safetensors | Format::Burnpack => !self.is_gguf(),
        };
        Format::ALL.iter().copied().filter(holds).collect()
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4 | Self::Int2)
    }
}

named_enum! {
    /// The container and layout of the result.
    pub enum Format {
        /// quantd's own layout in a safetensors file, for any model.
        Safetensors = "safetensors",
        /// A Hugging Face folder that vLLM and transformers load.
        CompressedTensors = "compressed-tensors",
        /// Burn's `.bpk`.
        Burnpack = "burnpack",
        /// One file that llama.cpp and Ollama run.
        Gguf = "gguf",
    }
}

named_enum! {
    /// How hard to look for good scales.
    pub enum Effort {
        /// The format's usual rounding.
        Fast = "fast",
        /// Tries 16 scales for each block, and keeps the one with the least error.
        Search = "search",
    }
}

named_enum! {
    /// Whether a server also quantizes the inputs of each layer.
    pub enum Activations {
        /// Only the weights are quantized.
        None = "none",
        /// With scales found as it runs.
        Dynamic = "dynamic",
    }
}

/// A job's options. All are optional.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Options {
    pub scheme: Scheme,
    /// `gguf` by default for GGUF's schemes, and otherwise `safetensors`.
    pub format: Format,
    pub effort: Effort,
    /// Weights that share a scale in the integer schemes and ternary: a multiple of 8. By default
    /// a row for `int8` and `ternary`, and otherwise the largest of 128, 64 and 32 that fits.
    #[schema(minimum = 8, maximum = 65536)]
    pub group_size: Option<u64>,
    /// `false` gives each group of an integer scheme a zero point.
    pub symmetric: bool,
    /// Lets symmetric `int4` and `int2` use negative scales, which lowers their error. On by
    /// default in the `safetensors` format.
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
    /// The first rule that matches a tensor's name decides its scheme.
    pub rules: Vec<Rule>,
    /// Refuse the job if a matrix cannot take the scheme asked for it.
    pub strict: bool,
    pub limits: Limits,
    /// Which dict of a PyTorch file holds the weights, as a dotted path. `.` takes every tensor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_key: Option<String>,
    /// For `compressed-tensors`. The default is `dynamic` for `fp8` and `fp8_block`, else `none`.
    #[schema(nullable = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activations: Option<Activations>,
    /// For `compressed-tensors`: the number of GPUs that the model will be split among.
    #[schema(minimum = 1, maximum = 1024)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor_parallel: Option<u64>,
    /// For `gguf`: llama.cpp's name for how the tokenizer splits text, where quantd cannot tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenizer_pre: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            scheme: Scheme::Int8,
            format: Format::Safetensors,
            effort: Effort::Search,
            group_size: None,
            symmetric: true,
            signed_scales: None,
            threshold: None,
            threshold_value: None,
            custom: None,
            rules: Vec::new(),
            strict: false,
            limits: Limits::default(),
            state_key: None,
            activations: None,
            tensor_parallel: None,
            tokenizer_pre: None,
        }
    }
}

impl Options {
    /// Reads the options from what remains of a request, and fills in the defaults.
    pub fn from_fields(fields: Fields) -> Result<Self> {
        let options = Self::read(fields)?;
        options.check_relevance()?;
        options.check_values()?;
        options.check_gguf()?;
        options.check_serving()?;
        options.with_defaults()
    }

    /// Checks each option by itself, which can be done before all of them have arrived.
    pub fn read(mut fields: Fields) -> Result<Self> {
        let default = Self::default();
        let scheme = fields.take("scheme")?.unwrap_or(default.scheme);
        let options = Self {
            scheme,
            format: fields.take("format")?.unwrap_or(scheme.formats()[0]),
            effort: fields.take("effort")?.unwrap_or(default.effort),
            group_size: fields.take("group_size")?,
            symmetric: fields.take("symmetric")?.unwrap_or(default.symmetric),
            signed_scales: fields.take("signed_scales")?,
            threshold: fields.take("threshold")?,
            threshold_value: fields.take("threshold_value")?,
            custom: fields.take("custom")?,
            rules: fields.take("rules")?.unwrap_or_default(),
            strict: fields.take("strict")?.unwrap_or(default.strict),
            limits: fields.take("limits")?.unwrap_or_default(),
            state_key: fields.take("state_key")?,
            activations: fields.take("activations")?,
            tensor_parallel: fields.take("tensor_parallel")?,
            tokenizer_pre: fields.take("tokenizer_pre")?,
        };
        fields.finish().map(|()| options)
    }

    pub fn uses(&self, wanted: impl Fn(Scheme) -> bool) -> bool {
        let named_by_rule =
            |rule: &Rule| matches!(rule.scheme, Target::Scheme(scheme) if wanted(scheme));
        wanted(self.scheme) || self.rules.iter().any(named_by_rule)
    }

    /// An option that would do nothing is a mistake, so it is refused rather than ignored.
    fn check_relevance(&self) -> Result<()> {
        use Scheme::{Custom, Int2, Int4, Int8, Ternary};
        let options: [(&str, bool, &[Scheme]); 6] = [
            ("group_size", self.group_size.is_some(), &[Int8, Int4, Int2, Ternary]),
            ("symmetric", !self.symmetric, &[Int8, Int4, Int2]),
            ("signed_scales", self.signed_scales == Some(true), &[Int4, Int2]),
            ("threshold", self.threshold.is_some(), &[Ternary]),
            ("threshold_value", self.threshold_value.is_some(), &[Ternary]),
            ("custom", self.custom.is_some(), &[Custom]),
        ];
        for (key, given, schemes) in options {
            if given && !self.uses(|scheme| schemes.contains(&scheme)) {
                let names: Vec<_> = schemes.iter().map(Scheme::to_string).collect();
                let (names, scheme) = (names.join(", "), self.scheme);
                return Err(invalid(
                    key,
                    format!("applies to {names}, but the scheme is {scheme}"),
                ));
            }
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
        if signed && !self.symmetric {
            return Err(invalid("signed_scales", "cannot be combined with symmetric=false"));
        }
        if self.format == Format::Burnpack && (signed || !self.symmetric) {
            return Err(invalid("format", "burnpack has neither zero points nor signed scales"));
        }
        RuleSet::compile(&self.rules).map(drop)
    }

    fn with_defaults(mut self) -> Result<Self> {
        let can_be_signed =
            self.symmetric && self.uses(|s| matches!(s, Scheme::Int4 | Scheme::Int2));
        self.signed_scales.get_or_insert(can_be_signed && self.format == Format::Safetensors);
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

fn threshold_parameter(rule: Threshold, given: Option<f64>) -> Result<Option<f64>> {
    let (default, max) = match rule {
        Threshold::Optimal if given.is_none() => return Ok(None),
        Threshold::Optimal => {
            return Err(invalid(
                "threshold_value",
                "threshold=optimal takes none; choose another rule",
            ));
        }
        Threshold::AbsMax => (Some(0.7), 1.0),
        Threshold::AbsMean => (Some(0.7), 100.0),
        Threshold::Percentile => (Some(50.0), 100.0),
        Threshold::MeanStd => (Some(1.0), 100.0),
        Threshold::Manual => (None, 1e38),
    };
    match given.or(default) {
        Some(value) if (0.0..=max).contains(&value) => Ok(Some(value)),
        Some(value) => Err(invalid(
            "threshold_value",
            format!("threshold={rule} takes 0 to {max:?}, found {value:?}"),
        )),
        None => Err(invalid("threshold_value", "threshold=manual needs it")),
    }
}
