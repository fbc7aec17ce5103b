//! DeepSeek's multi-head latent attention (MLA): low-rank projections, and one rotary key for all heads.

use super::Block;
use crate::engine::base::error::Result;
use crate::engine::math::{AttentionSettings, Qkv, ScoreTerms};
use crate::engine::spec::{Builder, Config, Norms, Role, Rope, Scaling, Value};

/// transformers gives the two low-rank norms this epsilon, whatever the configuration says.
const LATENT_NORMS: Norms = Norms { epsilon: 1e-6, adds_one: false };

pub struct LatentAttention {
    pub heads: usize,
    /// This is `None` if the queries are projected in one step.
    pub query_rank: Option<usize>,
    pub key_value_rank: usize,
    /// RoPE leaves this many columns of a query or key head alone (`qk_nope_head_dim`).
    pub plain_dim: usize,
    pub value_dim: usize,
    pub rope: Rope,
    /// Whether RoPE pairs neighbouring columns, and not the two halves.
    pub is_interleaved: bool,
    pub scale: f32,
    pub has_bias: bool,
}

impl LatentAttention {
    pub fn read(config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        config.require("num_key_value_heads", heads)?;
        let settings = config.rope_settings();
        let rope = Rope::read(&settings, config.head_size("qk_rope_head_dim")?)?;
        let plain_dim = config.head_size("qk_nope_head_dim")?;
        let temperature = match rope.scaling {
            Scaling::None => None,
            _ => Scaling::yarn_temperature(&settings, "mscale_all_dim")?,
        };
        Ok(Self {
            heads,
            query_rank: config.optional_size("q_lora_rank")?,
            key_value_rank: config.size("kv_lora_rank")?,
            plain_dim,
            value_dim: config.head_size("v_head_dim")?,
            scale: (temperature.unwrap_or(1.0).powi(2) / ((plain_dim + rope.dims) as f64).sqrt())
                as f32,
            rope,
            is_interleaved: config.flag("rope_interleave")?,
            has_bias: config.flag("attention_bias")?,
        })
    }

    fn rotate(&self, model: &mut Builder, mut heads: Value) -> Value {
        if self.is_interleaved {
            let halves = model.split(heads, [1, 1]);
            heads = model.join(halves, heads.width / self.rope.dims);
        }
        model.rope(heads, self.rope.dims, &self.rope)
    }

    fn queries(&self, model: &mut Builder, input: Value) -> Value {
        let width = self.heads * (self.plain_dim + self.rope.dims);
        let Some(rank) = self.query_rank else {
            return model.linear(Role::Query, "self_attn.q_proj", input, width);
        };
        let latent =
            model.affine(Role::QueryDown, "self_attn.q_a_proj", input, rank, self.has_bias);
        let latent = model.with_norms(LATENT_NORMS, |model| {
            model.norm(Role::QueryLatentNorm, "self_attn.q_a_layernorm", latent)
        });
        model.linear(Role::QueryUp, "self_attn.q_b_proj", latent, width)
    }
}

impl Block for LatentAttention {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let queries = self.queries(model, input);
        let [plain, rotary] = model.split(queries, [self.plain_dim, self.rope.dims]);
        let rotary = self.rotate(model, rotary);
        let queries = model.join([plain, rotary], self.heads);

        let widths = [self.key_value_rank, self.rope.dims];
        let module = "self_attn.kv_a_proj_with_mqa";
        let both =
            model.affine(Role::KeyValueDown, module, input, widths.iter().sum(), self.has_bias);
        let [latent, rotary] = model.split(both, widths);
        let latent = model.with_norms(LATENT_NORMS, |model| {
            model.norm(Role::KeyValueLatentNorm, "self_attn.kv_a_layernorm", latent)
        });
        let heads = (self.heads, &[self.plain_dim, self.value_dim][..]);
        let plain = model.linear_part(Role::KeyUp, "self_attn.kv_b_proj", latent, heads, 0);
        let values = model.linear_part(Role::ValueUp, "self_attn.kv_b_proj", latent, heads, 1);
        let rotary = self.rotate(model, rotary);
        let rotary = model.tile(rotary, self.heads);
        let keys = model.join([plain, rotary], self.heads);

        let attention = AttentionSettings {
            head_dim: self.plain_dim + self.rope.dims,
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
