//! One file or folder for each family of models. It reads the configuration, composes the model of
//! blocks, and fills in a port for each kind of runtime. No other source names a family's model type.

mod bert;
mod blocks;
mod deepseek_v3;
mod deepseek_v32;
pub mod fusion;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod glm4_moe;
mod glm4_moe_lite;
mod glm5_next;
mod glm_moe_dsa;
mod gpt_oss;
mod granite;
mod granitemoe;
mod granitemoehybrid;
mod granitemoeshared;
mod inkling2;
mod inkling2_loop;
mod kimi_k2;
mod lfm2;
mod lfm2_moe;
mod llama;
mod mamba2;
mod minimax_m2;
mod minimax_m3;
mod ministral3;
mod mistral;
mod mixtral;
mod muse_glimmer;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod prelude;
mod qwen2;
mod qwen2_5_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen3_vl_moe;
mod qwen4;
mod qwen4_exp;
mod qwen4_moe;
pub mod reranker;
mod smollm3;
mod statistics;
pub mod tokenizers;
pub mod unknown;
mod wrapper;

use std::collections::BTreeSet;

use serde_json::Value;

pub use self::gemma3::tower::is_transposed_in_tower;
pub use self::statistics::holds_statistics;
pub use self::wrapper::Wrapper;
use super::base::error::{Error, Fault, Result};
use super::base::names::excerpt;
use super::checkpoint::{AdapterPort, Checkpoint, InputFile};
use super::ports::gguf::{DraftPort, GgufHeader, GgufPort, merged};
use super::ports::mlx::MlxPort;
use super::ports::serving::{ExpertLayout, ServingPort};
use super::spec::{self, Builder, Config, ModelSpec};
use super::tensor::Tensor;

pub const FAMILIES: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &gemma3::FAMILY,
    &phi3::FAMILY,
    &gemma4::FAMILY,
    &gemma4_unified::FAMILY,
    &ministral3::FAMILY,
    &qwen2_5_vl::FAMILY,
    &qwen3_vl::FAMILY,
    &granite::FAMILY,
    &smollm3::FAMILY,
    &olmo2::FAMILY,
    &olmo3::FAMILY,
    &lfm2::FAMILY,
    &muse_glimmer::FAMILY,
    &qwen3_5::FAMILY,
    &qwen3_moe::FAMILY,
    &qwen3_5_moe::FAMILY,
    &qwen3_next::FAMILY,
    &qwen3_vl_moe::FAMILY,
    &mixtral::FAMILY,
    &granitemoe::FAMILY,
    &granitemoeshared::FAMILY,
    &glm4_moe::FAMILY,
    &lfm2_moe::FAMILY,
    &minimax_m2::FAMILY,
    &minimax_m3::FAMILY,
    &qwen4_exp::FAMILY,
    &qwen4::FAMILY,
    &qwen4_moe::FAMILY,
    &gpt_oss::FAMILY,
    &inkling2::FAMILY,
    &inkling2_loop::FAMILY,
    &deepseek_v3::FAMILY,
    &glm4_moe_lite::FAMILY,
    &kimi_k2::FAMILY,
    &deepseek_v32::FAMILY,
    &glm_moe_dsa::FAMILY,
    &glm5_next::FAMILY,
    &nemotron_h::FAMILY,
    &granitemoehybrid::FAMILY,
    &mamba2::FAMILY,
    &bert::BERT,
    &bert::ROBERTA,
    &bert::XLM_ROBERTA,
];

pub struct Family {
    /// This is the language model's `model_type` in `config.json`.
    pub model_type: &'static str,
    /// These multimodal models hold this family's language model, unless they name another.
    pub wrappers: &'static [Wrapper],
    /// Returns what transformers assumes where the configuration says nothing.
    defaults: fn() -> Value,
    /// Returns the logits.
    build: fn(&Config, &mut Builder) -> Result<spec::Value>,
    pub gguf: GgufPort,
    /// This is `None` if mlx-lm has no such model.
    pub mlx: Option<MlxPort>,
    pub serving: ServingPort,
}

/// A checkpoint whose tensors are those that its family and its configuration call for.
pub struct Recognized {
    pub family: &'static Family,
    /// The multimodal model that holds the language model, if there is one.
    pub wrapper: Option<&'static Wrapper>,
    /// These are the language model's settings, without those of a wrapper.
    pub config: Config,
    pub spec: ModelSpec,
}

impl Family {
    /// Returns the model types of the family's wrappers, and then its own.
    pub fn model_types(&self) -> impl Iterator<Item = &'static str> {
        self.wrappers.iter().map(|wrapper| wrapper.model_type).chain([self.model_type])
    }

    /// Whether the family's models give embeddings or scores, and predict no next token.
    pub fn is_encoder(&self) -> bool {
        bert::ALL.iter().any(|family| family.model_type == self.model_type)
    }

    pub fn mlx_port(&self) -> Result<&MlxPort> {
        let message = || format!("mlx-lm has no {} model", self.model_type);
        self.mlx.as_ref().ok_or_else(|| Fault::UnsupportedArchitecture.because(message()))
    }
}

/// Reads a checkpoint's headers, and merges its adapter as the model's family requires.
pub fn open_checkpoint(files: Vec<InputFile>, state_key: Option<&str>) -> Result<Checkpoint> {
    Checkpoint::read(files, state_key, |model_type| match find_with_wrappers(model_type) {
        Some(family) if family.model_type == model_type => family.serving.adapters,
        // A wrapper's classes for tasks are its own.
        Some(family) => AdapterPort { has_text_task_classes: false, ..family.serving.adapters },
        None => unknown::adapter_port(model_type),
    })
}

/// Gives a tied embedding its own name, if the checkpoint stores it only as the head.
pub fn restore_tied_embedding(checkpoint: &mut Checkpoint) {
    if let Some((head, name)) = embedding_stored_as_head(checkpoint) {
        checkpoint.tensors[head].rename(|_| name.clone());
        checkpoint.sort_renamed();
    }
}

/// safetensors' `save_model` keeps only the head of a tied pair. Returns that tensor's position,
/// and the embedding's name, if renaming it completes the model.
pub fn embedding_stored_as_head(checkpoint: &Checkpoint) -> Option<(usize, String)> {
    let tensors = &checkpoint.tensors;
    let head = tensors.iter().position(|tensor| tensor.name.ends_with("lm_head.weight"))?;
    let (stem, _) = wrapper::stem(tensors);
    let names =
        ["embed_tokens", "embeddings", "embedding"].map(|module| format!("{stem}{module}.weight"));
    tensors.iter().all(|tensor| !names.contains(&tensor.name)).then_some(())?;
    let completes = |name: &String| {
        let mut renamed = checkpoint.clone();
        renamed.tensors[head].name.clone_from(name);
        recognize(&renamed).is_ok()
    };
    names.into_iter().find(completes).map(|name| (head, name))
}

/// The error says why the model can be neither run nor converted. It can still be quantized by the
/// rules of [`unknown`].
pub fn recognize(checkpoint: &Checkpoint) -> Result<Recognized> {
    match (&checkpoint.config, &checkpoint.gguf) {
        (_, Some(_)) => Err(Fault::UnsupportedArchitecture.because(
            "a GGUF input can be calibrated or evaluated only with format=gguf, and cannot be converted to MLX; \
             for those, send the model's folder",
        )),
        (None, _) => Err(refuse("this checkpoint has no `config.json`")),
        (Some(config), None) => build(config, &checkpoint.tensors, WeightSource::Stored),
    }
}

/// Builds the model that the settings describe, without looking for its weights. `optional` lists
/// the tensors that it has although no setting says so.
pub fn from_config_only(settings: &Value, optional: &[Tensor]) -> Result<Recognized> {
    build(settings, optional, WeightSource::Elsewhere)
}

/// Works like [`from_config_only`], but stacks the experts if transformers saves them stacked.
pub fn from_config_as_saved(settings: &Value, optional: &[Tensor]) -> Result<Recognized> {
    build(settings, optional, WeightSource::ToBeSaved)
}

#[derive(Clone, Copy, PartialEq)]
enum WeightSource {
    Stored,
    Elsewhere,
    ToBeSaved,
}

/// Returns the family that reads a GGUF file, and the `config.json` that its metadata implies.
pub fn read_gguf(header: &GgufHeader) -> Result<(&'static Family, Value)> {
    let architecture = header.metadata.architecture();
    let readers = FAMILIES.iter().filter_map(|&family| Some((family, family.gguf.read?)));
    let found = readers.clone().find(|(family, _)| {
        family.gguf.architectures.contains(&architecture) && (family.gguf.claims)(header)
    });
    let Some((family, read)) = found else {
        let known = BTreeSet::from_iter(readers.flat_map(|(family, _)| family.gguf.architectures));
        let known = Vec::from_iter(known.into_iter().copied()).join(", ");
        let message =
            format!("its architecture is `{}`, and quantd runs {known}", excerpt(architecture));
        return Err(Fault::UnsupportedArchitecture.because(message));
    };
    Ok((family, merged(header.common_settings(family.model_type), read(header)?)))
}

pub fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().copied().find(|family| family.model_type == model_type)
}

fn find_with_wrappers(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().copied().find(|family| family.model_types().any(|known| known == model_type))
}

/// Whether this is the type of a known language model.
pub fn is_known(model_type: &str) -> bool {
    find_with_wrappers(model_type).is_some_and(|family| !family.is_encoder())
}

/// Whether the settings or the metadata name the family of an encoder.
pub fn is_encoder(checkpoint: &Checkpoint) -> bool {
    let is_named = |family: &&Family| match (&checkpoint.gguf, &checkpoint.config) {
        (Some(metadata), _) => family.gguf.architectures.contains(&metadata.architecture()),
        (_, config) => config.as_ref().is_some_and(|it| it["model_type"] == family.model_type),
    };
    bert::ALL.iter().any(is_named)
}

fn refuse(what: &str) -> Error {
    Fault::UnsupportedArchitecture.because(format!(
        "{what}. effort=calibrated, evaluate, max_kl_divergence and converting to GGUF or MLX need a folder whose \
         `config.json` has one of these model types: {}. For GGUF, you can also send a float GGUF that \
         llama.cpp converted",
        Vec::from_iter(FAMILIES.iter().flat_map(|family| family.model_types())).join(", ")
    ))
}

/// Builds a model's draft layer as a model of its own. `tensors` are the draft's, with the embedding
/// and the head, which it may share. Without any, the draft is built from the settings alone.
pub fn build_draft(
    port: &DraftPort,
    file: &Value,
    tensors: &[Tensor],
    shared: &[&str],
) -> Result<Recognized> {
    let weights = if tensors.is_empty() { WeightSource::Elsewhere } else { WeightSource::Stored };
    build_with(file, tensors, weights, |_, config, model| {
        model.under("", |model| shared.iter().for_each(|name| model.ignore(name)));
        (port.build)(config, model)
    })
}

fn build(file: &Value, tensors: &[Tensor], weights: WeightSource) -> Result<Recognized> {
    build_with(file, tensors, weights, |family, config, model| (family.build)(config, model))
}

fn build_with(
    file: &Value,
    tensors: &[Tensor],
    weights: WeightSource,
    compose: impl FnOnce(&Family, &Config, &mut Builder) -> Result<spec::Value>,
) -> Result<Recognized> {
    let (wrapper, settings) = wrapper::unwrap(file);
    let kind = &settings["model_type"];
    let family = kind.as_str().and_then(find);
    let family = family
        .ok_or_else(|| refuse(&format!("the model type is {}", excerpt(&kind.to_string()))))?;
    let config = Config::new(settings, (family.defaults)());
    if (family.defaults)().get("per_layer_config").is_none() {
        config.require("per_layer_config", serde_json::json!({}))?;
    }
    let layout = wrapper::layout(wrapper, file, &config, tensors)?;
    let mut builder = Builder::new(&config, tensors, layout)?;
    builder.is_config_only = weights != WeightSource::Stored;
    let has_stacks = family.serving.experts != ExpertLayout::Split
        || family.mlx.as_ref().is_some_and(|port| port.needs_stacked_experts);
    builder.stacks_experts = weights == WeightSource::ToBeSaved && has_stacks;
    let logits = compose(family, &config, &mut builder)?;
    Ok(Recognized { family, wrapper, spec: builder.finish(family.model_type, logits)?, config })
}
