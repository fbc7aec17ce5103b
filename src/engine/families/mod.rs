//! One file for each family of models. It reads the configuration, composes the model of blocks,
//! and says what llama.cpp has to be told.

mod blocks;
pub mod unknown;
mod wrapper;

use serde_json::Value;

use self::wrapper::Wrapper;
use super::base::error::{Fault, Result};
use super::base::names::excerpt;
use super::checkpoint::Checkpoint;
use super::spec::{self, Builder, Config, GgufSpec, ModelSpec};

macro_rules! families {
    ($($family:ident,)*) => {
        $(mod $family;)*
        pub const FAMILIES: &[&Family] = &[$(&$family::FAMILY),*];
    };
}

families! {
    llama,
    mistral,
    qwen2,
    qwen3,
    gemma3,
    phi3,
    gemma4,
    ministral3,
    qwen2_5_vl,
    qwen3_vl,
    granite,
    smollm3,
    olmo3,
    lfm2,
    muse_glimmer,
    qwen3_5,
    qwen3_moe,
    qwen3_5_moe,
    qwen3_next,
    qwen3_vl_moe,
    mixtral,
    glm4_moe,
    lfm2_moe,
    minimax_m2,
    qwen4_exp,
    gpt_oss,
    deepseek_v3,
    glm4_moe_lite,
    nemotron_h,
    granitemoehybrid,
    mamba2,
}

type Describe = fn(&Config, &mut GgufSpec) -> Result<()>;

pub struct Family {
    /// Of the language model, in `config.json`.
    pub model_type: &'static str,
    /// The multimodal models that hold one of these, unless they name another.
    pub wrappers: &'static [Wrapper],
    /// What transformers assumes where the configuration says nothing.
    defaults: fn() -> Value,
    /// Returns the logits.
    build: fn(&Config, &mut Builder) -> Result<spec::Value>,
    pub gguf: Option<Describe>,
}

/// A checkpoint whose tensors are those that its family and its configuration call for.
pub struct Recognized {
    pub family: &'static Family,
    /// The language model's.
    pub config: Config,
    pub spec: ModelSpec,
}

pub fn model_types() -> impl Iterator<Item = &'static str> {
    let of_family = |family: &&'static Family| {
        family.wrappers.iter().map(|wrapper| wrapper.model_type).chain([family.model_type])
    };
    FAMILIES.iter().flat_map(of_family)
}

/// The error says why the model can be neither run nor converted. It can still be quantized by the
/// rules of [`unknown`].
pub fn recognize(checkpoint: &Checkpoint) -> Result<Recognized> {
    let refuse = |what: &str| {
        Fault::UnsupportedArchitecture.because(format!(
            "{what}. effort=calibrated, evaluate, max_kl_divergence and converting to GGUF need a folder whose \
             `config.json` has one of these model types: {}. For GGUF, you can also send a float GGUF that \
             llama.cpp converted",
            Vec::from_iter(model_types()).join(", ")
        ))
    };
    let file = match (&checkpoint.config, &checkpoint.gguf) {
        (_, Some(_)) => return Err(refuse("this is a GGUF file")),
        (None, _) => return Err(refuse("this checkpoint has no `config.json`")),
        (Some(config), None) => config,
    };
    let (wrapper, settings) = wrapper::unwrap(file);
    let kind = &settings["model_type"];
    let family = FAMILIES.iter().find(|family| kind == family.model_type);
    let family = family
        .ok_or_else(|| refuse(&format!("the model type is {}", excerpt(&kind.to_string()))))?;
    let config = Config::new(settings, (family.defaults)());
    config.require("is_causal", true)?;
    if (family.defaults)().get("per_layer_config").is_none() {
        config.require("per_layer_config", serde_json::json!({}))?;
    }
    let layout = wrapper::layout(wrapper, file, &config, &checkpoint.tensors)?;
    let mut builder = Builder::new(&config, &checkpoint.tensors, layout)?;
    let logits = (family.build)(&config, &mut builder)?;
    Ok(Recognized { family, spec: builder.finish(family.model_type, logits)?, config })
}
