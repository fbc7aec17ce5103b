//! Gemma 4's vision tower, and the conformer with which its small models hear.

use serde_json::json;

use crate::engine::base::error::Result;
use crate::engine::ports::gguf::{GgufSpec, Modules, Towers, Vision};
use crate::engine::tensor::{Function, Transform};

const VISION_LAYER: &Modules = &[
    ("input_layernorm", "ln1"),
    ("post_attention_layernorm", "attn_post_norm"),
    ("pre_feedforward_layernorm", "ln2"),
    ("post_feedforward_layernorm", "ffn_post_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_out"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
const AUDIO_ENDS: &Modules = &[
    ("subsample_conv_projection.layer0.conv", "conv1d.0"),
    ("subsample_conv_projection.layer0.norm", "conv1d.0.norm"),
    ("subsample_conv_projection.layer1.conv", "conv1d.1"),
    ("subsample_conv_projection.layer1.norm", "conv1d.1.norm"),
    ("subsample_conv_projection.input_proj_linear", "input_projection"),
    ("output_proj", "pre_encode.out"),
];
const AUDIO_LAYER: &Modules = &[
    ("feed_forward1.pre_layer_norm", "ffn_norm"),
    ("feed_forward1.ffw_layer_1", "ffn_up"),
    ("feed_forward1.ffw_layer_2", "ffn_down"),
    ("feed_forward1.post_layer_norm", "ffn_post_norm"),
    ("norm_pre_attn", "attn_pre_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.relative_k_proj", "attn_k_rel"),
    ("self_attn.post", "attn_out"),
    ("norm_post_attn", "attn_post_norm"),
    // llama.cpp's `conv_norm` is not transformers'.
    ("lconv1d.pre_layer_norm", "conv_norm"),
    ("lconv1d.linear_start", "conv_pw1"),
    ("lconv1d.depthwise_conv1d", "conv_dw"),
    ("lconv1d.conv_norm", "norm_conv"),
    ("lconv1d.linear_end", "conv_pw2"),
    ("feed_forward2.pre_layer_norm", "ffn_norm_1"),
    ("feed_forward2.ffw_layer_1", "ffn_up_1"),
    ("feed_forward2.ffw_layer_2", "ffn_down_1"),
    ("feed_forward2.post_layer_norm", "ffn_post_norm_1"),
    ("norm_out", "ln2"),
];
/// llama.cpp asks for an image size, although this tower takes any.
pub const NOMINAL_IMAGE_SIZE: usize = 224;
pub const MEL_BINS: usize = 128;

pub fn convert(towers: &mut Towers) -> Result<()> {
    if towers.has("vision_tower.") {
        convert_vision(towers)?;
    }
    if towers.has("audio_tower.") { convert_audio(towers) } else { Ok(()) }
}

fn convert_vision(towers: &mut Towers) -> Result<()> {
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "patch_size": 16, "rms_norm_eps": 1e-6,
    });
    let config = towers.config("vision_config", defaults);
    GgufSpec::assume(&config, "hidden_activation", "gelu_pytorch_tanh")?;
    GgufSpec::assume(&config, "pooling_kernel_size", 3)?;
    let epsilon = config.number("rms_norm_eps")?;
    let vision = Vision::read(&config.with("image_size", NOMINAL_IMAGE_SIZE), epsilon)?;
    GgufSpec::assume(&config, "num_key_value_heads", vision.heads)?;
    GgufSpec::assume(&config, "head_dim", vision.hidden / vision.heads)?;
    towers.describe_vision(&vision)?;
    towers.set("vision.projector_type", "gemma4v");
    towers.set("use_gelu", true);

    towers.layers("vision_tower.encoder.layers", "v", vision.layers, VISION_LAYER)?;
    towers.module("embed_vision.embedding_projection", "mm.input_projection")?;
    towers
        .carry("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight")?;
    if config.flag("standardize")? {
        towers.carry("vision_tower.std_bias", "v.std_bias")?;
        towers.carry("vision_tower.std_scale", "v.std_scale")?;
    }
    // A matrix that reads a patch pixel by pixel becomes a convolution, which reads it by channel.
    towers.module("vision_tower.patch_embedder.input_proj", "v.patch_embd")?;
    let (hidden, patch) = (vision.hidden as u64, vision.patch_size as u64);
    let steps = [
        Transform::Reshape(vec![hidden, patch * patch, 3]),
        Transform::Transpose,
        Transform::Reshape(vec![hidden, 3, patch, patch]),
    ];
    towers.transform("v.patch_embd.weight", &[vision.hidden, 3 * vision.patch_size.pow(2)], &steps)
}

fn convert_audio(towers: &mut Towers) -> Result<()> {
    let defaults = json!({
        "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "conv_kernel_size": 5,
        "rms_norm_eps": 1e-6,
    });
    let config = towers.config("audio_config", defaults);
    let (hidden, layers) = (config.size("hidden_size")?, config.layer_count()?);
    let heads = config.divisor_of("num_attention_heads", hidden)?;
    let kernel = config.size("conv_kernel_size")?;
    towers.set("has_audio_encoder", true);
    towers.set("audio.projector_type", "gemma4a");
    towers.size("audio.projection_dim", towers.language.hidden);
    towers.size("audio.embedding_length", hidden);
    towers.size("audio.feed_forward_length", 4 * hidden);
    towers.size("audio.block_count", layers);
    towers.size("audio.attention.head_count", heads);
    towers.size("audio.num_mel_bins", MEL_BINS);
    towers.set("audio.attention.layer_norm_epsilon", config.number("rms_norm_eps")? as f32);

    towers.modules("audio_tower.", "a.", AUDIO_ENDS)?;
    towers.layers("audio_tower.layers", "a", layers, AUDIO_LAYER)?;
    towers.module("embed_audio.embedding_projection", "mm.a.input_projection")?;
    for layer in 0..layers {
        let matrix = Transform::Reshape(vec![hidden as u64, kernel as u64]);
        towers.transform(
            &format!("a.blk.{layer}.conv_dw.weight"),
            &[hidden, 1, kernel],
            &[matrix],
        )?;
        let scale = towers.take(&format!("audio_tower.layers.{layer}.self_attn.per_dim_scale"))?;
        let scale = scale.transformed(&[Transform::Map(Function::Softplus)])?;
        towers.put(&format!("a.blk.{layer}.per_dim_scale.weight"), scale);
    }
    Ok(())
}
