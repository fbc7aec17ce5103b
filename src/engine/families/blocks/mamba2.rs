//! The Mamba-2 mixer (Dao and Gu, 2024), a selective state space model.

use super::Block;
use super::delta_net::decay_weights;
use crate::engine::base::error::Result;
use crate::engine::math::{Qkv, Unary};
use crate::engine::spec::{Builder, Config, Role, Value};

pub struct Mamba2 {
    pub module: &'static str,
    pub heads: usize,
    pub head_dim: usize,
    /// How many pairs of `B` and `C` there are. Each serves adjacent heads.
    pub groups: usize,
    pub state_size: usize,
    pub taps: usize,
    pub activation: Unary,
    pub has_bias: bool,
    pub has_convolution_bias: bool,
    /// Each time step is clamped to this range.
    pub step_limits: [f32; 2],
}

impl Mamba2 {
    /// JSON has no infinity, so an upper limit that is no number stands for it.
    pub fn read_step_limits(config: &Config, key: &str) -> Result<[f32; 2]> {
        let limit = |limit: &serde_json::Value| {
            let is_infinite = limit.is_null() || limit.to_string().contains("Infinity");
            limit.as_f64().map(|limit| limit as f32).or(is_infinite.then_some(f32::INFINITY))
        };
        let limits = config.list(key, limit)?.unwrap_or(vec![0.0, f32::INFINITY]);
        limits.try_into().map_err(|_| config.refuse(key))
    }

    pub fn inner_width(&self) -> usize {
        self.heads * self.head_dim
    }

    fn name(&self, part: &str) -> String {
        format!("{}.{part}", self.module)
    }
}

impl Block for Mamba2 {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let inner = self.inner_width();
        let states = self.groups * self.state_size;
        let widths = [inner, inner + 2 * states, self.heads];
        let projected = model.affine(
            Role::MixerInput,
            &self.name("in_proj"),
            input,
            widths.iter().sum(),
            self.has_bias,
        );
        let [gates, mixed, steps] = model.split(projected, widths);
        let mut mixed =
            model.convolve(Role::Convolution, &self.name("conv1d"), mixed, self.taps, 1);
        if self.has_convolution_bias {
            mixed = model.bias(Role::Convolution, &self.name("conv1d"), mixed);
        }
        let mixed = model.map(mixed, self.activation);
        // The paper calls these x, B and C.
        let [signal, keys, queries] = model.split(mixed, [inner, states, states]);

        let (decay_rates, step_bias) = decay_weights(model, self.module, self.heads);
        let [shortest, longest] = self.step_limits;
        let steps = model.add(steps, step_bias);
        let functions = [Unary::Softplus, Unary::AtLeast(shortest), Unary::AtMost(longest)];
        let steps = functions.into_iter().fold(steps, |steps, function| model.map(steps, function));
        let log_decays = model.multiply(steps, decay_rates);
        let decays = model.map(log_decays, Unary::Exp);
        let values = model.multiply(signal, steps);
        let read = model.scan(Qkv { queries, keys, values }, self.state_size, decays, None);
        let skip = model.vector(Role::Skip, &self.name("D"), self.heads);
        let skipped = model.multiply(signal, skip);
        let read = model.add(read, skipped);

        let gated = model.gate(Unary::Silu, gates, read);
        let gains = model.gains(Role::StateNorm, &self.name("norm"), inner);
        let normed = model.rms_norm(gated, inner / self.groups, Some(gains), model.norms.epsilon);
        model.affine(Role::MixerOutput, &self.name("out_proj"), normed, input.width, self.has_bias)
    }
}
