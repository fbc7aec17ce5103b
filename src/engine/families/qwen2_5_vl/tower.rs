//! The tower of Qwen2.5-VL, most of whose layers attend within windows.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::families::qwen3_vl::tower::split_frames;
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::Transform;

const LAYER: &Modules = &[
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.proj", "attn_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
const MERGER: &Modules = &[("ln_q", "v.post_ln"), ("mlp.0", "mm.0"), ("mlp.2", "mm.2")];
const EPSILON: f64 = 1e-6;

pub fn convert(towers: &mut Towers) -> Result<()> {
    // The tower takes any size of image, and llama.cpp wants one named.
    let defaults = json!({
        "hidden_size": 3584, "intermediate_size": 3420, "num_hidden_layers": 32, "num_attention_heads": 16,
        "patch_size": 14, "image_size": 560, "fullatt_block_indexes": [7, 15, 23, 31],
    });
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config, "hidden_act", "silu")?;
    GgufSpec::assume(&config, "spatial_merge_size", 2)?;
    GgufSpec::assume(&config, "window_size", 112)?;
    let vision = Vision::read(&config, EPSILON)?;
    let full = config.list("fullatt_block_indexes", |layer| Some(layer.as_u64()? as usize))?;
    let full = full.unwrap_or_default();
    let period = full.first().map_or(vision.layers, |&first| first.min(vision.layers)) + 1;
    let periodic = (period - 1..vision.layers).step_by(period);
    GgufSpec::ensure(
        periodic.eq(full.into_iter().filter(|&it| it < vision.layers)),
        "fullatt_block_indexes",
    )?;
    towers.describe_vision(&vision)?;
    towers.set("projector_type", "qwen2.5vl_merger");
    towers.set("use_silu", true);
    towers.size("vision.n_wa_pattern", period);

    towers.modules("visual.merger.", "", MERGER)?;
    towers.layers("visual.blocks", "v", vision.layers, LAYER)?;
    let hidden = vision.hidden;
    for layer in 0..vision.layers {
        for (kind, shape) in [("weight", &[3 * hidden, hidden][..]), ("bias", &[3 * hidden])] {
            let all =
                towers.take_shaped(&format!("visual.blocks.{layer}.attn.qkv.{kind}"), shape)?;
            for (first, part) in (0..).step_by(hidden).zip(["q", "k", "v"]) {
                let rows = Transform::rows(first..first + hidden as u64);
                towers.put(&format!("v.blk.{layer}.attn_{part}.{kind}"), all.transformed(&[rows])?);
            }
        }
    }
    split_frames(towers, &vision)
}
