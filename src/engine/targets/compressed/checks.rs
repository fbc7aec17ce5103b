//! Finds, from headers alone, what would keep a folder from loading or make it load wrong.

use std::collections::{BTreeMap, BTreeSet};

use super::serving::tiles_divide_inputs;
use super::{LoaderView, config, layout, loaders, model};
use crate::engine::base::error::Fault;
use crate::engine::base::names::{self, excerpt};
use crate::engine::checkpoint::uses_conv1d;
use crate::engine::families::fusion::fusion_key;
use crate::engine::options::{Activations, Options, Scheme};
use crate::engine::recipe::presets::DEFAULT_GROUPS;
use crate::engine::recipe::{Findings, PlannedTensor, Recipe, names_where};
use crate::engine::tensor::Tensor;

/// With tensor parallelism these are split along their inputs, and all others along their outputs.
const ROW_PARALLEL: [&str; 10] = [
    "o_proj",
    "down_proj",
    "w2",
    "wo",
    "out_proj",
    "dense",
    "dense_4h_to_h",
    "fc2",
    "output_linear",
    "w2_weight",
];
const GPU_COUNTS: [u64; 5] = [1, 2, 4, 8, 16];
const OWN_FORMAT: &str = "use format=safetensors, which takes any model";

fn splits_inputs(tensor: &Tensor) -> bool {
    let last = model::module(tensor).and_then(|module| module.rsplit('.').next());
    last.is_some_and(|last| ROW_PARALLEL.contains(&last))
}

/// Whether groups of this size divide each GPU's share of a row.
fn group_fits(tensor: &Tensor, group: u64, gpus: u64) -> bool {
    tensor.shape[1].is_multiple_of(group * if splits_inputs(tensor) { gpus } else { 1 })
}

/// Marlin orders the scales of an expert's first matrix by the width of its second. So it computes
/// wrongly, with no error, if a GPU's share of a row is one group in one of them but not in the other.
fn confuses_marlin<'a>(experts: impl Iterator<Item = (&'a Tensor, u64)>, gpus: u64) -> bool {
    let mut by_layer = BTreeMap::<_, BTreeSet<bool>>::new();
    for (tensor, group) in experts {
        let shares = if splits_inputs(tensor) { gpus } else { 1 };
        let layer = tensor.name.split(".experts.").next();
        by_layer.entry(layer).or_default().insert(tensor.shape[1] == group * shares);
    }
    by_layer.values().any(|is_one_group| is_one_group.len() > 1)
}

/// Whether the planned experts take Marlin on some card, and [confuse it](confuses_marlin).
fn marlin_misreads(tensors: &[PlannedTensor], model: LoaderView, gpus: u64) -> bool {
    let in_marlin = tensors.iter().filter_map(|planned| {
        let Recipe { scheme, layout, .. } = planned.recipe()?;
        let is_packed =
            matches!(scheme, Scheme::Int4 | Scheme::Int8) && layout.packing.offset_binary;
        let group = layout.block[1];
        (is_packed && DEFAULT_GROUPS.contains(&group) && model.is_expert(&planned.tensor))
            .then_some((&planned.tensor, group))
    });
    confuses_marlin(in_marlin, gpus)
}

/// Returns the largest default group, up to `largest`, that suits all of `tensors`.
pub fn fitting_group(tensors: &[&Tensor], model: LoaderView, largest: u64) -> Option<u64> {
    let gpus = model.options.tensor_parallel.unwrap_or(1);
    let fits = |&group: &u64| tensors.iter().all(|tensor| group_fits(tensor, group, gpus));
    let suits_marlin = |&group: &u64| {
        let experts = tensors.iter().filter(|tensor| model.is_expert(tensor));
        !confuses_marlin(experts.map(|&tensor| (tensor, group)), gpus)
    };
    let mut fitting = DEFAULT_GROUPS.into_iter().filter(|&group| group <= largest).filter(fits);
    fitting.clone().find(suits_marlin).or_else(|| fitting.next())
}

fn survives_split(planned: &PlannedTensor, options: &Options, gpus: u64) -> bool {
    planned.recipe().is_none_or(|recipe| splits_among(&planned.tensor, recipe, options, gpus))
}

/// Whether a tensor's blocks suit the number of GPUs that the job names.
pub fn can_split(tensor: &Tensor, recipe: &Recipe, options: &Options) -> bool {
    splits_among(tensor, recipe, options, options.tensor_parallel.unwrap_or(1))
}

fn splits_among(tensor: &Tensor, recipe: &Recipe, options: &Options, gpus: u64) -> bool {
    match recipe.scheme {
        Scheme::Fp8 => true,
        Scheme::Int8
            if layout::has_row_scales(recipe, tensor.name.contains(".experts."), options) =>
        {
            true
        }
        Scheme::Fp8Block => {
            gpus == 1 || tensor.shape[usize::from(splits_inputs(tensor))].is_multiple_of(128 * gpus)
        }
        _ => group_fits(tensor, recipe.layout.block[1], gpus),
    }
}

/// Attention heads are split whole. Key and value heads may also be repeated.
fn heads_split(model: LoaderView, gpus: u64) -> bool {
    let [heads, key_heads] = ["num_attention_heads", "num_key_value_heads"]
        .map(|key| model.setting(key).as_u64().unwrap_or(0));
    heads.is_multiple_of(gpus) && (key_heads.is_multiple_of(gpus) || gpus.is_multiple_of(key_heads))
}

fn tensor_parallel_sizes(tensors: &[PlannedTensor], model: LoaderView) -> Vec<u64> {
    let counts: BTreeSet<_> = GPU_COUNTS.into_iter().chain(model.options.tensor_parallel).collect();
    let splits = |&gpus: &u64| {
        heads_split(model, gpus)
            && !marlin_misreads(tensors, model, gpus)
            && tensors.iter().all(|planned| survives_split(planned, model.options, gpus))
    };
    counts.into_iter().filter(splits).collect()
}

pub fn check(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    if model.config.is_null() {
        let message = format!(
            "compressed-tensors needs the model's config.json; upload it with the weights, or {OWN_FORMAT}"
        );
        return findings.block(Fault::MissingConfig, message);
    }
    if let Some(why) = model.why_unloadable() {
        return findings.block(Fault::MissingTensors, why);
    }
    findings.tensor_parallel_sizes = Some(tensor_parallel_sizes(tensors, model));
    findings.quantization_config = Some(config::quantization_config(model, tensors));
    let model_type = excerpt(model.model_type());
    if uses_conv1d(model.config) {
        let message = format!(
            "`{model_type}` models keep their weights in Conv1D layers, which would load from compressed-tensors as random weights; {OWN_FORMAT}"
        );
        return findings.block(Fault::UnsupportedArchitecture, message);
    }
    let fused = names_where(tensors, |planned| {
        planned.tensor.shape.len() == 3 && planned.tensor.name.contains("expert")
    });
    if !fused.is_empty() && model.spec().is_none() {
        let message = format!(
            "the experts of `{model_type}` are fused in a way that cannot be split safely ({}); {OWN_FORMAT}",
            names::list(&fused)
        );
        findings.block_for(Fault::UnsupportedArchitecture, message, fused);
    }
    let stacks = names_where(tensors, |planned| {
        model.spec().is_none()
            && planned.tensor.shape.len() == 3
            && planned.tensor.name.contains("moe.")
    });
    let message = format!(
        "the experts of `{model_type}` are stacked, and so stay in floats; to quantize them, {OWN_FORMAT}"
    );
    findings.warn_of("experts_kept", message, stacks);
    if tensors.iter().all(|planned| planned.recipe().is_none()) {
        let message = format!("no Linear layer would be quantized; {OWN_FORMAT}");
        findings.block(Fault::UnsupportedArchitecture, message);
    }
    check_groups(tensors, model, findings);
    check_siblings(tensors, findings);
    let is_bf16 = ["dtype", "torch_dtype"].iter().any(|key| model.config[key] == "bfloat16");
    if config::needs_bf16(tensors) && !is_bf16 {
        findings.warn(
            "dtype_changed",
            "loaders run NVFP4 and MX weights only in BF16, so config.json now asks for that type",
        );
    }
    loaders::check(tensors, model, findings);
}

fn check_groups(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let gpus = model.options.tensor_parallel.unwrap_or(1);
    if !heads_split(model, gpus) {
        let heads = model.setting("num_attention_heads");
        let message =
            format!("the model's {heads} attention heads cannot be split among {gpus} GPUs");
        findings.block(Fault::IndivisibleShape, message);
    }
    let mismatched = names_where(tensors, |planned| !survives_split(planned, model.options, gpus));
    if !mismatched.is_empty() {
        let fits_all = |&group: &u64| {
            tensors.iter().all(|p| p.recipe().is_none() || group_fits(&p.tensor, group, gpus))
        };
        let fitting: Vec<_> = [128, 64, 32, 16].into_iter().filter(fits_all).collect();
        let split = (gpus > 1).then(|| format!(" once they are split among {gpus} GPUs"));
        let message = format!(
            "the scheme's blocks do not divide {} tensors{}: {}. The group sizes that fit every layer are {fitting:?}; \
             int8 and fp8 need none, and a `keep` rule leaves a layer alone",
            mismatched.len(),
            split.unwrap_or_default(),
            names::list(&mismatched),
        );
        findings.block_for(Fault::IndivisibleShape, message, mismatched);
    }
    if marlin_misreads(tensors, model, gpus) {
        let message = "on most cards vLLM computes wrongly with experts whose rows are one group in \
                       only some of their matrices; use a smaller `group_size`, or scheme=fp8";
        findings.block(Fault::IndivisibleShape, message);
    }
    if !tiles_divide_inputs(tensors) && model.options.activations != Some(Activations::None) {
        let problem = "fp8_block quantizes activations in groups of 128, which do not divide this model's layers";
        if model.options.activations.is_some() || model.options.strict {
            let message = format!("{problem}; use activations=none or scheme=fp8");
            findings.block(Fault::IndivisibleShape, message);
        } else {
            findings.warn("weights_only", format!("{problem}, so only the weights are quantized"));
        }
    }
}

/// A server fuses siblings, and all the experts of a layer, into one layer with one scheme.
fn check_siblings(tensors: &[PlannedTensor], findings: &mut Findings) {
    let mut fused_sets = BTreeMap::<_, Vec<&PlannedTensor>>::new();
    let is_matrix = |tensor: &Tensor| tensor.shape.len() == 2 && tensor.unwanted.is_none();
    for planned in tensors.iter().filter(|planned| is_matrix(&planned.tensor)) {
        if let Some(key) = fusion_key(&planned.tensor.name) {
            fused_sets.entry(key).or_default().push(planned);
        }
    }
    let scheme = |planned: &PlannedTensor| planned.recipe().map(|recipe| recipe.scheme);
    let mixed =
        fused_sets.values().filter(|set| set.iter().any(|member| scheme(member) != scheme(set[0])));
    let mixed: Vec<_> = mixed.flatten().map(|planned| planned.tensor.name.clone()).collect();
    if !mixed.is_empty() {
        let message = format!(
            "vLLM fuses these tensors into shared layers, so the rules have to give them one scheme: {}",
            names::list(&mixed)
        );
        findings.block_for(Fault::MixedSiblings, message, mixed);
    }
}
