//! Gemma 4 in mlx-lm.

use crate::engine::families::gemma3;
use crate::engine::families::prelude::*;

pub const PORT: MlxPort =
    MlxPort { model_type: "gemma4_text", stack: "experts.switch_glu", describe, ..gemma3::MLX };

fn describe(settings: &mut MlxConfig) -> Result<()> {
    let keys = [
        (true, ["head_dim", "num_key_value_heads"]),
        (false, ["global_head_dim", "num_global_key_value_heads"]),
    ];
    for (slides, [head_dim, key_heads]) in keys {
        let layers =
            settings.layers.iter().flatten().filter(|layer| layer.window.is_some() == slides);
        let mut sizes = Vec::from_iter(layers.map(|layer| (layer.head_dim, layer.key_heads)));
        sizes.dedup();
        MlxConfig::ensure(sizes.len() <= 1, "per_layer_config")?;
        for sizes in sizes {
            (settings.file[head_dim], settings.file[key_heads]) = (json!(sizes.0), json!(sizes.1));
        }
    }
    let has_one_count =
        settings.file["num_key_value_heads"] == settings.file["num_global_key_value_heads"];
    MlxConfig::ensure(
        has_one_count || settings.config.flag("attention_k_eq_v")?,
        "per_layer_config",
    )?;
    settings.file["rope_parameters"] = json!({"sliding_attention": settings.rope_parameters(true)?, "full_attention": settings.rope_parameters(false)?});
    settings.remove(&["per_layer_config", "rope_scaling"]);
    settings.fill(json!({
        "final_logit_softcapping": null,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": false,
    }));
    Ok(())
}
