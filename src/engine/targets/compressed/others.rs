//! What transformers makes of models outside the known families, by their `model_type`.

/// How a model's results fare in transformers 5.21.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    Right,
    /// Its layers get other names as they are loaded, so no pattern can single one out.
    RightIfUniform,
    /// It reads its layers' `weight`, which only FP8 leaves them.
    RightInFp8,
    Never,
    Untested,
}

const TESTED: [(Loading, &str); 4] = [
    (
        Loading::Right,
        "albert bart bert camembert cohere cohere2 deberta-v2 distilbert electra exaone4 glm4 gpt_neox \
         m2m_100 marian mbart mpnet olmo olmo2 opt pegasus phi roberta stablelm starcoder2 whisper \
         xlm-roberta",
    ),
    (Loading::RightIfUniform, "beit vit"),
    (Loading::RightInFp8, "modernbert mt5 t5 umt5"),
    (Loading::Never, "dinov2"),
];
/// These are a tower and nothing else.
const VISION_ONLY: [&str; 3] = ["vit", "clip_vision_model", "siglip_vision_model"];

pub fn loading(kind: &str) -> Loading {
    let found = TESTED.iter().find(|(_, kinds)| kinds.split(' ').any(|tested| tested == kind));
    found.map_or(Loading::Untested, |&(loading, _)| loading)
}

pub fn is_vision_only(kind: &str) -> bool {
    VISION_ONLY.contains(&kind)
}

/// Whether this may be the module that a task's class puts around the base model. Loaders add it to
/// the names, or take it off, as their class needs.
pub fn is_base_prefix(kind: &str, module: &str) -> bool {
    module == kind.replace('-', "_")
        || ["transformer", "roberta", "deberta", "bert"].contains(&module)
}
