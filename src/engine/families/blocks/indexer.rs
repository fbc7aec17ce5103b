//! The indexer of DeepSeek's sparse attention (DSA), which picks the tokens that latent attention sees.
//!
//! It keeps every token until a text outgrows `index_topk`. So it is not run, and sequences stay
//! within that length.

use serde_json::Value;

use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Role};

pub struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    pub top_k: usize,
    /// The indexer's queries come from the latent of attention's own.
    query_rank: usize,
}

impl Indexer {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            heads: config.size("index_n_heads")?,
            head_dim: config.head_size("index_head_dim")?,
            top_k: config.size("index_topk")?,
            query_rank: config.size("q_lora_rank")?,
        })
    }

    /// Returns true for each layer that has an indexer. The others reuse an earlier layer's choice.
    pub fn owners(config: &Config) -> Result<Vec<bool>> {
        const PATTERN: &str = "index_topk_pattern";
        let key = config.spelling(&["indexer_types", PATTERN]);
        let config = match config.get(key).as_str().filter(|_| key == PATTERN) {
            Some(letters) => config.with(key, Vec::from_iter(letters.chars().map(String::from))),
            None => config.clone(),
        };
        let is_owner = |kind: &Value| match kind.as_str()? {
            "full" | "F" => Some(true),
            "shared" | "S" => Some(false),
            _ => None,
        };
        let period = config.optional_size("index_topk_freq")?.unwrap_or(1);
        let config = config.with_default("index_skip_topk_offset", 2);
        let offset = config.optional_size("index_skip_topk_offset")?.unwrap_or(0);
        let usual = |layer: usize| (layer + 1).saturating_sub(offset).is_multiple_of(period);
        config.by_layer(key, is_owner, usual)
    }

    pub fn declare(&self, model: &mut Builder) {
        let hidden = model.hidden();
        let weights: [(Role, &str, &[usize]); 5] = [
            (Role::IndexerQuery, "wq_b.weight", &[self.heads * self.head_dim, self.query_rank]),
            (Role::IndexerKey, "wk.weight", &[self.head_dim, hidden]),
            (Role::IndexerKeyNorm, "k_norm.weight", &[self.head_dim]),
            (Role::IndexerKeyBias, "k_norm.bias", &[self.head_dim]),
            (Role::IndexerHeadWeights, "weights_proj.weight", &[self.heads, hidden]),
        ];
        for (role, name, shape) in weights {
            model.weight(role, &format!("self_attn.indexer.{name}"), shape, Vec::new());
        }
        model.limit_length(self.top_k);
    }
}
