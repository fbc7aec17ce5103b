//! How a family's model in mlx-lm differs from mlx-lm's plainest decoder.
//!
//! LM Studio opens the same folder with mlx-vlm, whose models mostly follow mlx-lm's.

mod config;
mod rope;

pub use self::config::MlxConfig;
use crate::engine::base::error::Result;

pub struct MlxPort {
    /// mlx-lm's name for the language model.
    pub model_type: &'static str,
    /// Whether mlx-vlm takes `model_type` for a multimodal model, and wants a `text_config`.
    pub is_wrapped: bool,
    /// The names of all tensors but the head begin with this prefix.
    pub stem: &'static str,
    /// Releases that have a wrapper keep the language model under this prefix.
    pub released_stem: &'static str,
    pub head: Head,
    pub windows: Windows,
    /// Whether mlx-lm reads `rope_scaling`.
    pub scales_rope: bool,
    /// Whether mlx-lm reads `head_dim`. If not, it divides the hidden size among the heads.
    pub reads_head_dim: bool,
    /// The value that mlx-lm assumes, if it does not read `attention_bias`.
    pub attention_bias: Option<bool>,
    /// Each setting that names an activation, with the one that mlx-lm always uses.
    pub activations: &'static [(&'static str, &'static str)],
    /// Whether mlx-lm wants `1 + weight` as a norm's gain, where checkpoints store only `weight`.
    pub has_whole_gains: bool,
    /// The setting that counts the experts.
    pub expert_count: &'static str,
    /// Whether mlx-lm reads a checkpoint's experts only if they are stacked.
    pub needs_stacked_experts: bool,
    /// The module of the stacked experts, in place of `experts`.
    pub stack: &'static str,
    /// The names of the gate, up and down projections in `stack` and in `dense_module`.
    pub projections: [&'static str; 3],
    /// The dense feed-forward network, if its matrices have other names than in checkpoints.
    pub dense_module: Option<&'static str>,
    /// Writes and checks the settings that only this family has.
    pub describe: fn(&mut MlxConfig) -> Result<()>,
}

#[derive(PartialEq)]
pub enum Head {
    Either,
    /// mlx-lm always uses the embedding.
    Tied,
    /// A head is always wanted, even if that is a copy of the embedding.
    Separate,
    /// mlx-lm takes either. mlx-vlm gives the head the embedding's `weight`, but not its scales, so a
    /// quantized embedding is stored under both names.
    Copied,
}

/// Which layers mlx-lm gives a sliding window.
#[derive(PartialEq)]
pub enum Windows {
    Ignored,
    /// mlx-lm follows `layer_types`, which must have a layer with full attention.
    Listed,
    /// mlx-lm follows `layer_types`, which must have layers of both kinds.
    Alternating,
}

impl MlxPort {
    pub const fn new(model_type: &'static str) -> Self {
        Self {
            model_type,
            is_wrapped: false,
            stem: "model.",
            released_stem: "model.language_model.",
            head: Head::Either,
            windows: Windows::Ignored,
            scales_rope: true,
            reads_head_dim: true,
            attention_bias: None,
            activations: &[("hidden_act", "silu")],
            has_whole_gains: false,
            expert_count: "num_experts",
            needs_stacked_experts: false,
            stack: "switch_mlp",
            projections: ["gate_proj", "up_proj", "down_proj"],
            dense_module: None,
            describe: |_| Ok(()),
        }
    }

    pub fn drops_head(&self, is_tied: bool) -> bool {
        is_tied && self.head != Head::Separate
    }

    pub fn head_name(&self) -> String {
        let wrapper = self.stem.strip_suffix("model.").unwrap_or_default();
        format!("{wrapper}lm_head.weight")
    }
}
