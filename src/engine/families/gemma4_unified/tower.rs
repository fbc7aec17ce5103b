//! The projections that stand in for a vision and an audio tower.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::families::gemma4::tower::{MEL_BINS, NOMINAL_IMAGE_SIZE};
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::Transform;

const PATCH_EMBEDDER: &Modules = &[
    ("patch_ln1", "patch_norm.1"),
    ("patch_dense", "patch_embd"),
    ("patch_ln2", "patch_norm.2"),
    ("pos_norm", "patch_norm.3"),
];
/// The converter writes this epsilon, whatever the configuration says.
const EPSILON: f64 = 1e-6;

pub fn convert(towers: &mut Towers) -> Result<()> {
    towers.needs_newer_build = true;
    if towers.has("vision_embedder.") {
        convert_vision(towers)?;
    }
    if towers.has("embed_audio.") { convert_audio(towers) } else { Ok(()) }
}

fn convert_vision(towers: &mut Towers) -> Result<()> {
    let defaults = json!({"mm_embed_dim": 3840, "mm_posemb_size": 1120, "patch_size": 16});
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config, "pooling_kernel_size", 3)?;
    GgufSpec::assume(&config, "rms_norm_eps", EPSILON)?;
    let hidden = config.size("mm_embed_dim")?;
    let patch_size = config.size_up_to("patch_size", 256)?;
    towers.describe_vision(&Vision {
        image_size: NOMINAL_IMAGE_SIZE,
        patch_size,
        hidden,
        intermediate: 0,
        layers: 0,
        heads: 0,
        epsilon: EPSILON,
    })?;
    towers.set("vision.projector_type", "gemma4uv");
    towers.set("use_gelu", true);
    towers.modules("vision_embedder.", "v.", PATCH_EMBEDDER)?;
    towers.module("embed_vision.embedding_projection", "mm.input_projection")?;

    // transformers reads a patch pixel by pixel, and llama.cpp by channel.
    let pixels = (3 * patch_size).pow(2);
    let by_channel = |axis| [Transform::transpose_positions(axis, [1, pixels as u64, 3])];
    towers.transform("v.patch_embd.weight", &[hidden, 3 * pixels], &by_channel(1))?;
    towers.transform("v.patch_norm.1.weight", &[3 * pixels], &by_channel(0))?;
    towers.transform("v.patch_norm.1.bias", &[3 * pixels], &by_channel(0))?;

    // llama.cpp wants one table for each of the two axes.
    let positions = config.size_up_to("mm_posemb_size", 1 << 16)?;
    let table = towers.take_shaped("vision_embedder.pos_embedding", &[positions, 2, hidden])?;
    let [positions, hidden] = [positions, hidden].map(|size| size as u64);
    let by_axis = [
        Transform::Reshape(vec![2 * positions, hidden]),
        Transform::transpose_positions(0, [1, positions, 2]),
        Transform::Reshape(vec![2, positions, hidden]),
    ];
    towers.put("v.position_embd.weight", table.transformed(&by_axis)?);
    Ok(())
}

fn convert_audio(towers: &mut Towers) -> Result<()> {
    let config = towers.config("audio_config", json!({"audio_embed_dim": 640}));
    GgufSpec::assume(&config, "rms_norm_eps", EPSILON)?;
    towers.set("has_audio_encoder", true);
    towers.set("audio.projector_type", "gemma4ua");
    towers.size("audio.projection_dim", towers.language.hidden);
    towers.size("audio.embedding_length", config.size("audio_embed_dim")?);
    towers.size("audio.feed_forward_length", 0);
    towers.size("audio.block_count", 0);
    towers.size("audio.attention.head_count", 0);
    towers.size("audio.num_mel_bins", MEL_BINS);
    towers.set("audio.attention.layer_norm_epsilon", EPSILON as f32);
    towers.module("embed_audio.embedding_projection", "mm.a.input_projection")
}
