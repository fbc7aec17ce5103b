//! The tower of Qwen3-VL and Qwen3.5.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::Transform;

const LAYER: &Modules = &[
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
];
const ENDS: &Modules = &[
    ("pos_embed", "v.position_embd"),
    ("merger.norm", "v.post_ln"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
];
/// A DeepStack merger feeds one of the tower's layers to one of the language model's first.
const DEEPSTACK: &Modules = &[("norm", "norm"), ("linear_fc1", "fc1"), ("linear_fc2", "fc2")];

pub fn convert(towers: &mut Towers) -> Result<()> {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
        "patch_size": 16, "num_position_embeddings": 2304,
    });
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config, "hidden_act", "gelu_pytorch_tanh")?;
    GgufSpec::assume(&config, "spatial_merge_size", 2)?;
    let side = config.size("num_position_embeddings")?.isqrt() * config.size("patch_size")?;
    let epsilon = towers.language.epsilon();
    let vision = Vision::read(&config.with("image_size", side), epsilon.into())?;
    towers.describe_vision(&vision)?;
    towers.set("projector_type", "qwen3vl_merger");
    towers.set("use_gelu", true);
    towers.size("vision.spatial_merge_size", 2);

    towers.modules("visual.", "", ENDS)?;
    towers.layers("visual.blocks", "v", vision.layers, LAYER)?;
    let in_tower =
        |layer: &serde_json::Value| layer.as_u64().filter(|&it| it < vision.layers as u64);
    let mut tapped = config.list("deepstack_visual_indexes", in_tower)?.unwrap_or_default();
    // Qwen3.5 has kept the setting, but not the mergers.
    tapped.retain(|_| towers.has("visual.deepstack_merger_list."));
    GgufSpec::ensure(tapped.is_sorted_by(|a, b| a < b), "deepstack_visual_indexes")?;
    for (merger, layer) in tapped.iter().enumerate() {
        towers.modules(
            &format!("visual.deepstack_merger_list.{merger}."),
            &format!("v.deepstack.{layer}."),
            DEEPSTACK,
        )?;
    }
    let is_tapped = (0..vision.layers as u64).map(|layer| tapped.contains(&layer));
    towers.set("vision.is_deepstack_layers", Vec::from_iter(is_tapped));

    split_frames(towers, &vision)?;
    towers.carry("visual.patch_embed.proj.bias", "v.patch_embd.bias")
}

/// llama.cpp has no convolution over time, and adds one for each of a patch's two frames.
pub fn split_frames(towers: &mut Towers, vision: &Vision) -> Result<()> {
    let (hidden, patch) = (vision.hidden, vision.patch_size);
    let both =
        towers.take_shaped("visual.patch_embed.proj.weight", &[hidden, 3, 2, patch, patch])?;
    for (frame, name) in (0..).zip(["v.patch_embd.weight", "v.patch_embd.weight.1"]) {
        let steps = [
            Transform::Slice { axis: 2, range: frame..frame + 1, step: 1 },
            Transform::Reshape([hidden, 3, patch, patch].map(|extent| extent as u64).into()),
        ];
        towers.put(name, both.transformed(&steps)?);
    }
    Ok(())
}
