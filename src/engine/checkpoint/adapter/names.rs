//! Finds the base's tensor for a name in an adapter. An adapter has the names that its trainer gives
//! the modules as it runs them, which may differ from those in the base's files.

use std::collections::HashMap;

use crate::engine::tensor::Tensor;

const OUTER_MODULES: [&str; 4] = ["model", "language_model", "backbone", "llm"];
/// transformers leaves out this level of CLIP's and SigLIP's names where a model has one tower.
const TOWERS: [&str; 2] = ["vision_model", "text_model"];

/// A part of a name in transformers, Tinker or mlx-lm, and what files may have in its place.
const STORED_AS: [(&str, &str); 31] = [
    (".mlp.", ".block_sparse_moe."),
    (".mlp.", ".shared_mlp."),
    (".router.weight", ".router.layer.weight"),
    (".attn.", ".self_attn."),
    ("model.unembed_tokens.", "lm_head."),
    (".shared_mlp.down_proj.", ".shared_mlp.output_linear."),
    (".feed_forward.gate_proj.", ".feed_forward.w1."),
    (".feed_forward.down_proj.", ".feed_forward.w2."),
    (".feed_forward.up_proj.", ".feed_forward.w3."),
    (".self_attn.q_proj.linear.", ".attn.wq_du."),
    (".self_attn.k_proj.linear.", ".attn.wk_dv."),
    (".self_attn.v_proj.linear.", ".attn.wv_dv."),
    (".self_attn.o_proj.linear.", ".attn.wo_ud."),
    (".self_attn.o_proj.gate_proj.", ".attn.gate_attn."),
    (".self_attn.relative_position_bias.linear.", ".attn.wr_du."),
    (".self_attn.sink_proj.", ".attn.attn_sink_proj."),
    (".self_attn.forget_gate.", ".self_attn."),
    (".self_attn.indexer.", ".self_attn.index_"),
    ("vision_tower.layers.", "vision_tower.encoder.layers."),
    ("embed_vision.multimodal_embedder.", "embed_vision."),
    ("embed_vision.patch_", "vision_embedder.patch_"),
    ("embed_vision.pos_", "vision_embedder.pos_"),
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
    ("layers.", "encoder.layer."),
    (".attention.q_proj.", ".attention.attention.query."),
    (".attention.k_proj.", ".attention.attention.key."),
    (".attention.v_proj.", ".attention.attention.value."),
    (".attention.o_proj.", ".attention.output.dense."),
    (".mlp.fc1.", ".intermediate.dense."),
    (".mlp.fc2.", ".output.dense."),
];

/// Maps a name to its position among the base's tensors, or to `None` if several share it.
type Positions = HashMap<String, Option<usize>>;

pub struct BaseNames {
    exact: Positions,
    bare: Positions,
    /// This serves an adapter of a headless model, on weights that were saved with a task's head.
    without_first: Positions,
}

fn bare(name: &str) -> String {
    let parts = name.split('.').skip_while(|part| OUTER_MODULES.contains(part));
    Vec::from_iter(parts.filter(|part| !TOWERS.contains(part))).join(".")
}

fn without_first(name: &str) -> String {
    name.split_once('.').map_or("", |(_, rest)| rest).to_owned()
}

/// Splits a name at its first number: the stack of layers, the layer, and the rest.
pub fn layer_of(name: &str) -> Option<(&str, u64, &str)> {
    name.match_indices('.').find_map(|(dot, _)| {
        let (number, rest) = name[dot + 1..].split_once('.')?;
        Some((&name[..dot], number.parse().ok()?, rest))
    })
}

impl BaseNames {
    pub fn new(tensors: &[Tensor]) -> Self {
        let by = |key: fn(&str) -> String| {
            let mut positions = Positions::new();
            for (at, tensor) in tensors.iter().enumerate().filter(|(_, it)| it.unwanted.is_none()) {
                positions.entry(key(&tensor.name)).and_modify(|it| *it = None).or_insert(Some(at));
            }
            positions
        };
        Self { exact: by(str::to_owned), bare: by(bare), without_first: by(without_first) }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.find_as_spelled(name).or_else(|| {
            let mut spellings = vec![name.to_owned()];
            for (part, stored) in STORED_AS {
                let with_part = spellings.iter().filter(|name| name.contains(part));
                spellings.extend(Vec::from_iter(with_part.map(|it| it.replacen(part, stored, 1))));
                // A real name has a few spellings.
                spellings.truncate(32);
            }
            spellings[1..].iter().find_map(|name| self.find_as_spelled(name))
        })
    }

    fn find_as_spelled(&self, name: &str) -> Option<usize> {
        let found = (self.exact.get(name).or_else(|| self.bare.get(&bare(name))))
            .or_else(|| self.exact.get(&without_first(name)))
            .or_else(|| self.without_first.get(name));
        *found?
    }
}
