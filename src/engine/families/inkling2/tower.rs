//! Inkling 2's vision tower.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::Transform;

const BACKBONE: &str = "visual.backbone.";
const LAYER: &Modules = &[
    ("ln_1", "ln1"),
    ("ln_2", "ln2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];
const EMBEDDINGS: &Modules = &[
    ("class_embedding", "class_embd"),
    ("cls_position_embedding", "class_position_embd.weight"),
    ("position_embedding", "position_embd.weight"),
];

pub fn convert(towers: &mut Towers) -> Result<()> {
    let defaults = json!({
        "hidden_size": 1024, "num_hidden_layers": 23, "num_attention_heads": 16, "patch_size": 20,
        "mlp_ratio": 4.0, "posemb_grid_size": 32, "spatial_merge_size": 2, "layer_norm_eps": 1e-5,
    });
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config.rope_settings(), "rope_theta", 10_000.0)?;
    GgufSpec::assume(&config, "hidden_act", "gelu")?;
    let patch = config.size(config.spelling(&["native_patch_size", "patch_size"]))?;
    let hidden = config.size("hidden_size")?;
    let config = config
        .with("patch_size", patch)
        .with("image_size", patch * config.size("posemb_grid_size")?)
        .with_default("intermediate_size", (hidden as f64 * config.number("mlp_ratio")?) as u64);
    let vision = Vision::read(&config, config.number("layer_norm_eps")?)?;
    for key in ["image_mean", "image_std"] {
        towers.preprocessor = towers.preprocessor.with_default(key, vec![0.5; 3]);
    }
    towers.describe_vision(&vision)?;
    towers.needs_newer_build = true;
    towers.set("vision.projector_type", "inkling2v");
    let merged = config.size(config.spelling(&["adapter_merge_size", "spatial_merge_size"]))?;
    towers.size("vision.spatial_merge_size", merged);

    for (own, name) in EMBEDDINGS {
        towers.carry(&format!("{BACKBONE}embeddings.{own}"), &format!("v.{name}"))?;
    }
    // A patch is stored pixel by pixel, and llama.cpp convolves it channel by channel.
    let name = format!("{BACKBONE}embeddings.patch_embedding.weight");
    let patches = towers.take_shaped(&name, &[hidden, 3 * patch * patch])?;
    let [rows, side] = [hidden, patch].map(|size| size as u64);
    let by_channel = Transform::transpose_positions(1, [1, side * side, 3]);
    let kernels =
        patches.transformed(&[by_channel, Transform::Reshape(vec![rows, 3, side, side])])?;
    towers.put("v.patch_embd.weight", kernels);
    towers.module(&format!("{BACKBONE}ln_pre"), "v.pre_ln")?;
    towers.layers(&format!("{BACKBONE}layers"), "v", vision.layers, LAYER)?;
    for (layer, number) in (0..vision.layers).flat_map(|layer| [(layer, 1), (layer, 2)]) {
        let scales = format!("{BACKBONE}layers.{layer}.ls_{number}.gamma");
        towers.carry(&scales, &format!("v.blk.{layer}.ls{number}.weight"))?;
    }
    towers.modules("visual.", "mm.", &[("proj_in", "1"), ("proj_out", "2")])
}
