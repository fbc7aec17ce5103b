//! RoPE's settings, spelled as mlx-lm reads them.
//!
//! Most of its models read only `rope_theta` and `rope_scaling`. They pass over the `rope_parameters`
//! that transformers 5 saves, and would run with another base.

use serde_json::{Value, json};

use super::MlxConfig;
use crate::engine::base::error::Result;
use crate::engine::spec::{Rope, Scaling};

impl MlxConfig<'_> {
    pub(super) fn describe_rope(&mut self) -> Result<()> {
        self.remove(&["rope_parameters", "rope_scaling"]);
        let Some((rope, head_dim)) = self.rope(false).or(self.rope(true)) else { return Ok(()) };
        if rope.scaling != Scaling::None && !self.port.scales_rope {
            return Err(Self::ignored(self.config.spelling(&["rope_scaling", "rope_parameters"])));
        }
        if self.config.rope_settings().rope_type() == "dynamic" {
            self.warn_of_difference("the result has no dynamic RoPE, so it computes something else beyond the trained context");
        }
        self.file["rope_theta"] = json!(rope.theta);
        self.file["rope_scaling"] = self.scaling(rope, head_dim)?;
        // Half a column is added if rounding the product down would not give the count back.
        let is_exact = (rope.dims as f64 / head_dim as f64 * head_dim as f64) as usize == rope.dims;
        let share = (rope.dims as f64 + if is_exact { 0.0 } else { 0.5 }) / head_dim as f64;
        self.file["partial_rotary_factor"] = json!(share);
        Ok(())
    }

    /// Returns the entry `rope_parameters`, for the few models that read nothing else.
    pub fn rope_parameters(&mut self, slides: bool) -> Result<Value> {
        let Some((rope, head_dim)) = self.rope(slides).or(self.rope(!slides)) else {
            return Ok(json!({}));
        };
        let mut parameters = json!({
            "rope_type": "default",
            "rope_theta": rope.theta,
            "partial_rotary_factor": self.file["partial_rotary_factor"],
        });
        if let Value::Object(scaling) = self.scaling(rope, head_dim)? {
            scaling.into_iter().for_each(|(key, value)| parameters[key] = value);
        }
        Ok(parameters)
    }

    fn scaling(&mut self, rope: &Rope, head_dim: usize) -> Result<Value> {
        const CONTEXT: &str = "original_max_position_embeddings";
        let (kind, mut scaling) = match rope.scaling {
            Scaling::None => return Ok(Value::Null),
            Scaling::Linear { factor } => ("linear", json!({"factor": factor})),
            Scaling::Proportional { pairs, factor } => {
                let share = 2.0 * pairs as f64 / head_dim as f64;
                ("proportional", json!({"factor": factor, "partial_rotary_factor": share}))
            }
            Scaling::Llama3 { factor, context, low, high } => (
                "llama3",
                json!({"factor": factor, CONTEXT: context as u64, "low_freq_factor": low, "high_freq_factor": high}),
            ),
            Scaling::Yarn { factor, context, beta_fast, beta_slow, truncates, gain } => {
                let mut scaling = json!({"factor": factor, CONTEXT: context as u64, "beta_fast": beta_fast, "beta_slow": beta_slow});
                self.describe_yarn_gain(&mut scaling, factor, gain)?;
                if !truncates {
                    scaling["truncate"] = json!(false);
                    self.warn_of_difference(
                        "mlx-lm rounds the ends of YaRN's ramp, which this model does not",
                    );
                }
                ("yarn", scaling)
            }
            Scaling::LongRope { ref short, ref long, context, gain } => {
                let stretch = self.config.number("max_position_embeddings")? / context;
                if (gain - (1.0 + stretch.max(1.0).ln() / context.ln()).sqrt()).abs() > 1e-6 {
                    return Err(Self::ignored(
                        self.config.rope_settings().spelling(&["attention_factor", "factor"]),
                    ));
                }
                if short != long {
                    self.warn_of_difference(&format!(
                        "mlx-lm uses LongRoPE's long factors for every text, and the model only beyond {context} tokens"
                    ));
                }
                self.file[CONTEXT] = json!(context as u64);
                (
                    "longrope",
                    json!({CONTEXT: context as u64, "short_factor": short, "long_factor": long}),
                )
            }
        };
        scaling["type"] = json!(kind);
        scaling["rope_type"] = json!(kind);
        Ok(scaling)
    }

    /// mlx-lm has no `attention_factor`. It derives the gain from `mscale` and `mscale_all_dim`, so
    /// this solves for the `mscale` that gives `gain`.
    fn describe_yarn_gain(&self, scaling: &mut Value, factor: f64, gain: f64) -> Result<()> {
        let settings = self.config.rope_settings();
        let overall = Scaling::yarn_temperature(&settings, "mscale_all_dim")?;
        if overall.is_some() {
            scaling["mscale_all_dim"] = settings.get("mscale_all_dim").clone();
        }
        scaling["attention_factor"] = json!(gain);
        if factor > 1.0 {
            scaling["mscale"] = json!((gain * overall.unwrap_or(1.0) - 1.0) / (0.1 * factor.ln()));
        } else if gain != 1.0 {
            return Err(Self::ignored("attention_factor"));
        }
        Ok(())
    }
}
