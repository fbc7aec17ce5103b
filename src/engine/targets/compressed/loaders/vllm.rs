//! What vLLM loads, and on which cards it has kernels for that.

use std::collections::BTreeSet;

use crate::engine::base::Reason;
use crate::engine::base::error::Fault;
use crate::engine::base::names::excerpt;
use crate::engine::families::fusion::{is_followed_when_fused, is_interleaved};
use crate::engine::options::{Card, Scheme};
use crate::engine::recipe::{Findings, PlannedTensor, Recipe, names_where};
use crate::engine::runtimes::tested::{self, LayerKind, LayerScheme};
use crate::engine::targets::compressed::LoaderView;
use crate::engine::targets::compressed::serving::{expert_schemes, layer_schemes};
use crate::engine::tensor::Tensor;

/// Says why no card runs a result.
pub struct Failure {
    /// This completes a sentence whose subject is vLLM.
    pub reason: String,
    pub is_of_experts: bool,
}

pub fn layer_kind(tensor: &Tensor, model: LoaderView) -> LayerKind {
    match model.is_expert(tensor) {
        false => LayerKind::Dense,
        true if model.interleaves_experts() => LayerKind::BiasedExperts,
        true => LayerKind::Experts,
    }
}

fn lacks_kernel(kind: LayerKind, failing: LayerScheme) -> Failure {
    let LayerScheme { scheme, activations, group, zero_point } = failing;
    let is_of_experts = kind != LayerKind::Dense;
    let layers = if is_of_experts { "experts" } else { "layers" };
    let runs = |&group: &u64| {
        group > 0
            && tested::cards_lacking_layer(kind, LayerScheme { group, ..failing })
                .is_some_and(<[_]>::is_empty)
    };
    let groups = Vec::from_iter(tested::groups().into_iter().filter(runs));
    let detail = match group {
        _ if groups.is_empty() && zero_point => "with zero points".to_owned(),
        _ if groups.is_empty() && activations.is_none() => {
            "whose activations are not quantized; use scheme=fp8 with its default activations"
                .to_owned()
        }
        _ if groups.is_empty() => "whose activations are quantized".to_owned(),
        0 => format!("without groups; use a `group_size` of {groups:?}"),
        _ => format!("with groups of {group}; use a `group_size` of {groups:?}"),
    };
    Failure { reason: format!("is not known to run {layers} in {scheme} {detail}"), is_of_experts }
}

/// Returns the cards on which the result does not run, if it runs on any.
pub fn unsupported_cards(
    tensors: &[PlannedTensor],
    model: LoaderView,
) -> Result<BTreeSet<Card>, Failure> {
    if let Some(reason) = tensors.iter().find_map(|planned| why_tiles_fail(planned, model)) {
        return Err(Failure { reason, is_of_experts: false });
    }
    let scheme_of = layer_schemes(tensors, model);
    let layer = |it: &PlannedTensor| Some((layer_kind(&it.tensor, model), scheme_of(it)?));
    let mut cards = BTreeSet::<Card>::new();
    for (kind, scheme) in BTreeSet::from_iter(tensors.iter().filter_map(layer)) {
        cards.extend(
            tested::cards_lacking_layer(kind, scheme).ok_or_else(|| lacks_kernel(kind, scheme))?,
        );
    }
    cards.extend(tested::cards_lacking_family(model.language_type()));
    if model.options.kv_cache.is_some() {
        cards.extend(tested::cards_lacking_cache());
    }
    Ok(cards)
}

/// Returns the row count that tiles have to divide in a fused matrix: that of its narrowest part.
fn rows_of_part(Tensor { name, shape, .. }: &Tensor, model: LoaderView) -> Option<u64> {
    let size = |keys: &[&str]| keys.iter().find_map(|key| model.setting(key).as_u64());
    match name.strip_suffix(".weight")?.rsplit('.').next()? {
        "gate_up_proj" | "input_linear" => Some(shape[0] / 2),
        "qkv_proj" => {
            let heads = size(&["num_attention_heads"])?;
            let key_heads = size(&["num_key_value_heads"])?;
            let all = key_heads.checked_mul(2)?.checked_add(heads)?;
            Some(shape[0].checked_div(all)? * key_heads)
        }
        "in_proj" => {
            let state_size = size(&["mamba_d_state", "ssm_state_size", "state_size"])?;
            size(&["mamba_n_groups", "n_groups"])?.checked_mul(state_size)
        }
        _ => None,
    }
}

/// vLLM concatenates the tiles of fused matrices, so each but the last must end on a whole tile.
fn why_tiles_fail(planned: &PlannedTensor, model: LoaderView) -> Option<String> {
    planned.recipe().filter(|recipe| recipe.scheme == Scheme::Fp8Block)?;
    let tensor = &planned.tensor;
    let name = excerpt(&tensor.name);
    let need = if name.ends_with("lm_head.weight") {
        return Some("cannot load a head in fp8_block".to_owned());
    } else if is_followed_when_fused(&tensor.name) && !tensor.shape[0].is_multiple_of(128) {
        format!("the rows of `{name}` to be a multiple of 128")
    } else if rows_of_part(tensor, model).is_some_and(|rows| !rows.is_multiple_of(128)) {
        format!("each part of `{name}` to have a multiple of 128 rows")
    } else {
        return None;
    };
    Some(format!("needs {need} in fp8_block; use scheme=fp8"))
}

/// Reports where tensors are not stored as the job asked, for vLLM's sake.
pub fn check_substitutes(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    if model.interleaves_experts() {
        check_interleaved(tensors, model, findings);
    }
    let symmetric = names_where(tensors, |planned| {
        let lacks_zero_points = |it: &Recipe| it.scheme == Scheme::Int8 && !it.layout.zero_point;
        !model.options.symmetric && planned.recipe().is_some_and(lacks_zero_points)
    });
    let limit = "with zero points in int8, vLLM loses twice as much as without, and no loader takes experts";
    if model.options.strict && !symmetric.is_empty() {
        let message = format!("{limit}; leave out `symmetric` or `strict`");
        findings.block_for(Fault::StrictFallback, message, symmetric);
    } else {
        findings.warn_of(
            "int8_symmetric",
            format!("{limit}, so these tensors get none"),
            symmetric,
        );
    }
}

fn check_interleaved(tensors: &[PlannedTensor], model: LoaderView, findings: &mut Findings) {
    let limit = format!(
        "vLLM loads a `{}` model's experts with their biases only as symmetric integers with \
         no quantized activations",
        model.model_type()
    );
    let is_packed =
        |it: LayerScheme| it.scheme.is_integer() && !it.zero_point && it.activations.is_none();
    if !expert_schemes(tensors, model).into_iter().all(|experts| experts.is_some_and(is_packed)) {
        let message = format!("{limit}; to leave all of them in floats, `keep` `*.experts.*`");
        return findings.block(Fault::UnsupportedArchitecture, message);
    }
    let replaced = names_where(tensors, |planned| {
        let is_budgeted =
            planned.reason == Some(Reason::Budget) && !model.options.scheme.is_integer();
        is_interleaved(&planned.tensor.name)
            && (is_budgeted || planned.reason == Some(Reason::NeedsIntegers))
    });
    if model.options.strict && !replaced.is_empty() {
        let message = format!("{limit}; `strict` refuses another scheme, so give them a rule");
        findings.block_for(Fault::StrictFallback, message, replaced);
    } else {
        let message = format!("{limit}, so they take integers of the same width");
        findings.warn_of("experts_as_integers", message, replaced);
    }
}
