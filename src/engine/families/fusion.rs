//! Which matrices servers fuse into one layer.

use super::FAMILIES;

/// vLLM reads gpt-oss's quantized experts only under its own names. The first matrix has the gate's
/// rows and the up projection's in turn.
pub const INTERLEAVED: [&str; 2] = ["w13_weight", "w2_weight"];

/// Servers join each set into one layer, which then has one scheme and one global scale.
const FUSED: [&[&str]; 7] = [
    &["q_proj", "k_proj", "v_proj"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["wq", "wk", "wv"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["in_proj_qkv", "in_proj_z"],
    &["in_proj_b", "in_proj_a"],
];

pub fn is_interleaved(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, last)| INTERLEAVED.contains(&last))
}

/// Weights that are fused into one layer have the same key.
pub fn sibling_key(name: &str) -> Option<(&str, usize)> {
    let (parent, last) = name.strip_suffix(".weight")?.rsplit_once('.')?;
    let mut own_sets = FAMILIES.iter().filter_map(|family| family.serving.fused);
    if own_sets.any(|(module, set)| parent.ends_with(module) && set.contains(&last)) {
        return Some((parent, FUSED.len()));
    }
    FUSED.iter().position(|set| set.contains(&last)).map(|set| (parent, set))
}

/// Weights that need one scheme have the same key: fused siblings, or a layer's experts.
pub fn fusion_key(name: &str) -> Option<(&str, usize)> {
    let is_weight = name.ends_with(".weight") || is_interleaved(name);
    let experts = name.split_once(".experts.").filter(|_| is_weight);
    experts.map(|(layer, _)| (layer, usize::MAX)).or(sibling_key(name))
}

/// Whether another matrix comes after this one in a fused layer.
pub fn is_followed_when_fused(name: &str) -> bool {
    let last = name.strip_suffix(".weight").and_then(|module| module.rsplit('.').next());
    last.is_some_and(|last| FUSED.iter().any(|set| set[..set.len() - 1].contains(&last)))
}
