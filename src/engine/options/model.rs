//! The options that have the model run, or that choose among schemes.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Effort, Format, FromField, Options, Scheme, refuse_if};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::{names, text};
use crate::engine::math::MAX_POSITIONS;

/// A sequence has at least this many tokens.
pub const MIN_LENGTH: usize = 16;
const TOKENS: RangeInclusive<u64> = 256..=1 << 20;
/// Anything shorter is taken for a misspelt name, or for a file's name in place of its contents.
pub const MIN_TEXT_BYTES: usize = 100;

/// A user's text, without a byte order mark and with plain line ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Text(pub String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CalibrationText {
    Sampled,
    Builtin,
    #[serde(untagged)]
    Own(Text),
}

impl CalibrationText {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Sampled => "sampled",
            Self::Builtin => "builtin",
            Self::Own(_) => "own",
        }
    }
}

impl FromField for Text {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let given = String::from_field(key, value)?;
        let text = text::normalize_line_ends(text::strip_mark(&given));
        if text.len() < MIN_TEXT_BYTES {
            let problem = format!(
                "`{text}` is too short for a text, which has at least {MIN_TEXT_BYTES} bytes; send a file as in curl -F {key}=@text.txt"
            );
            return Err(invalid(key, problem));
        }
        Ok(Self(text))
    }
}

impl FromField for CalibrationText {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let word = value.as_str().filter(|text| text.len() < MIN_TEXT_BYTES);
        match word.map(|word| (names::normalize(word), word)) {
            None => Text::from_field(key, value).map(Self::Own),
            Some((name, _)) if name == "sampled" => Ok(Self::Sampled),
            Some((name, _)) if name == "builtin" || name == "built_in" => Ok(Self::Builtin),
            Some((_, word)) => Err(invalid(
                key,
                format!(
                    "{}, or a text of at least {MIN_TEXT_BYTES} bytes, as in curl -F {key}=@text.txt",
                    names::unknown("value", word, &["sampled", "builtin"])
                ),
            )),
        }
    }
}

impl Options {
    /// With `effort=auto`, the plan may still find that the model cannot be run.
    pub fn is_calibrated(&self) -> bool {
        matches!(self.effort, Effort::Auto | Effort::Calibrated | Effort::Best)
    }

    fn can_be_calibrated(&self) -> bool {
        let has_own_rounding = |scheme| matches!(scheme, Scheme::Ternary | Scheme::Custom);
        self.uses(|scheme| scheme.float().is_none()) && !self.uses(has_own_rounding)
    }

    /// Leaves `auto` only where the model and the worker have to decide. A job that says what to
    /// calibrate on is never rounded plainly instead, unless its activations' scales need that text.
    pub(super) fn resolved_effort(&self) -> Effort {
        let has_text = self.calibration.is_some() || self.calibration_tokens.is_some();
        let is_narrow = self.uses(Scheme::is_under_8_bits) || self.budget().is_some();
        match self.effort {
            Effort::Auto if !self.can_be_calibrated() => Effort::Search,
            Effort::Auto if self.format.holds_graph() => Effort::Auto,
            Effort::Auto if has_text && (is_narrow || !self.stores_activation_scales()) => {
                Effort::Calibrated
            }
            Effort::Auto if !is_narrow => Effort::Search,
            effort => effort,
        }
    }

    /// An encoder is small, is not calibrated, and often has rows that no K type divides. So the usual
    /// GGUF scheme would save it little, and lose much.
    pub fn settle_for_encoder(&mut self) -> Result<()> {
        if self.unstated.scheme && self.scheme.is_gguf() && self.budget().is_none() {
            let effort = if self.unstated.effort { Effort::Auto } else { self.effort };
            *self = Self { scheme: Scheme::Q8_0, effort, ..self.clone() }.checked()?;
        }
        Ok(())
    }

    pub fn needs_calibration_text(&self) -> bool {
        self.is_calibrated() || self.stores_activation_scales()
    }

    pub fn runs_model(&self) -> bool {
        self.needs_calibration_text() || self.evaluate
    }

    /// Whether the job may begin during its upload. What a run of the model saves is keyed by the files'
    /// digests. A budget reads tensors on the threads that all jobs share, which must not wait for bytes.
    pub fn can_start_early(&self) -> bool {
        !self.runs_model() && self.budget().is_none()
    }

    /// The user's own texts, each with its option's name.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut String)> {
        let calibration = match &mut self.calibration {
            Some(CalibrationText::Own(Text(text))) => Some(("calibration", text)),
            _ => None,
        };
        let evaluation = self.evaluation_text.as_mut().map(|Text(text)| ("evaluation_text", text));
        calibration.into_iter().chain(evaluation)
    }

    /// Returns the size within which each tensor's type is chosen, or `None` if the scheme fixes the types.
    pub fn budget(&self) -> Option<u64> {
        self.target_bytes.or(self.smallest.then_some(u64::MAX))
    }

    /// The schemes that a budget chooses among. GGUF has its block types instead.
    pub fn ladder(&self) -> &'static [Scheme] {
        use Scheme::{Fp8, Int2, Int3, Int4, Int5, Int6, Int8, Mxfp4, Mxfp8, Nvfp4};
        match self.scheme {
            _ if self.budget().is_none() => &[],
            scheme if scheme.is_integer() && self.format == Format::Mlx => &Scheme::INTEGERS,
            Nvfp4 if self.format == Format::Mlx => &[Nvfp4, Mxfp8],
            // Few kernels take these widths, so a job gets them only if it names one.
            Int3 | Int5 | Int6 => &Scheme::INTEGERS,
            Int4 | Int8 if self.format.is_for_vllm() || self.format.holds_graph() => &[Int4, Int8],
            Int2 | Int4 | Int8 => &[Int2, Int4, Int8],
            Nvfp4 | Fp8 => &[Nvfp4, Fp8],
            Mxfp4 | Mxfp8 => &[Mxfp4, Mxfp8],
            _ => &[],
        }
    }

    pub(super) fn check_model(&self) -> Result<()> {
        if !self.needs_calibration_text() {
            let problem = "applies to effort=calibrated and best, and to scales for activations";
            refuse_if(self.calibration.is_some(), "calibration", problem)?;
            refuse_if(self.calibration_tokens.is_some(), "calibration_tokens", problem)?;
        }
        let max_divergence = self.limits.max_kl_divergence;
        if let Some(length) = self.sequence_length {
            let evaluates = self.evaluation_text.is_some() || max_divergence.is_some();
            let problem = "applies to effort=calibrated and best, and to evaluate";
            refuse_if(!self.runs_model() && !evaluates, "sequence_length", problem)?;
            let fits = (MIN_LENGTH as u64..=MAX_POSITIONS as u64).contains(&length);
            refuse_if(
                !fits,
                "sequence_length",
                format!("expected {MIN_LENGTH} to {MAX_POSITIONS}"),
            )?;
        }
        let problem = format!("{} serves the int, fp8, nvfp4, mx and GGUF schemes", self.effort);
        refuse_if(self.is_calibrated() && !self.can_be_calibrated(), "effort", problem)?;
        let is_outside = self.calibration_tokens.is_some_and(|tokens| !TOKENS.contains(&tokens));
        let problem = format!("expected {} to {}", TOKENS.start(), TOKENS.end());
        refuse_if(is_outside, "calibration_tokens", problem)?;
        let is_negative = max_divergence.is_some_and(|limit| limit < 0.0);
        refuse_if(is_negative, "limits.max_kl_divergence", "cannot be negative")?;
        let key = if self.format.holds_graph() { "max_output_error" } else { "max_kl_divergence" };
        let problem = format!(r#"needs a limit to hold, such as limits={{"{key}": 0.05}}"#);
        refuse_if(
            self.smallest && max_divergence.is_none() && !self.limits.bounds_outputs(),
            "smallest",
            problem,
        )?;
        refuse_if(
            self.budget().is_some() && self.ladder().is_empty() && !self.scheme.is_gguf(),
            if self.smallest { "smallest" } else { "target_bytes" },
            "chooses among the int schemes, nvfp4 and fp8, the mx schemes, or GGUF's types; name one of a family as the scheme",
        )
    }
}
