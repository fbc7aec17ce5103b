//! How each of mlx-lm's models differs from its Llama.

use super::settings::MlxConfig;
use super::special;
use crate::engine::base::error::{Fault, Result};
use crate::engine::model::Model;

pub struct Family {
    /// mlx-lm's, for the language model alone.
    pub model_type: &'static str,
    /// What the names of all tensors but the head begin with.
    pub stem: &'static str,
    pub head: Head,
    pub windows: Windows,
    /// Whether it reads `rope_scaling`.
    pub scales_rope: bool,
    /// If not, it divides the hidden size among the heads.
    pub reads_head_dim: bool,
    /// What it assumes, if it does not read that setting.
    pub attention_bias: Option<bool>,
    /// Each setting that names an activation, with the one that it always uses.
    pub activations: &'static [(&'static str, &'static str)],
    /// Whether its norms take their gains whole, where checkpoints store them less one.
    pub has_whole_gains: bool,
    /// The setting that counts the experts.
    pub expert_count: &'static str,
    /// The module of the stacked experts, in place of `experts`.
    pub stack: &'static str,
    /// The gate, up and down projections of those, and of `dense_module`.
    pub projections: [&'static str; 3],
    /// The dense feed-forward network, if its matrices have other names than in checkpoints.
    pub dense_module: Option<&'static str>,
    /// Writes and checks the settings that are its own.
    pub finish: fn(&mut MlxConfig) -> Result<()>,
}

#[derive(PartialEq)]
pub enum Head {
    Either,
    /// It always uses the embedding.
    Tied,
    /// It always wants one, even if that is a copy of the embedding.
    Separate,
}

/// Which layers get a sliding window.
#[derive(PartialEq)]
pub enum Windows {
    Ignored,
    /// Those in `layer_types`, but never all.
    Listed,
    /// The same, and at least one.
    Alternating,
}

impl Family {
    pub fn drops_head(&self, model: &Model) -> bool {
        model.is_tied && self.head != Head::Separate
    }

    pub fn head_name(&self) -> String {
        let wrapper = self.stem.strip_suffix("model.").unwrap_or_default();
        format!("{wrapper}lm_head.weight")
    }
}

const fn like_llama(model_type: &'static str) -> Family {
    Family {
        model_type,
        stem: "model.",
        head: Head::Either,
        windows: Windows::Ignored,
        scales_rope: true,
        reads_head_dim: true,
        attention_bias: None,
        activations: &[("hidden_act", "silu")],
        has_whole_gains: false,
        expert_count: "num_experts",
        stack: "switch_mlp",
        projections: ["gate_proj", "up_proj", "down_proj"],
        dense_module: None,
        finish: |_| Ok(()),
    }
}

const fn like_gemma(model_type: &'static str) -> Family {
    Family {
        windows: Windows::Listed,
        attention_bias: Some(false),
        activations: &[("hidden_activation", "gelu_pytorch_tanh")],
        ..like_llama(model_type)
    }
}

const fn like_deepseek(model_type: &'static str) -> Family {
    Family { head: Head::Separate, expert_count: "n_routed_experts", ..like_llama(model_type) }
}

const fn like_lfm2(model_type: &'static str) -> Family {
    Family {
        head: Head::Tied,
        scales_rope: false,
        reads_head_dim: false,
        activations: &[],
        finish: special::lfm2,
        ..like_llama(model_type)
    }
}

const fn like_mixtral(model_type: &'static str) -> Family {
    Family { scales_rope: false, expert_count: "num_local_experts", ..like_llama(model_type) }
}

const fn like_qwen3_5(model_type: &'static str) -> Family {
    Family {
        stem: "language_model.model.",
        has_whole_gains: true,
        finish: special::qwen3_5,
        ..like_llama(model_type)
    }
}

const QWEN_2: Family = Family { reads_head_dim: false, ..like_llama("qwen2") };
const QWEN_3: Family = Family { attention_bias: Some(false), ..like_llama("qwen3") };
const QWEN_3_MOE: Family =
    Family { model_type: "qwen3_moe", scales_rope: false, finish: special::qwen3_moe, ..QWEN_3 };

/// By quantd's name for the family.
const FAMILIES: &[(&str, Family)] = &[
    ("llama", Family { finish: special::llama, ..like_llama("llama") }),
    ("mistral", Family { finish: special::llama, ..like_llama("mistral") }),
    ("ministral3", Family { finish: special::ministral3, ..like_llama("ministral3") }),
    ("mixtral", Family { reads_head_dim: false, ..like_mixtral("mixtral") }),
    ("minimax_m2", Family { finish: special::minimax, ..like_mixtral("minimax_m2") }),
    ("qwen2", QWEN_2),
    ("qwen2_5_vl_text", QWEN_2),
    ("qwen3", QWEN_3),
    ("qwen3_vl_text", QWEN_3),
    ("qwen3_moe", QWEN_3_MOE),
    ("qwen3_vl_moe_text", QWEN_3_MOE),
    ("qwen3_next", Family { stem: "model.", ..like_qwen3_5("qwen3_next") }),
    ("qwen3_5_text", like_qwen3_5("qwen3_5")),
    ("qwen3_5_moe_text", like_qwen3_5("qwen3_5_moe")),
    ("gemma3_text", Family { finish: special::gemma3, ..like_gemma("gemma3_text") }),
    (
        "gemma4_text",
        Family {
            stack: "experts.switch_glu",
            finish: special::gemma4,
            ..like_gemma("gemma4_text")
        },
    ),
    (
        "muse_glimmer_text",
        Family {
            scales_rope: false,
            activations: &[("hidden_activation", "silu")],
            finish: special::muse_glimmer,
            ..like_gemma("muse_glimmer")
        },
    ),
    ("phi3", Family { reads_head_dim: false, finish: special::phi3, ..like_llama("phi3") }),
    (
        "olmo3",
        Family { windows: Windows::Alternating, finish: special::olmo3, ..like_llama("olmo3") },
    ),
    (
        "smollm3",
        Family { windows: Windows::Listed, finish: special::smollm3, ..like_llama("smollm3") },
    ),
    (
        "granite",
        Family { reads_head_dim: false, finish: special::granite, ..like_llama("granite") },
    ),
    (
        "granitemoe",
        Family {
            reads_head_dim: false,
            scales_rope: true,
            finish: special::granite,
            ..like_mixtral("granitemoe")
        },
    ),
    (
        "granitemoeshared",
        Family {
            reads_head_dim: false,
            finish: special::granite_shared,
            ..like_mixtral("granitemoehybrid")
        },
    ),
    (
        "granitemoehybrid",
        Family {
            reads_head_dim: false,
            dense_module: Some("mlp"),
            finish: special::granite_hybrid,
            ..like_mixtral("granitemoehybrid")
        },
    ),
    ("lfm2", like_lfm2("lfm2")),
    ("lfm2_moe", Family { dense_module: Some("feed_forward"), ..like_lfm2("lfm2_moe") }),
    (
        "gpt_oss",
        Family {
            head: Head::Separate,
            windows: Windows::Alternating,
            attention_bias: Some(true),
            activations: &[],
            expert_count: "num_local_experts",
            stack: "experts",
            finish: special::gpt_oss,
            ..like_llama("gpt_oss")
        },
    ),
    ("deepseek_v3", Family { finish: special::deepseek_v3, ..like_deepseek("deepseek_v3") }),
    (
        "glm4_moe",
        Family { scales_rope: false, finish: special::glm4_moe, ..like_deepseek("glm4_moe") },
    ),
    ("glm4_moe_lite", Family { finish: special::glm4_moe_lite, ..like_deepseek("glm4_moe_lite") }),
    (
        "nemotron_h",
        Family {
            stem: "backbone.",
            activations: &[("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")],
            projections: ["", "fc1", "fc2"],
            finish: special::nemotron_h,
            ..like_deepseek("nemotron_h")
        },
    ),
    ("mamba2", Family { stem: "backbone.", finish: special::mamba2, ..like_llama("mamba2") }),
];

pub fn knows(model_type: &str) -> bool {
    find(model_type).is_ok()
}

pub fn find(model_type: &str) -> Result<&'static Family> {
    let found = FAMILIES.iter().find(|(name, _)| *name == model_type);
    let unknown =
        || Fault::UnsupportedArchitecture.because(format!("mlx-lm has no {model_type} model"));
    found.map(|(_, family)| family).ok_or_else(unknown)
}
