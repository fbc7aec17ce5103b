//! Mistral 3's Pixtral tower.

use serde_json::{Value, json};

use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::{side_files, tokenizer};
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::{Tensor, Transform};

const ENDS: &Modules = &[("patch_conv", "patch_embd"), ("ln_pre", "pre_ln")];
const LAYER: &Modules = &[
    ("attention_norm", "ln1"),
    ("ffn_norm", "ln2"),
    ("attention.q_proj", "attn_q"),
    ("attention.k_proj", "attn_k"),
    ("attention.v_proj", "attn_v"),
    ("attention.o_proj", "attn_out"),
    ("feed_forward.gate_proj", "ffn_gate"),
    ("feed_forward.up_proj", "ffn_up"),
    ("feed_forward.down_proj", "ffn_down"),
];
const PROJECTOR: &Modules = &[
    ("norm", "input_norm"),
    ("patch_merger.merging_layer", "patch_merger"),
    ("linear_1", "1"),
    ("linear_2", "2"),
];
/// The token that ends each row of an image.
const IMAGE_BREAK: &str = "[IMG_BREAK]";

pub fn convert(towers: &mut Towers) -> Result<()> {
    let defaults = json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 1024, "patch_size": 16, "hidden_act": "gelu",
    });
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config.rope_settings(), "rope_theta", 10_000.0)?;
    GgufSpec::assume(&towers.file, "projector_hidden_act", "gelu")?;
    GgufSpec::assume(&towers.file, "vision_feature_layer", -1)?;
    let vision = Vision::read(&config, 1e-5)?;
    towers.describe_vision(&vision)?;
    towers.set("projector_type", "pixtral");
    towers.set(config.choice("hidden_act", &[("gelu", "use_gelu"), ("silu", "use_silu")])?, true);
    let merged = towers.file.with_default("spatial_merge_size", 2).size("spatial_merge_size")?;
    towers.size("vision.spatial_merge_size", merged);

    towers.modules("vision_tower.", "v.", ENDS)?;
    towers.layers("vision_tower.transformer.layers", "v", vision.layers, LAYER)?;
    towers.modules("multi_modal_projector.", "mm.", PROJECTOR)?;
    // llama.cpp rotates neighbouring rows, and not the halves of a head.
    let head_dim = vision.hidden / vision.heads;
    GgufSpec::ensure(head_dim.is_multiple_of(2), "num_attention_heads")?;
    let interleave =
        [Transform::transpose_positions(0, [vision.heads as u64, 2, head_dim as u64 / 2])];
    for layer in 0..vision.layers {
        for part in ["q", "k"] {
            towers.transform(
                &format!("v.blk.{layer}.attn_{part}.weight"),
                &[vision.hidden; 2],
                &interleave,
            )?;
        }
    }
    let row = image_break(towers)?;
    towers.put("v.token_embd.img_break", row);
    Ok(())
}

/// Returns the embedding of [`IMAGE_BREAK`], which llama.cpp itself puts between an image's rows.
fn image_break(towers: &Towers) -> Result<Tensor> {
    let definition = tokenizer::definition(towers.side_files)?;
    let added: AddedTokens =
        definition.as_ref().map(side_files::read_json).transpose()?.unwrap_or_default();
    let token = added.added_tokens.iter().find(|token| token["content"] == IMAGE_BREAK);
    let id = token.and_then(|token| token["id"].as_u64());
    let id = id.filter(|&id| id < towers.language.vocabulary as u64).ok_or_else(|| {
        Fault::UnsupportedTokenizer.because(format!("the tokenizer has no `{IMAGE_BREAK}`"))
    })?;
    let row = towers.embedding.transformed(&[Transform::Index(id)])?;
    Ok(Tensor { name: IMAGE_BREAK.into(), stored_name: None, stored_bytes: 0, ..row })
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct AddedTokens {
    added_tokens: Vec<Value>,
}
