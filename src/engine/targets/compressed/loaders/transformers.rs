//! What transformers fails to load, or loads wrong.

use std::collections::BTreeSet;

use crate::engine::base::error::Fault;
use crate::engine::base::names::excerpt;
use crate::engine::options::Scheme;
use crate::engine::recipe::{Findings, PlannedTensor};
use crate::engine::runtimes::tested::{LayerScheme, Limit, TestedRow};
use crate::engine::scheme::ValueType;
use crate::engine::targets::compressed::config::why_dequantized;
use crate::engine::targets::compressed::serving::expert_schemes;
use crate::engine::targets::compressed::{Eligibility, LoaderView};

/// Refuses what the table says that transformers does not load of such a model.
pub fn check_limit(
    row: &TestedRow,
    tensors: &[PlannedTensor],
    model: LoaderView,
    findings: &mut Findings,
) {
    let model_type = excerpt(model.model_type());
    let schemes =
        tensors.iter().filter(|planned| model.eligibility(&planned.tensor) == Eligibility::Always);
    let schemes =
        BTreeSet::from_iter(schemes.map(|planned| planned.recipe().map(|recipe| recipe.scheme)));
    let problem = match row.limit {
        Some(Limit::OneScheme) if schemes.len() > 1 => {
            "renames its layers, so all of them need one scheme; leave out the rules and `target_bytes`"
        }
        Some(Limit::OnlyFp8) if schemes.iter().flatten().any(|&scheme| scheme != Scheme::Fp8) => {
            "loads it only with scheme=fp8; for any other, use runtime=pytorch"
        }
        Some(Limit::Fails) => "fails to load it in this format; use runtime=pytorch",
        _ => return,
    };
    let message = format!("this is a `{model_type}` model, and transformers {problem}");
    findings.block(Fault::UnsupportedArchitecture, message);
}

fn suits_experts(experts: &LayerScheme) -> bool {
    match experts.scheme {
        Scheme::Nvfp4 | Scheme::Fp8Block | Scheme::Mxfp8 => false,
        Scheme::Int8 if experts.activations.is_some() => false,
        _ => !experts.zero_point,
    }
}

/// With `dequantize`, transformers decodes all dense layers with the scheme of the first group whose
/// targets lack the word "experts". If the dense layers include `shared_experts`, there may be no such
/// group, and they get the routed experts' scheme.
fn why_mix_fails(tensors: &[PlannedTensor], model: LoaderView) -> Option<String> {
    let what = why_dequantized(model, tensors)?;
    let quantized = || tensors.iter().filter_map(|it| Some((&it.tensor, it.recipe()?)));
    let has_shared_experts =
        quantized().any(|(tensor, _)| tensor.name.contains("experts") && !model.is_expert(tensor));
    let decoded_alike =
        quantized().filter(|(tensor, _)| has_shared_experts || !model.is_expert(tensor));
    let schemes = decoded_alike.map(|(_, recipe)| (recipe.scheme, recipe.layout.zero_point));
    (BTreeSet::from_iter(schemes).len() > 1).then(|| format!("loads {what} only in one scheme"))
}

/// Returns the warning's code and the reason, if transformers does not load the result.
pub fn why_fails(tensors: &[PlannedTensor], model: LoaderView) -> Option<(&'static str, String)> {
    let schemes = expert_schemes(tensors, model);
    let of_experts = |reason: &str| Some(("experts_need_vllm", reason.to_owned()));
    let of_model = |reason| Some(("needs_vllm", reason));
    // transformers mistakes every tensor that it joins from several for an expert's codes. Only
    // with FP8 does it let floats through.
    let is_fp8 = |planned: &PlannedTensor| {
        planned.recipe().is_none_or(|recipe| recipe.layout.value == ValueType::E4M3)
    };
    let joins_floats = tensors.iter().all(is_fp8)
        || schemes.iter().flatten().any(|expert| expert.scheme == Scheme::Fp8);
    let is_stored = |part: &&str| {
        tensors.iter().any(|planned| planned.tensor.name.contains(part) && !planned.is_quantized())
    };
    let is_packed = |module: &&str| {
        let weight = format!(".{module}.weight");
        let matrices = tensors.iter().filter(|planned| planned.tensor.name.ends_with(&weight));
        let mut layouts = matrices.filter_map(PlannedTensor::recipe).map(|recipe| &recipe.layout);
        layouts.any(|layout| layout.packing.offset_binary || layout.value.bits() < 8)
    };
    if !schemes.is_empty() && model.transformers_needs_stacks() {
        of_experts("reads this model's experts only as stacks of floats")
    } else if schemes.len() > 1 || !schemes.iter().flatten().all(suits_experts) {
        of_experts("cannot load experts in this scheme or in several")
    } else if schemes.contains(&None) && !joins_floats {
        of_experts("loads experts in floats only beside FP8")
    } else if let Some(part) = model.port().joined_floats.filter(is_stored)
        && !joins_floats
    {
        of_model(format!("loads the floats that have `{part}` in their names only beside FP8"))
    } else if let Some(reason) = why_mix_fails(tensors, model) {
        of_model(reason)
    } else {
        let module = model.port().unpacked_module.filter(is_packed)?;
        of_model(format!("fails to load this model's `{module}` in a scheme that packs its codes"))
    }
}
