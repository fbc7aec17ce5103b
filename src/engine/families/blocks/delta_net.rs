//! The gated delta net (Yang et al., 2024), the linear attention of Qwen3-Next and its successors.

use super::{Block, activation};
use crate::engine::base::error::Result;
use crate::engine::math::{Qkv, Unary};
use crate::engine::spec::{Builder, Config, Norms, Role, Value};
use crate::engine::tensor::{Function, Transform};

const L2_EPSILON: f32 = 1e-6;
pub const MAX_TAPS: usize = 64;

pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
    pub activation: Unary,
    /// This function of the projection `z` multiplies the output.
    pub output_gate: Unary,
    /// Whether two matrices hold all input projections, grouped by key head.
    pub is_fused: bool,
}

struct Projected {
    queries_keys_values: Value,
    gates: Value,
    rates: Value,
    steps: Value,
}

/// Returns `-exp(A_log)` and the time step's bias, each with a value for each head.
pub(super) fn decay_weights(model: &mut Builder, module: &str, heads: usize) -> (Value, Value) {
    let negative_exp = vec![Transform::Map(Function::NegativeExp)];
    let rates = model.weight(Role::DecayRates, &format!("{module}.A_log"), &[heads], negative_exp);
    (model.load(rates), model.vector(Role::StepBias, &format!("{module}.dt_bias"), heads))
}

/// Scales each head's vector to the Euclidean norm `length`.
pub fn l2_norm(model: &mut Builder, heads: Value, head_dim: usize, length: f64) -> Value {
    let normed = model.rms_norm(heads, head_dim, None, L2_EPSILON / head_dim as f32);
    model.scale(normed, length / (head_dim as f64).sqrt())
}

impl DeltaNet {
    pub fn read(config: &Config) -> Result<Self> {
        let value_heads = config.size("linear_num_value_heads")?;
        Ok(Self {
            key_heads: config.divisor_of("linear_num_key_heads", value_heads)?,
            value_heads,
            key_dim: config.head_size("linear_key_head_dim")?,
            value_dim: config.head_size("linear_value_head_dim")?,
            taps: config.size_up_to("linear_conv_kernel_dim", MAX_TAPS)?,
            activation: activation(config, "hidden_act")?,
            output_gate: Unary::Silu,
            is_fused: false,
        })
    }

    /// Returns the widths of the queries, the keys and the values.
    pub fn widths(&self) -> [usize; 3] {
        let keys = self.key_heads * self.key_dim;
        [keys, keys, self.value_heads * self.value_dim]
    }

    fn project(&self, model: &mut Builder, input: Value) -> Projected {
        let widths @ [_, _, value_width] = self.widths();
        let mut linear = |role, name, outputs| {
            model.linear(role, &format!("linear_attn.in_proj_{name}"), input, outputs)
        };
        Projected {
            queries_keys_values: linear(Role::MixerInput, "qkv", widths.iter().sum()),
            gates: linear(Role::DeltaGate, "z", value_width),
            rates: linear(Role::DeltaRate, "b", self.value_heads),
            steps: linear(Role::DeltaDecay, "a", self.value_heads),
        }
    }

    fn project_fused(&self, model: &mut Builder, input: Value) -> Projected {
        let served = self.value_heads / self.key_heads;
        let heights =
            [self.key_dim, self.key_dim, served * self.value_dim, served * self.value_dim];
        let mut part = |role, part| {
            model.linear_part(
                role,
                "linear_attn.in_proj_qkvz",
                input,
                (self.key_heads, &heights),
                part,
            )
        };
        let [queries, keys, values] = [0, 1, 2].map(|number| part(Role::MixerInput, number));
        let gates = part(Role::DeltaGate, 3);
        let queries_keys = model.join([queries, keys], 1);
        let queries_keys_values = model.join([queries_keys, values], 1);
        let both =
            model.linear(Role::DeltaRate, "linear_attn.in_proj_ba", input, 2 * self.value_heads);
        let [rates, steps] = model.split(both, [served; 2]);
        Projected { queries_keys_values, gates, rates, steps }
    }
}

impl Block for DeltaNet {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let projected = if self.is_fused {
            self.project_fused(model, input)
        } else {
            self.project(model, input)
        };
        let mixed = model.convolve(
            Role::Convolution,
            "linear_attn.conv1d",
            projected.queries_keys_values,
            self.taps,
            1,
        );
        let mixed = model.map(mixed, self.activation);
        let [queries, keys, values] = model.split(mixed, self.widths());
        let queries = l2_norm(model, queries, self.key_dim, (self.key_dim as f64).sqrt().recip());
        let keys = l2_norm(model, keys, self.key_dim, 1.0);

        let (decay_rates, step_bias) = decay_weights(model, "linear_attn", self.value_heads);
        let steps = model.add(projected.steps, step_bias);
        let log_decays = model.gate(Unary::Softplus, steps, decay_rates);
        let decays = model.map(log_decays, Unary::Exp);
        let rates = model.map(projected.rates, Unary::Sigmoid);
        let read = model.scan(Qkv { queries, keys, values }, self.key_dim, decays, Some(rates));

        // This norm stores its gains as they are, even where all others store them less one.
        let normed = model.with_norms(Norms { adds_one: false, ..model.norms }, |model| {
            model.norm_runs(Role::StateNorm, "linear_attn.norm", read, self.value_dim)
        });
        let gated = model.gate(self.output_gate, projected.gates, normed);
        model.linear(Role::MixerOutput, "linear_attn.out_proj", gated, input.width)
    }
}
