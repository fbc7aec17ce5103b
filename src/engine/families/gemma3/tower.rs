//! Gemma 3's SigLIP tower.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::containers::gguf::Metadata;
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::{Function, Tensor, Transform};

const ENDS: &Modules = &[
    ("embeddings.patch_embedding", "patch_embd"),
    ("embeddings.position_embedding", "position_embd"),
    ("post_layernorm", "post_ln"),
];
const LAYER: &Modules = &[
    ("layer_norm1", "ln1"),
    ("layer_norm2", "ln2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
];
/// The side of the square of patches that llama.cpp pools into a token, unless it is told another.
const USUAL_POOLING: usize = 4;
const PROJECTION: &str = "mm.input_projection.weight";

/// Whether llama.cpp transposes the tensor as it runs, which it cannot do in BF16 or in blocks.
pub fn is_transposed_in_tower(metadata: &Metadata, tensor: &Tensor) -> bool {
    tensor.name == PROJECTION && metadata.text("clip.projector_type") == Some("gemma3")
}

pub fn convert(towers: &mut Towers) -> Result<()> {
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6,
    });
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config, "hidden_act", "gelu_pytorch_tanh")?;
    let vision = Vision::read(&config, config.number("layer_norm_eps")?)?;
    towers.describe_vision(&vision)?;
    towers.set("projector_type", "gemma3");
    towers.set("use_gelu", true);
    let tokens =
        towers.file.with_default("mm_tokens_per_image", 256).size("mm_tokens_per_image")?;
    let pooling = vision.image_size / vision.patch_size / tokens.isqrt();
    GgufSpec::ensure(pooling > 0, "mm_tokens_per_image")?;
    if pooling != USUAL_POOLING {
        towers.size("vision.projector.scale_factor", pooling);
    }

    towers.modules("vision_tower.", "v.", ENDS)?;
    towers.layers("vision_tower.encoder.layers", "v", vision.layers, LAYER)?;
    towers.ignore("vision_tower.head.");
    towers.carry("multi_modal_projector.mm_input_projection_weight", PROJECTION)?;
    towers.module("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm")?;
    towers.transform(
        "mm.soft_emb_norm.weight",
        &[vision.hidden],
        &[Transform::Map(Function::Add(1.0))],
    )
}
