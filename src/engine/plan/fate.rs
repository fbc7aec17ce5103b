//! Chooses what happens to each tensor.

use std::collections::HashMap;
use std::sync::Arc;

use safetensors::Dtype;

use super::presets::{self, Fit};
use super::{Action, Plan, PlannedTensor, Recipe, output};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, names};
use crate::engine::checkpoint::{Checkpoint, Quantization};
use crate::engine::families::unknown;
use crate::engine::options::{Format, Options, RuleSet, Scheme, Target};
use crate::engine::scheme::FloatType;
use crate::engine::targets::compressed::{self, Model, Role};
use crate::engine::tensor::Tensor;

pub(super) type Fate = (Action, Option<Reason>);

pub fn decide_all(
    plan: &mut Plan,
    mut tensors: Vec<Tensor>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<()> {
    let no_config = serde_json::Value::Null;
    let model = (options.format == Format::CompressedTensors)
        .then(|| Model(checkpoint.config.as_ref().unwrap_or(&no_config)));
    if let Some(model) = model {
        let split = tensors.into_iter().map(|tensor| model.split_experts(tensor));
        tensors = split.collect::<Result<Vec<_>>>()?.concat();
    }
    let rules = match_rules(plan, &tensors, options)?;
    let mut planner = Planner { checkpoint, options, model, common_group: None };
    if model.is_some() {
        let narrowest = options.ladder().first().copied().unwrap_or(options.scheme);
        let is_grouped = |(tensor, rule): &(&Tensor, &Option<Target>)| matches!(&planner.decide(tensor, **rule, narrowest).0, Action::Quantize(recipe) if matches!(recipe.scheme, Scheme::Int4 | Scheme::Int2));
        let grouped: Vec<_> =
            tensors.iter().zip(&rules).filter(is_grouped).map(|(tensor, _)| tensor).collect();
        planner.common_group =
            Some(compressed::default_group(&grouped, options.tensor_parallel.unwrap_or(1)));
    }
    for (tensor, rule) in tensors.into_iter().zip(rules) {
        let fate = planner.decide(&tensor, rule, options.scheme);
        let choices = if rule.is_none() { planner.choices(&tensor) } else { Vec::new() };
        plan.tensors.push(PlannedTensor::new(tensor, fate, choices, options.format));
    }
    match options.format {
        Format::Safetensors => keep_ties(&mut plan.tensors),
        Format::CompressedTensors => link_siblings(&mut plan.tensors),
        Format::Burnpack | Format::Gguf => {}
    }
    Ok(())
}

/// What the first matching rule says of each tensor.
pub(super) fn match_rules(
    plan: &mut Plan,
    tensors: &[Tensor],
    options: &Options,
) -> Result<Vec<Option<Target>>> {
    let rules = RuleSet::compile(&options.rules)?;
    let (mut matched, mut applied) =
        (vec![false; options.rules.len()], vec![false; options.rules.len()]);
    let mut targets = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        let matches = rules.matches(&tensor.name);
        matches.iter().for_each(|&rule| matched[rule] = true);
        targets.push(
            matches
                .first()
                .inspect(|&&rule| applied[rule] = true)
                .map(|&rule| options.rules[rule].scheme),
        );
    }
    for (index, rule) in options.rules.iter().enumerate() {
        let rule = format!("`rules[{index}]` (`{}`)", names::excerpt(&rule.pattern));
        if !matched[index] {
            let example = tensors.first().map_or("", |tensor| &tensor.name);
            let message = format!(
                "{rule} matches no tensor; a pattern has to match a whole name, such as `{example}`"
            );
            plan.block(Fault::UnmatchedRule, message, Vec::new());
        } else if !applied[index] {
            plan.warn(
                "shadowed_rule",
                format!("{rule} has no effect, since earlier rules take all that it matches"),
            );
        }
    }
    Ok(targets)
}

/// Tensors that share their storage and their scheme share their codes too.
fn keep_ties(tensors: &mut [PlannedTensor]) {
    let quantized = tensors.iter().filter(|planned| planned.tensor.tied_to.is_none());
    let layouts: HashMap<_, _> = quantized
        .filter_map(|p| Some(((p.tensor.file, p.tensor.name.clone()), p.recipe()?.layout.clone())))
        .collect();
    for planned in tensors {
        let first = planned
            .tensor
            .tied_to
            .clone()
            .and_then(|name| layouts.get(&(planned.tensor.file, name)));
        if first.is_some() && first == planned.recipe().map(|recipe| &recipe.layout) {
            (planned.action, planned.reason, planned.output_bytes) =
                (Action::Tie, Some(Reason::Tied), 0);
            planned.choices.clear();
        }
    }
}

fn link_siblings(tensors: &mut [PlannedTensor]) {
    let mut families = HashMap::<_, Vec<usize>>::new();
    for (index, planned) in
        tensors.iter().enumerate().filter(|(_, planned)| planned.recipe().is_some())
    {
        if let Some(key) = compressed::sibling_key(&planned.tensor.name) {
            families.entry(key).or_default().push(index);
        }
    }
    for family in families.into_values().collect::<Vec<_>>() {
        family.iter().for_each(|&index| tensors[index].siblings = family.clone());
    }
}

struct Planner<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a Options,
    /// Present if the output is compressed-tensors, as is the one default group for all layers.
    model: Option<Model<'a>>,
    common_group: Option<u64>,
}

impl Planner<'_> {
    /// Each scheme of the ladder that suits the tensor.
    fn choices(&self, tensor: &Tensor) -> Vec<Action> {
        let loads = |recipe: &Recipe| {
            self.model.is_none() || compressed::can_split(tensor, recipe, self.options)
        };
        let fates = self.options.ladder().iter().map(|&scheme| self.decide(tensor, None, scheme).0);
        let mut choices: Vec<_> = fates.collect();
        choices.retain(|action| matches!(action, Action::Quantize(recipe) if loads(recipe)));
        choices.dedup_by_key(|action| action.scheme_name());
        choices
    }

    fn decide(&self, tensor: &Tensor, rule: Option<Target>, scheme: Scheme) -> Fate {
        let by_rule = rule.map(|_| Reason::Rule);
        let is_tied_head = |model: Model| {
            model.role(tensor) == Role::Untouchable(Reason::TiedHead)
                && model.setting("tie_word_embeddings") == true
        };
        let fate = match rule.unwrap_or(Target::Scheme(scheme)) {
            _ if tensor.unwanted.is_some() => (Action::Drop, tensor.unwanted),
            _ if tensor.tied_to.is_some() && self.model.is_some_and(is_tied_head) => {
                (Action::Drop, Some(Reason::TiedHead))
            }
            Target::Drop => (Action::Drop, by_rule),
            Target::Keep => (Action::Keep, by_rule),
            Target::Scheme(scheme) => match (not_numbers(tensor), scheme.float()) {
                (Some(reason), _) => (Action::Keep, Some(reason)),
                (None, Some(float)) => self.convert(tensor, float, by_rule),
                (None, None) => self.quantize(tensor, scheme, by_rule),
            },
        };
        match fate {
            // FP8 codes are useless without the scales that were joined to them.
            (Action::Keep, reason)
                if tensor.is_quantized() && self.checkpoint.quantization == Quantization::Fp8 =>
            {
                (
                    Action::Convert(
                        FloatType::for_reading(tensor.dtype).unwrap_or(FloatType::Bf16),
                    ),
                    reason,
                )
            }
            fate => fate,
        }
    }

    /// Dequantizing restores the quantized tensors and leaves the rest. Casting takes every float.
    fn convert(&self, tensor: &Tensor, float: FloatType, by_rule: Option<Reason>) -> Fate {
        if tensor.is_quantized() {
            (Action::Convert(float), by_rule)
        } else if by_rule.is_none() && self.checkpoint.quantization != Quantization::None {
            (Action::Keep, Some(Reason::NotQuantized))
        } else if tensor.dtype == float.dtype() {
            (Action::Keep, Some(Reason::SameType))
        } else {
            (Action::Convert(float), by_rule)
        }
    }

    fn quantize(&self, tensor: &Tensor, scheme: Scheme, by_rule: Option<Reason>) -> Fate {
        match (tensor.shape.len(), self.model.map(|model| model.role(tensor))) {
            (0, _) => return (Action::Keep, Some(Reason::Scalar)),
            (1, _) => return (Action::Keep, Some(Reason::OneDimensional)),
            (_, Some(Role::Untouchable(reason))) => return (Action::Keep, Some(reason)),
            (_, Some(Role::Optional(reason))) if by_rule.is_none() => {
                return (Action::Keep, Some(reason));
            }
            (_, Some(_)) => {
                let recipe = presets::for_compressed_tensors(
                    scheme,
                    tensor,
                    self.options,
                    self.common_group,
                );
                return (
                    recipe.map_or(Action::Keep, |recipe| Action::Quantize(Arc::new(recipe))),
                    by_rule,
                );
            }
            (_, None) => {}
        }
        let sensitive = unknown::sensitive(&tensor.name).filter(|_| by_rule.is_none());
        let mut role = sensitive.filter(|_| presets::value_bits(scheme, self.options) < 8);
        let fit = match role {
            Some(_) => presets::fit(
                Scheme::Int8,
                tensor,
                &Options { group_size: None, symmetric: true, ..self.options.clone() },
            ),
            None => presets::fit(scheme, tensor, self.options),
        };
        let Some(Fit { mut recipe, adjusted }) = fit else {
            return (Action::Keep, Some(Reason::ShapeMismatch));
        };
        if sensitive.is_some() && recipe.scheme == Scheme::Int8 {
            let may_regroup = role.is_some() || self.options.group_size.is_none();
            let regroup = may_regroup && self.options.format == Format::Safetensors;
            role = role.or(sensitive.filter(|_| regroup));
            presets::protect(&mut recipe, regroup);
        }
        let action = Action::Quantize(Arc::new(recipe));
        if output::tensor_bytes(tensor, &action, self.options.format) >= tensor.plain_bytes() {
            return (Action::Keep, Some(Reason::WouldGrow));
        }
        (action, role.or(adjusted.then_some(Reason::BlockAdjusted)).or(by_rule))
    }
}

pub(super) fn not_numbers(tensor: &Tensor) -> Option<Reason> {
    use Dtype::{BOOL, I8, I16, I32, I64, U8, U16, U32, U64};
    match tensor.dtype {
        _ if tensor.elements() == 0 => Some(Reason::Empty),
        _ if tensor.is_float() => None,
        BOOL => Some(Reason::Boolean),
        I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => Some(Reason::Integer),
        _ => Some(Reason::UnsupportedType),
    }
}
