//! The architectures that can be converted to GGUF and, but for Gemma, run. To add one, add a row.

/// A Hugging Face module's name, and GGUF's for it.
type Names = &'static [(&'static str, &'static str)];

pub struct Architecture {
    /// In `config.json`.
    pub model_types: &'static [&'static str],
    /// llama.cpp's name, which prefixes the settings.
    pub name: &'static str,
    /// The modules of a layer besides [`LAYER`].
    pub norms: Names,
    /// Whether the queries, keys and values must have a bias, may have one, or cannot.
    pub attention_bias: Option<bool>,
    /// llama.cpp rotates neighbouring rows of the queries and keys, and not the halves of a head.
    pub interleaves_rows: bool,
    /// Its norms are stored less one, and some layers see only a window.
    pub is_gemma: bool,
    pub activation: &'static [&'static str],
    /// What transformers assumes where the configuration says nothing.
    pub head_dim: Option<u64>,
    pub rope_theta: f64,
    pub ties_head: bool,
}

pub const OUTSIDE_LAYERS: Names =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

pub const LAYER: Names = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

const LLAMA: Architecture = Architecture {
    model_types: &["llama", "mistral"],
    name: "llama",
    norms: &[("post_attention_layernorm", "ffn_norm")],
    attention_bias: None,
    interleaves_rows: true,
    is_gemma: false,
    activation: &["silu"],
    head_dim: None,
    rope_theta: 1e4,
    ties_head: false,
};

pub const ARCHITECTURES: [Architecture; 4] = [
    LLAMA,
    Architecture {
        model_types: &["qwen2"],
        name: "qwen2",
        attention_bias: Some(true),
        interleaves_rows: false,
        ..LLAMA
    },
    Architecture {
        model_types: &["qwen3"],
        name: "qwen3",
        norms: &[
            ("post_attention_layernorm", "ffn_norm"),
            ("self_attn.q_norm", "attn_q_norm"),
            ("self_attn.k_norm", "attn_k_norm"),
        ],
        attention_bias: Some(false),
        interleaves_rows: false,
        head_dim: Some(128),
        ..LLAMA
    },
    Architecture {
        model_types: &["gemma3_text"],
        name: "gemma3",
        norms: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
            ("self_attn.q_norm", "attn_q_norm"),
            ("self_attn.k_norm", "attn_k_norm"),
        ],
        attention_bias: Some(false),
        interleaves_rows: false,
        is_gemma: true,
        activation: &["gelu_pytorch_tanh", "gelu_new"],
        head_dim: Some(256),
        rope_theta: 1e6,
        ties_head: true,
    },
];
