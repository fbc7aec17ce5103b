//! Kimi K2, which is DeepSeek-V3 under another name. K2.5 to K2.7 add a vision tower.

use super::deepseek_v3;
use super::prelude::*;

pub const FAMILY: Family = Family {
    model_type: "kimi_k2",
    wrappers: &[Wrapper { model_type: "kimi_k25", ties_head: true, towers: None }],
    gguf: GgufPort { read: None, ..deepseek_v3::FAMILY.gguf },
    mlx: Some(MlxPort { released_stem: "language_model.model.", ..deepseek_v3::MLX }),
    ..deepseek_v3::FAMILY
};
