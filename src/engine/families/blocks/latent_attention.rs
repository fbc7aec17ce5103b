//! DeepSeek's multi-head latent attention (MLA): low-rank projections, and one rotary key for all heads.

use super::Block;
use crate::engine::base::error::Result;
use crate::engine::math::{AttentionSettings, Qkv, ScoreTerms};
use crate::engine::spec::{Builder, Config, Norms, Role, Rope, Scaling, Value};

/// In most families, transformers gives the two low-rank norms this epsilon, whatever the settings say.
const LATENT_NORMS: Norms = Norms { epsilon: 1e-6, adds_one: false };

pub struct LatentAttention {
    pub heads: usize,
    /// This is `None` if the queries are projected in one step.
    pub query_rank: Option<usize>,
    pub key_value_rank: usize,
    /// RoPE leaves this many columns of a query or key head alone (`qk_nope_head_dim`).
    pub plain_dim: usize,
    pub value_dim: usize,
    pub latent_norms: Norms,
    /// This is `None` if the heads have no rotary part.
    pub rope: Option<Rope>,
    /// Whether RoPE pairs neighbouring columns, and not the two halves.
    pub is_interleaved: bool,
    pub scale: f32,
    pub has_bias: bool,
}

impl LatentAttention {
    pub fn read_without_rope(config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        config.require("num_key_value_heads", heads)?;
        let plain_dim = config.head_size("qk_nope_head_dim")?;
        Ok(Self {
            heads,
            query_rank: config.optional_size("q_lora_rank")?,
            key_value_rank: config.size("kv_lora_rank")?,
            plain_dim,
            value_dim: config.head_size("v_head_dim")?,
            latent_norms: LATENT_NORMS,
            rope: None,
            is_interleaved: true,
            scale: (plain_dim as f32).sqrt().recip(),
            has_bias: config.flag("attention_bias")?,
        })
    }

    pub fn read(config: &Config) -> Result<Self> {
        let plain = Self::read_without_rope(config)?;
        let settings = config.rope_settings();
        let rope = Rope::read(&settings, config.head_size("qk_rope_head_dim")?)?;
        let temperature = match rope.scaling {
            Scaling::None => None,
            _ => Scaling::yarn_temperature(&settings, "mscale_all_dim")?,
        };
        let head_dim = (plain.plain_dim + rope.dims) as f64;
        Ok(Self {
            scale: (temperature.unwrap_or(1.0).powi(2) / head_dim.sqrt()) as f32,
            rope: Some(rope),
            is_interleaved: config.flag("rope_interleave")?,
            ..plain
        })
    }

    pub fn rotary_dim(&self) -> usize {
        self.rope.as_ref().map_or(0, |rope| rope.dims)
    }

    fn rotate(&self, model: &mut Builder, rope: &Rope, mut heads: Value) -> Value {
        if self.is_interleaved {
            let halves = model.split(heads, [1, 1]);
            heads = model.join(halves, heads.width / rope.dims);
        }
        model.rope(heads, rope.dims, rope)
    }

    fn queries(&self, model: &mut Builder, input: Value) -> Value {
        let width = self.heads * (self.plain_dim + self.rotary_dim());
        let Some(rank) = self.query_rank else {
            return model.linear(Role::Query, "self_attn.q_proj", input, width);
        };
        let latent =
            model.affine(Role::QueryDown, "self_attn.q_a_proj", input, rank, self.has_bias);
        let latent = model.with_norms(self.latent_norms, |model| {
            model.norm(Role::QueryLatentNorm, "self_attn.q_a_layernorm", latent)
        });
        model.linear(Role::QueryUp, "self_attn.q_b_proj", latent, width)
    }
}

impl Block for LatentAttention {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let mut queries = self.queries(model, input);
        if let Some(rope) = &self.rope {
            let [plain, rotary] = model.split(queries, [self.plain_dim, rope.dims]);
            let rotary = self.rotate(model, rope, rotary);
            queries = model.join([plain, rotary], self.heads);
        }

        let widths = [self.key_value_rank, self.rotary_dim()];
        let module = "self_attn.kv_a_proj_with_mqa";
        let both =
            model.affine(Role::KeyValueDown, module, input, widths.iter().sum(), self.has_bias);
        let parts = self.rope.as_ref().map(|rope| (rope, model.split(both, widths)));
        let latent = parts.map_or(both, |(_, [latent, _])| latent);
        let latent = model.with_norms(self.latent_norms, |model| {
            model.norm(Role::KeyValueLatentNorm, "self_attn.kv_a_layernorm", latent)
        });
        let heads = (self.heads, &[self.plain_dim, self.value_dim][..]);
        let mut keys = model.linear_part(Role::KeyUp, "self_attn.kv_b_proj", latent, heads, 0);
        let values = model.linear_part(Role::ValueUp, "self_attn.kv_b_proj", latent, heads, 1);
        if let Some((rope, [_, rotary])) = parts {
            let rotary = self.rotate(model, rope, rotary);
            let rotary = model.tile(rotary, self.heads);
            keys = model.join([keys, rotary], self.heads);
        }

        let attention = AttentionSettings {
            head_dim: self.plain_dim + self.rotary_dim(),
            scale: self.scale,
            sliding_window: None,
            weight_format: None,
        };
        let attended = model.attend(Qkv { queries, keys, values }, ScoreTerms::NONE, attention);
        model.affine(
            Role::AttentionOutput,
            "self_attn.o_proj",
            attended,
            input.width,
            self.has_bias,
        )
    }
}
