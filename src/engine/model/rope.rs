//! Rotary position embeddings, and the ways in which models stretch them to longer contexts.

use std::f64::consts::TAU;

use serde_json::Value;

use super::{Settings, unsupported};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;

impl Settings<'_> {
    pub fn all_rope(&self) -> &Value {
        Some(&self.config["rope_parameters"])
            .filter(|rope| rope.is_object())
            .unwrap_or(&self.config["rope_scaling"])
    }

    /// Of the layers with full attention.
    pub fn rope(&self) -> &Value {
        self.all_rope().get("full_attention").unwrap_or(self.all_rope())
    }

    pub fn rope_kind(&self) -> &str {
        self.rope()["rope_type"].as_str().or(self.rope()["type"].as_str()).unwrap_or("default")
    }

    pub fn rope_theta(&self) -> f64 {
        self.rope()["rope_theta"]
            .as_f64()
            .or(self.config["rope_theta"].as_f64())
            .unwrap_or(self.architecture.rope_theta)
    }

    /// For Llama 3's scaling, what each frequency is divided by.
    pub fn rope_factors(&self) -> Option<Vec<f32>> {
        let setting = |key: &str, default| self.rope()[key].as_f64().unwrap_or(default);
        let (factor, context) =
            (setting("factor", 8.0), setting("original_max_position_embeddings", 8192.0));
        let (low, high) = (setting("low_freq_factor", 1.0), setting("high_freq_factor", 4.0));
        let divisor = |pair: u64| {
            let turns =
                context / (TAU * self.rope_theta().powf(2.0 * pair as f64 / self.head_dim as f64));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 / ((1.0 - kept) / factor + kept)) as f32
        };
        (self.rope_kind() == "llama3").then(|| (0..self.head_dim / 2).map(divisor).collect())
    }

    /// For each position, the cosines and then the sines of the angles by which its pairs turn.
    pub fn turns(&self, positions: usize) -> Result<Vec<f32>> {
        let pairs = self.head_dim as usize / 2;
        let (divisors, gain) = match (self.rope_kind(), self.rope()["factor"].as_f64()) {
            // Within the trained context, dynamic scaling changes nothing.
            ("default" | "dynamic", _) => (vec![1.0; pairs], 1.0),
            ("linear", Some(factor)) => (vec![factor as f32; pairs], 1.0),
            ("llama3", _) => (self.rope_factors().unwrap_or_default(), 1.0),
            ("yarn", Some(factor)) => (self.yarn_divisors(factor), self.yarn_gain(factor)),
            (kind, _) => {
                let kind = excerpt(kind);
                return Err(unsupported(format!("quantd cannot run the rope scaling `{kind}`")));
            }
        };
        let frequencies: Vec<_> = (divisors.into_iter().enumerate())
            .map(|(pair, divisor)| {
                self.rope_theta().powf(-(pair as f64) / pairs as f64) / f64::from(divisor)
            })
            .collect();
        let mut turns = Vec::new();
        for position in 0..positions {
            for wave in [f64::cos, f64::sin] {
                let turn = |frequency: &f64| (gain * wave(position as f64 * frequency)) as f32;
                turns.extend(frequencies.iter().map(turn));
            }
        }
        Ok(turns)
    }

    /// Fast pairs keep their frequency, slow ones are slowed by `factor`, and a ramp lies between.
    fn yarn_divisors(&self, factor: f64) -> Vec<f32> {
        let (rope, size) = (self.rope(), self.head_dim as f64);
        let context = rope["original_max_position_embeddings"].as_f64();
        let context = context.or(self.config["max_position_embeddings"].as_f64()).unwrap_or(2048.0);
        let pair_with_turns = |key: &str, default| {
            let turns = rope[key].as_f64().unwrap_or(default);
            size * (context / (turns * TAU)).ln() / (2.0 * self.rope_theta().ln())
        };
        let (low, high) = (pair_with_turns("beta_fast", 32.0), pair_with_turns("beta_slow", 1.0));
        let (low, high) =
            if rope["truncate"] == false { (low, high) } else { (low.floor(), high.ceil()) };
        let (low, high) = (low.max(0.0), high.min(size - 1.0));
        let divisor = |pair: u64| {
            let slowed = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            (slowed / factor + 1.0 - slowed).recip() as f32
        };
        (0..self.head_dim / 2).map(divisor).collect()
    }

    fn yarn_gain(&self, factor: f64) -> f64 {
        let setting = |key: &str| self.rope()[key].as_f64().filter(|&value| value != 0.0);
        let gain = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
        let scales = setting("mscale").zip(setting("mscale_all_dim"));
        let usual = scales.map_or(gain(1.0), |(scale, overall)| gain(scale) / gain(overall));
        setting("attention_factor").unwrap_or(usual)
    }
}
