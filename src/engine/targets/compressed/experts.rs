//! Cuts stacks of experts into the matrices that loaders read.

use std::collections::HashMap;

use super::LoaderView;
use crate::engine::base::error::Result;
use crate::engine::families::fusion::INTERLEAVED;
use crate::engine::families::unknown::WITH_PLAIN_STACKS;
use crate::engine::options::{RuleSet, Treatment};
use crate::engine::spec::{ModelSpec, Place, Role, Weight};
use crate::engine::tensor::{Tensor, Transform};

/// One matrix of the result, and how it is cut from its stack.
struct ExpertMatrix {
    name: String,
    steps: Vec<Transform>,
}

fn is_stacked(weight: &Weight) -> bool {
    weight.expert.is_some() && !weight.is_bias && weight.name != weight.place.tensor
}

/// Whether the rules keep every stack of a model whose experts transformers reads only stacked.
pub fn stay_stacked(model: LoaderView) -> Result<bool> {
    let Some(spec) = model.spec().filter(|_| model.transformers_needs_stacks()) else {
        return Ok(false);
    };
    let rules = RuleSet::compile(&model.options.rules)?;
    let is_kept = |weight: &Weight| {
        let first = rules.matches(&weight.place.tensor).first().copied();
        first.is_some_and(|rule| model.options.rules[rule].scheme == Treatment::Keep)
    };
    Ok(spec.weights.iter().filter(|weight| is_stacked(weight)).all(is_kept))
}

/// Returns the matrix that holds a stacked weight, and the steps that make the weight of that matrix.
fn part(model: LoaderView, weight: &Weight) -> (ExpertMatrix, Vec<Transform>) {
    let mut steps = weight.place.steps.clone();
    if !model.interleaves_experts() {
        return (ExpertMatrix { name: weight.name.clone(), steps }, Vec::new());
    }
    let within = steps.pop_if(|step| matches!(step, Transform::Slice { .. }));
    let expert = weight.name.rsplitn(3, '.').last().unwrap_or_default();
    let name = format!("{expert}.{}", INTERLEAVED[usize::from(weight.role == Role::Down)]);
    (ExpertMatrix { name, steps }, Vec::from_iter(within))
}

/// Returns where a weight is once the stacks are split.
pub fn place(model: LoaderView, weight: &Weight) -> Place {
    if !is_stacked(weight) {
        return weight.place.clone();
    }
    let (part, steps) = part(model, weight);
    Place { tensor: part.name, steps }
}

/// Replaces each stack with its matrices.
pub fn split(model: LoaderView, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let mut known = model.spec().map(|spec| parts_by_stack(model, spec));
    let mut result = Vec::new();
    for tensor in tensors {
        let parts = match &mut known {
            _ if tensor.unwanted.is_some() => None,
            Some(known) => known.remove(tensor.name.as_str()),
            None => parts_by_shape(model, &tensor),
        };
        let Some(parts) = parts else {
            result.push(tensor);
            continue;
        };
        for ExpertMatrix { name, steps } in parts {
            result.push(Tensor { name, tied_to: None, ..tensor.transformed(&steps)? });
        }
    }
    Ok(result)
}

fn parts_by_stack<'s>(
    model: LoaderView,
    spec: &'s ModelSpec,
) -> HashMap<&'s str, Vec<ExpertMatrix>> {
    let mut stacks = HashMap::<_, Vec<ExpertMatrix>>::new();
    for weight in spec.weights.iter().filter(|weight| is_stacked(weight)) {
        stacks.entry(weight.place.tensor.as_str()).or_default().push(part(model, weight).0);
    }
    stacks.values_mut().for_each(|parts| parts.dedup_by(|a, b| a.name == b.name));
    stacks
}

fn parts_by_shape(model: LoaderView, tensor: &Tensor) -> Option<Vec<ExpertMatrix>> {
    let (layer, stack) = tensor.name.rsplit_once(".experts.")?;
    let &[experts @ 1..=4096, rows @ (1..), cols @ (1..)] = &tensor.shape[..] else { return None };
    let hidden = model.setting("hidden_size").as_u64()?;
    let inner = model.setting("moe_intermediate_size").as_u64()?;
    let projections: &[&str] = match stack {
        _ if !WITH_PLAIN_STACKS.contains(&model.model_type()) || !tensor.is_float() => return None,
        "gate_up_proj" if (inner, hidden) == (rows / 2, cols) && rows % 2 == 0 => {
            &["gate_proj", "up_proj"]
        }
        "down_proj" if (hidden, inner) == (rows, cols) => &["down_proj"],
        _ => return None,
    };
    let height = rows / projections.len() as u64;
    let mut parts = Vec::new();
    for expert in 0..experts {
        for (position, projection) in (0..).zip(projections) {
            let range = position * height..(position + 1) * height;
            parts.push(ExpertMatrix {
                name: format!("{layer}.experts.{expert}.{projection}.weight"),
                steps: vec![Transform::Index(expert), Transform::rows(range)],
            });
        }
    }
    Some(parts)
}
