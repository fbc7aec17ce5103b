//! Kimi's delta attention (KDA): a delta net in which each key channel decays at its own rate.

use crate::engine::families::blocks::l2_norm;
use crate::engine::families::prelude::*;
use crate::engine::math::Qkv;
use crate::engine::tensor::{Function, Transform};

/// Releases keep the settings in this object, which overrides transformers' own keys.
const NESTED: &str = "linear_attn_config";

pub struct DeltaAttention {
    pub heads: usize,
    pub head_dim: usize,
    pub taps: usize,
    /// The logarithm of a decay lies between this and zero.
    pub lower_bound: f32,
}

impl DeltaAttention {
    pub fn read(config: &Config) -> Result<Self> {
        let nested = Config::new(config.get(NESTED).clone(), json!({}));
        let source =
            |inner, outer| if nested.has(inner) { (&nested, inner) } else { (config, outer) };
        nested.require("safe_gate", true)?;
        let (settings, key) = source("gate_lower_bound", "linear_lower_bound");
        let bound = settings.get(key).as_f64().filter(|&bound| bound < 0.0);
        let lower_bound = bound.ok_or_else(|| settings.refuse(key))? as f32;
        let (settings, key) = source("num_heads", "linear_num_heads");
        let heads = settings.size(key)?;
        let (settings, key) = source("head_dim", "linear_head_dim");
        let head_dim = settings.head_size(key)?;
        let (settings, key) = source("short_conv_kernel_size", "linear_conv_kernel_dim");
        Ok(Self { heads, head_dim, taps: settings.size_up_to(key, MAX_TAPS)?, lower_bound })
    }

    fn width(&self) -> usize {
        self.heads * self.head_dim
    }

    fn convolved(&self, model: &mut Builder, roles: [Role; 2], name: &str, input: Value) -> Value {
        let projected =
            model.linear(roles[0], &format!("self_attn.{name}_proj"), input, self.width());
        let mixed =
            model.convolve(roles[1], &format!("self_attn.{name}_conv1d"), projected, self.taps, 1);
        model.map(mixed, Unary::Silu)
    }

    fn low_rank(&self, model: &mut Builder, roles: [Role; 2], name: &str, input: Value) -> Value {
        let low = model.linear(roles[0], &format!("self_attn.{name}_a_proj"), input, self.head_dim);
        model.linear(roles[1], &format!("self_attn.{name}_b_proj"), low, self.width())
    }

    fn decays(&self, model: &mut Builder, input: Value) -> Value {
        let steps = self.low_rank(model, [Role::DecayDown, Role::DecayUp], "f", input);
        let bias = model.vector(Role::StepBias, "self_attn.dt_bias", self.width());
        let steps = model.add(steps, bias);
        let negative_exp = vec![Transform::Map(Function::NegativeExp)];
        let rates = model.weight(Role::DecayRates, "self_attn.A_log", &[self.heads], negative_exp);
        let rates = model.load(rates);
        let negated = model.multiply(steps, rates);
        let functions =
            [Unary::Scale(-1.0), Unary::Sigmoid, Unary::Scale(self.lower_bound), Unary::Exp];
        model.chain(negated, functions)
    }
}

impl Block for DeltaAttention {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let queries = self.convolved(model, [Role::Query, Role::QueryConvolution], "q", input);
        let keys = self.convolved(model, [Role::Key, Role::KeyConvolution], "k", input);
        let values = self.convolved(model, [Role::Value, Role::ValueConvolution], "v", input);
        let queries = l2_norm(model, queries, self.head_dim, (self.head_dim as f64).sqrt().recip());
        let keys = l2_norm(model, keys, self.head_dim, 1.0);
        let decays = self.decays(model, input);
        let rates = model.linear(Role::DeltaRate, "self_attn.b_proj", input, self.heads);
        let rates = model.map(rates, Unary::Sigmoid);
        let read = model.scan(Qkv { queries, keys, values }, self.head_dim, decays, Some(rates));
        let normed = model.norm_runs(Role::StateNorm, "self_attn.o_norm", read, self.head_dim);
        let gates = self.low_rank(model, [Role::DeltaGateDown, Role::DeltaGateUp], "g", input);
        let gated = model.gate(Unary::Sigmoid, gates, normed);
        model.linear(Role::MixerOutput, "self_attn.o_proj", gated, input.width)
    }
}
