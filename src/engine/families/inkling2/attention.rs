//! Attention without RoPE. Each query weighs a learned table into a bias for each distance, and has a
//! sink of its own.

use crate::engine::families::prelude::*;
use crate::engine::math::{AttentionSettings, DistanceBias, Qkv, Runs, ScoreTerms};
use crate::engine::spec::Operand;
use crate::engine::tensor::Transform;

/// Each tap that depends on the token takes a few steps of the graph.
const MAX_SHORT_TAPS: usize = 16;

pub struct RelativeAttention {
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    pub window: Option<usize>,
    /// The table has a row for so many distances, with `rank` columns.
    pub extent: usize,
    pub rank: usize,
    pub taps: usize,
    /// These bound the L2 norm of a query or key head, and of a head's mixes of the table.
    pub head_limit: f64,
    pub mix_limit: f64,
}

impl RelativeAttention {
    pub fn read_full(config: &Config) -> Result<Self> {
        Self::read(config, ["num_attention_heads", "num_key_value_heads", "head_dim"])
    }

    pub fn read_sliding(config: &Config) -> Result<Self> {
        let keys = [
            ["swa_num_attention_heads", "num_attention_heads"],
            ["swa_num_key_value_heads", "num_key_value_heads"],
            ["swa_head_dim", "head_dim"],
        ];
        let window = config.size(config.spelling(&["sliding_window", "sliding_window_size"]))?;
        let usual = Self::read(config, keys.map(|spellings| config.spelling(&spellings)))?;
        Ok(Self { window: Some(window), extent: window, ..usual })
    }

    fn read(config: &Config, [heads, key_heads, head_dim]: [&str; 3]) -> Result<Self> {
        let heads = config.size(heads)?;
        let taps_key = config.spelling(&["sconv_kernel_size", "conv_kernel_size"]);
        Ok(Self {
            heads,
            key_heads: config.divisor_of(key_heads, heads)?,
            head_dim: config.head_size(head_dim)?,
            window: None,
            extent: config.size("rel_extent")?,
            rank: config.head_size("d_rel")?,
            taps: config.size_up_to(taps_key, MAX_SHORT_TAPS)?,
            head_limit: config.number("qk_l2_clip_threshold")?,
            mix_limit: config.number("rel_l2_clip_threshold")?,
        })
    }

    /// Adds a convolution to its input, and keeps the size of the sum near the input's.
    pub fn smooth(&self, model: &mut Builder, role: Role, module: &str, input: Value) -> Value {
        let convolved = model.convolve(role, module, input, self.taps, 1);
        let sum = model.add(convolved, input);
        model.scale(sum, ((self.taps + 1) as f64).sqrt().recip())
    }

    /// Works like [`Self::smooth`], but each head's taps gain a projection of the token's `state`. The
    /// first stored tap is the token's own.
    fn smooth_by_token(
        &self,
        model: &mut Builder,
        (operand, module): (Operand, &str),
        state: Value,
        input: Value,
    ) -> Value {
        let reversed = Transform::Permute { axis: 0, order: (0..self.taps as u32).rev().collect() };
        let (name, shape) = (format!("{module}.static_w"), [self.taps, input.width]);
        let fixed = model.weight(
            Role::OperandTaps(operand),
            &name,
            &shape,
            vec![reversed, Transform::Transpose],
        );
        let convolved = model.convolve_with(fixed, input, 1);
        let (name, shape) =
            (format!("{module}.weight_proj"), [self.key_heads * self.taps, state.width]);
        let projection =
            model.weight(Role::OperandTapProjection(operand), &name, &shape, Vec::new());
        let own_taps = model.apply(projection, state);
        let mut sum = model.add(convolved, input);
        for lag in 0..self.taps {
            let tap =
                model.rearrange(own_taps, Runs::Slice { run: self.taps, first: lag, count: 1 });
            let earlier = model.delay(input, lag);
            let term = model.multiply(earlier, tap);
            sum = model.add(term, sum);
        }
        model.scale(sum, ((2 * self.taps + 1) as f64).sqrt().recip())
    }

    /// Projects the keys or the values. Only full attention has taps that depend on the token.
    fn cached(&self, model: &mut Builder, operand: Operand, state: Value) -> Value {
        let (role, matrix, module) = match operand {
            Operand::Key => (Role::Key, "attn.wk_dv", "attn.k_sconv"),
            _ => (Role::Value, "attn.wv_dv", "attn.v_sconv"),
        };
        let heads = model.linear(role, matrix, state, self.key_heads * self.head_dim);
        match self.window {
            Some(_) => self.smooth(model, Role::OperandTaps(operand), module, heads),
            None => self.smooth_by_token(model, (operand, module), state, heads),
        }
    }

    /// Multiplies each column by its learned scale, and then clips each head.
    fn scale_and_clip(
        &self,
        model: &mut Builder,
        (role, name): (Role, &str),
        heads: Value,
        limit: f64,
    ) -> Value {
        let run = heads.width / self.heads;
        let flat = vec![Transform::Reshape(vec![heads.width as u64])];
        let weight = model.weight(role, name, &[self.heads, run], flat);
        let scales = model.load(weight);
        let scaled = model.multiply(heads, scales);
        clip(model, scaled, run, limit)
    }

    fn distance_bias(&self, model: &mut Builder, state: Value) -> DistanceBias<Value> {
        let mixes = model.linear(Role::DistanceMixes, "attn.wr_du", state, self.heads * self.rank);
        let scales = (Role::DistanceScales, "attn.rel_l2_clip.scale");
        let mixes = self.scale_and_clip(model, scales, mixes, self.mix_limit);
        let (name, shape) = ("attn.rel_logits_proj.proj", [self.rank, self.extent]);
        let table = model.weight(Role::DistanceTable, name, &shape, vec![Transform::Transpose]);
        DistanceBias { mixes, table: model.load(table) }
    }

    /// Whatever is neither a key nor a value is made of the queries' input.
    pub fn build(&self, model: &mut Builder, states: Qkv<Value>) -> Value {
        let Self { heads, head_dim, .. } = *self;
        let queries = model.linear(Role::Query, "attn.wq_du", states.queries, heads * head_dim);
        let scales = (Role::QueryScales, "attn.q_l2_clip.scale");
        let queries = self.scale_and_clip(model, scales, queries, self.head_limit);
        let by_distance = Some(self.distance_bias(model, states.queries));
        let sinks =
            Some(model.linear(Role::SinkProjection, "attn.attn_sink_proj", states.queries, heads));
        let keys = self.cached(model, Operand::Key, states.keys);
        let keys = clip(model, keys, head_dim, self.head_limit);
        let values = self.cached(model, Operand::Value, states.values);
        let values = model.rms_norm(values, head_dim, None, model.norms.epsilon);
        let scale = (head_dim as f32).sqrt().recip();
        let settings =
            AttentionSettings { head_dim, scale, sliding_window: self.window, weight_format: None };
        let attended = model.attend(
            Qkv { queries, keys, values },
            ScoreTerms { sinks, by_distance },
            settings,
        );
        let gates =
            model.linear(Role::AttentionGate, "attn.gate_attn", states.queries, attended.width);
        let gated = model.gate(Unary::Sigmoid, gates, attended);
        model.linear(Role::AttentionOutput, "attn.wo_ud", gated, model.hidden())
    }
}

/// Scales down each run whose L2 norm exceeds the limit.
fn clip(model: &mut Builder, values: Value, run: usize, limit: f64) -> Value {
    let squares = model.multiply(values, values);
    let sums = model.totals(squares, run);
    let relative = Unary::Scale(limit.powi(-2) as f32);
    let factors =
        model.chain(sums, [relative, Unary::AtLeast(1.0), Unary::SignedSqrt, Unary::Reciprocal]);
    model.multiply(values, factors)
}
