//! Tells what a tensor is for from its name alone, for a model of no known family.

use crate::engine::base::Reason;
use crate::engine::checkpoint::AdapterPort;
use crate::engine::spec::Purpose;

const EMBEDDINGS: [&str; 5] = ["wte", "wpe", "shared", "token_embd", "relative_attention_bias"];
const HEADS: [&str; 5] =
    ["lm_head", "embed_out", "output_layer", "output_projection", "vocab_projector"];
/// These name a head only at the top of a model: every BERT layer has an `output` too.
const TOP_LEVEL_HEADS: [&str; 6] = ["output", "head", "classifier", "score", "proj_out", "decoder"];
const ROUTERS: [&str; 4] = ["gate", "router", "shared_expert_gate", "wg"];
const TOWERS: [&str; 9] = [
    "vision_tower",
    "vision_model",
    "visual",
    "vision_encoder",
    "vit",
    "audio_tower",
    "multi_modal_projector",
    "mm_projector",
    "connector",
];
/// These model types are a tower and nothing else.
const VISION_ONLY: [&str; 3] = ["vit", "clip_vision_model", "siglip_vision_model"];
/// These model types stack their experts as `[experts, outputs, inputs]`, with the gate's rows first.
pub const WITH_PLAIN_STACKS: [&str; 2] = ["qwen2_moe", "qwen3_moe"];

/// Works like [`purpose`], except that a vision-only model's layers do not count as a tower's.
pub fn purpose_in(model_type: &str, name: &str) -> Option<Purpose> {
    let within = name.split_once('.').filter(|_| VISION_ONLY.contains(&model_type));
    purpose(within.filter(|(outer, _)| tower(outer).is_some()).map_or(name, |(_, within)| within))
}

pub fn adapter_port(model_type: &str) -> AdapterPort {
    const POOLED: &str = "albert bert deberta deberta-v2";
    const IRREGULARLY_TIED: &str =
        "biogpt blt git gpt_neox gpt_neox_japanese modernbert-decoder rwkv trocr whisper xlm xlnet";
    let is_among = |types: &str| types.split(' ').any(|listed| listed == model_type);
    AdapterPort {
        classifies_through_pooler: is_among(POOLED),
        has_irregular_ties: is_among(IRREGULARLY_TIED),
        ..AdapterPort::USUAL
    }
}

/// Whether this may be the module that a task's class puts around the base model. Loaders add it to
/// the names, or take it off, as their class needs.
pub fn is_base_prefix(model_type: &str, module: &str) -> bool {
    module == model_type.replace('-', "_")
        || ["transformer", "roberta", "deberta", "bert"].contains(&module)
}

/// Classifies a matrix. Returns `None` outside the numbered layers, where a matrix is as likely to
/// be an embedding of some other name as a linear layer.
pub fn purpose(name: &str) -> Option<Purpose> {
    let module = name.strip_suffix(".weight").unwrap_or(name);
    let parts: Vec<_> = module.split('.').collect();
    let last = parts[parts.len() - 1];
    match sensitive(name) {
        Some(Reason::OutputHead) => Some(Purpose::Head),
        Some(_) => Some(Purpose::Embedding),
        None if ROUTERS.contains(&last) || parts.contains(&"router") => Some(Purpose::Router),
        None if last.contains("norm") => Some(Purpose::NotLinear),
        None if tower(module).is_some() => Some(Purpose::Tower),
        None => parts.iter().any(|part| part.parse::<u32>().is_ok()).then_some(Purpose::Linear),
    }
}

/// Returns the part of a module's name that puts it in a vision or audio tower.
pub fn tower(module: &str) -> Option<&str> {
    module.split('.').find(|part| TOWERS.contains(part))
}

/// Finds embeddings and output heads, which lose far more quality below 8 bits than other layers.
pub fn sensitive(name: &str) -> Option<Reason> {
    let name = name.to_lowercase();
    let module = name.strip_suffix(".weight").unwrap_or(&name);
    let last = module.rsplit('.').next().unwrap_or(module);
    let is_head = module.split('.').any(|part| HEADS.contains(&part))
        || TOP_LEVEL_HEADS.contains(&module)
        || module.ends_with("predictions.decoder");
    let is_embedding = module.contains("embed")
        || EMBEDDINGS.contains(&last)
        || last.split('_').any(|word| word == "emb");
    if is_head { Some(Reason::OutputHead) } else { is_embedding.then_some(Reason::Embedding) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_and_embeddings_are_told_from_ordinary_layers() {
        let cases = [
            ("wte.weight", Some(Reason::Embedding)),
            ("model.embed_tokens.weight", Some(Reason::Embedding)),
            ("Embeddings.Word_Embeddings.weight", Some(Reason::Embedding)),
            ("tok_emb.weight", Some(Reason::Embedding)),
            ("lm_head.weight", Some(Reason::OutputHead)),
            ("output.weight", Some(Reason::OutputHead)),
            ("encoder.layer.0.output.dense.weight", None),
            ("layers.0.mlp.shared_expert.up_proj.weight", None),
            ("ensemble.member.weight", None),
        ];
        for (name, role) in cases {
            assert_eq!(sensitive(name), role, "{name}");
        }
    }
}
