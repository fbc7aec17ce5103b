//! RoPE, the rotary position embedding, and the ways in which models stretch it to longer contexts.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::{Config, unsupported};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;

#[derive(Clone, PartialEq)]
pub struct Rope {
    /// RoPE rotates this many columns of each head.
    pub dims: usize,
    pub theta: f64,
    pub scaling: Scaling,
    pub growth: Option<Growth>,
}

/// Scales the queries by `1 + beta * ln(1 + floor(position / context))`.
#[derive(Clone, Copy, PartialEq)]
pub struct Growth {
    pub beta: f64,
    pub context: f64,
}

/// `context` is the length that the model was first trained on. `gain` multiplies the rotated
/// queries and keys.
#[derive(Clone, PartialEq)]
pub enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        context: f64,
        low: f64,
        high: f64,
    },
    Yarn {
        factor: f64,
        context: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncates: bool,
        gain: f64,
    },
    /// Only the first `pairs` rotate, at the frequencies that they have in the whole head.
    Proportional {
        pairs: usize,
        factor: f64,
    },
    /// Each pair has a divisor: from `long` for a sequence beyond the context, else from `short`.
    LongRope {
        short: Vec<f32>,
        long: Vec<f32>,
        context: f64,
        gain: f64,
    },
}

impl Config {
    /// Reads `rope_scaling`, or else `rope_parameters`.
    pub fn rope_settings(&self) -> Config {
        let is_set = |key: &&str| self.get(key).as_object().is_some_and(|keys| !keys.is_empty());
        let key = ["rope_scaling", "rope_parameters"].into_iter().find(is_set);
        self.rope_within(key.map_or(json!({}), |key| self.get(key).clone()), "rope_theta")
    }

    /// Reads the RoPE settings of sliding-window layers, whose default base is under `theta_key`.
    pub fn sliding_rope_settings(&self, theta_key: &str) -> Config {
        self.rope_within(self.get("rope_parameters")["sliding_attention"].clone(), theta_key)
    }

    /// Reads the RoPE settings of the full-attention layers in a model that has both kinds.
    pub fn full_rope_settings(&self) -> Config {
        let parameters = self.get("rope_parameters");
        let parts =
            [parameters.get("full_attention").unwrap_or(parameters), self.get("rope_scaling")];
        let merged = parts.into_iter().filter_map(Value::as_object).flat_map(Clone::clone);
        self.rope_within(Value::Object(merged.collect()), "rope_theta")
    }

    fn rope_within(&self, mut given: Value, theta_key: &str) -> Config {
        const CONTEXT: &str = "original_max_position_embeddings";
        if self.has(CONTEXT) && given.is_object() {
            given[CONTEXT] = self.get(CONTEXT).clone();
        }
        let defaults = json!({
            "rope_theta": if self.has(theta_key) { self.get(theta_key).clone() } else { 1e4.into() },
            "partial_rotary_factor": self.get("partial_rotary_factor"),
            "max_position_embeddings": self.get("max_position_embeddings"),
            CONTEXT: self.get("max_position_embeddings"),
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": true,
        });
        Config::new(given, defaults)
    }

    /// `self` has to hold RoPE's settings, as [`Self::rope_settings`] returns them.
    pub fn rope_type(&self) -> &str {
        self.get(self.spelling(&["rope_type", "type"])).as_str().unwrap_or("default")
    }
}

impl Rope {
    /// Refuses partial rotation, unless the scaling is `proportional`.
    pub fn read(settings: &Config, head_dim: usize) -> Result<Self> {
        if settings.rope_type() == "proportional" {
            let share = settings.optional_number("partial_rotary_factor")?.unwrap_or(1.0);
            let factor = settings.optional_number("factor")?.unwrap_or(1.0);
            let scaling =
                Scaling::Proportional { pairs: (share * head_dim as f64 / 2.0) as usize, factor };
            return Ok(Self {
                dims: head_dim,
                theta: settings.number("rope_theta")?,
                scaling,
                growth: None,
            });
        }
        settings.require("partial_rotary_factor", 1.0)?;
        Self::read_partial(settings, head_dim)
    }

    pub fn read_partial(settings: &Config, head_dim: usize) -> Result<Self> {
        let share = settings.optional_number("partial_rotary_factor")?.unwrap_or(1.0);
        let dims = (head_dim as f64 * share) as usize;
        if !(2..=head_dim).contains(&dims) || !dims.is_multiple_of(2) {
            return Err(settings.refuse("partial_rotary_factor"));
        }
        let scaling = Scaling::read(settings, dims / 2)?;
        Ok(Self { dims, theta: settings.number("rope_theta")?, scaling, growth: None })
    }

    /// Returns what each pair's frequency is divided by, in a sequence of this length.
    pub fn divisors(&self, length: usize) -> Vec<f32> {
        let dims = self.dims as f64;
        let pairs = (0..self.dims / 2).map(|pair| pair as f64);
        match self.scaling {
            Scaling::None => pairs.map(|_| 1.0).collect(),
            Scaling::Linear { factor } => pairs.map(|_| factor as f32).collect(),
            Scaling::Proportional { pairs: turning, factor } => pairs
                .map(|pair| if pair < turning as f64 { factor as f32 } else { f32::INFINITY })
                .collect(),
            Scaling::Llama3 { factor, context, low, high } => {
                let divisor = |pair: f64| {
                    let rotations = context / (TAU * self.theta.powf(2.0 * pair / dims));
                    let kept = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 / ((1.0 - kept) / factor + kept)) as f32
                };
                pairs.map(divisor).collect()
            }
            // Fast pairs keep their frequency, slow ones are slowed, and a ramp lies between.
            Scaling::Yarn { factor, context, beta_fast, beta_slow, truncates, .. } => {
                let [low, high] = [beta_fast, beta_slow].map(|rotations| {
                    dims * (context / (rotations * TAU)).ln() / (2.0 * self.theta.ln())
                });
                let low = if truncates { low.floor() } else { low }.max(0.0);
                let high = if truncates { high.ceil() } else { high }.min(dims - 1.0);
                let divisor = |pair: f64| {
                    let slowed = ((pair - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
                    (slowed / factor + 1.0 - slowed).recip() as f32
                };
                pairs.map(divisor).collect()
            }
            Scaling::LongRope { ref long, context, .. } if length as f64 > context => long.clone(),
            Scaling::LongRope { ref short, .. } => short.clone(),
        }
    }

    pub fn gain(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { gain, .. } | Scaling::LongRope { gain, .. } => gain,
            _ => 1.0,
        }
    }

    /// Returns a row for each position: the cosines and then the sines of its pairs' angles.
    pub fn table(&self, length: usize) -> Vec<f32> {
        let pairs = (self.dims / 2) as f64;
        let frequency =
            |(pair, divisor)| self.theta.powf(-(pair as f64) / pairs) / f64::from(divisor);
        let frequencies: Vec<_> =
            self.divisors(length).into_iter().enumerate().map(frequency).collect();
        let mut table = Vec::new();
        for position in (0..length).map(|position| position as f64) {
            let grown =
                |Growth { beta, context }| 1.0 + beta * (position / context).floor().ln_1p();
            let gain = self.gain() * self.growth.map_or(1.0, grown);
            for wave in [f64::cos, f64::sin] {
                let entry = |frequency: &f64| (gain * wave(position * frequency)) as f32;
                table.extend(frequencies.iter().map(entry));
            }
        }
        table
    }
}

impl Scaling {
    fn read(settings: &Config, pairs: usize) -> Result<Self> {
        let context = || settings.number("original_max_position_embeddings");
        Ok(match settings.rope_type() {
            // Within the trained context, dynamic scaling changes nothing. With text alone, the
            // three positions of M-RoPE are equal.
            "default" | "dynamic" | "mrope" => Self::None,
            "linear" => Self::Linear { factor: settings.number("factor")? },
            "llama3" => Self::Llama3 {
                factor: settings.optional_number("factor")?.unwrap_or(8.0),
                context: context()?,
                low: settings.optional_number("low_freq_factor")?.unwrap_or(1.0),
                high: settings.optional_number("high_freq_factor")?.unwrap_or(4.0),
            },
            "yarn" => Self::Yarn {
                factor: settings.number("factor")?,
                context: context()?,
                beta_fast: settings.number("beta_fast")?,
                beta_slow: settings.number("beta_slow")?,
                truncates: settings.flag("truncate")?,
                gain: yarn_gain(settings)?,
            },
            "longrope" => Self::read_longrope(settings, pairs)?,
            kind => {
                let kind = excerpt(kind);
                return Err(unsupported(format!("quantd does not know the rope scaling `{kind}`")));
            }
        })
    }

    fn read_longrope(settings: &Config, pairs: usize) -> Result<Self> {
        let divisors = |key| {
            let positive = |entry: &Value| entry.as_f64().filter(|&n| n > 0.0).map(|n| n as f32);
            let found = settings.list(key, positive)?.filter(|found| found.len() == pairs);
            found.ok_or_else(|| unsupported(format!("longrope needs {pairs} numbers in `{key}`")))
        };
        let (short, long) = (divisors("short_factor")?, divisors("long_factor")?);
        let context = settings.number("original_max_position_embeddings")?;
        let stretch = settings.number("max_position_embeddings")? / context;
        let factor = settings.optional_number("factor")?.unwrap_or(stretch);
        let usual = (1.0 + factor.max(1.0).ln() / context.ln()).sqrt();
        let gain = settings.optional_number("attention_factor")?.unwrap_or(usual);
        Ok(Self::LongRope { short, long, context, gain })
    }

    /// Returns YaRN's correction of the attention's temperature, at the strength that `key` sets.
    pub fn yarn_temperature(settings: &Config, key: &str) -> Result<Option<f64>> {
        if settings.is_usual(key, 0.0) {
            return Ok(None);
        }
        Ok(Some(1.0 + 0.1 * settings.number(key)? * settings.number("factor")?.max(1.0).ln()))
    }
}

fn yarn_gain(settings: &Config) -> Result<f64> {
    let own = Scaling::yarn_temperature(settings, "mscale")?;
    let overall = Scaling::yarn_temperature(settings, "mscale_all_dim")?;
    let plain = 1.0 + 0.1 * settings.number("factor")?.max(1.0).ln();
    let usual = own.zip(overall).map_or(plain, |(own, overall)| own / overall);
    Ok(settings.optional_number("attention_factor")?.unwrap_or(usual))
}
