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
            self.end_context(
                self.context(),
                "it has no dynamic RoPE to go beyond the trained length",
            );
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
                    self.warn(
                        "computed_differently",
                        "MLX rounds the ends of YaRN's ramp, which this model does not",
                    );
                }
                ("yarn", scaling)
            }
            // mlx-lm uses the long factors at every length, and the model only beyond `context`.
            Scaling::LongRope { ref short, ref long, context, gain } => {
                if short != long && (context as u64) < self.context() {
                    let cause = "mlx-lm cannot switch to LongRoPE's long factors there; to use those \
                                 at every length, set the input's `short_factor` to its `long_factor`";
                    self.end_context(context as u64, cause);
                }
                let context = self.context_for_gain(context, gain)?;
                self.file[CONTEXT] = json!(context);
                ("longrope", json!({CONTEXT: context, "short_factor": short, "long_factor": short}))
            }
        };
        scaling["type"] = json!(kind);
        scaling["rope_type"] = json!(kind);
        Ok(scaling)
    }

    /// mlx-lm derives LongRoPE's gain from the original context and the stated one. With a single set
    /// of factors the former has no other effect, so this solves for the one that gives `gain`.
    fn context_for_gain(&self, original: f64, gain: f64) -> Result<u64> {
        let stated = self.context() as f64;
        let miss = |original: f64| ((stated.ln() / original.ln()).max(1.0).sqrt() - gain).abs();
        let solved = stated.powf(gain.powi(-2)).round();
        let best = if miss(original) < 1e-6 { original } else { solved };
        // Rounding the length to a whole number may cost a part of what BF16 does.
        Self::ensure(miss(best) < 2e-3, "attention_factor").map(|()| best as u64)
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
