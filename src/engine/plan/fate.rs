//! Chooses what happens to each tensor.

use std::sync::Arc;

use safetensors::Dtype;

use super::presets::{self, Fit};
use super::{Action, Plan, PlannedTensor, Reason, output, roles};
use crate::engine::checkpoint::{Checkpoint, Quantization, Tensor};
use crate::engine::error::{Fault, Result};
use crate::engine::names;
use crate::engine::options::{Options, RuleSet, Scheme, Target};
use crate::engine::report::Warning;
use crate::engine::scheme::FloatType;

type Fate = (Action, Option<Reason>);

pub fn decide_all(
    plan: &mut Plan,
    tensors: Vec<Tensor>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<()> {
    let rules = RuleSet::compile(&options.rules)?;
    let (mut matched, mut applied) =
        (vec![false; options.rules.len()], vec![false; options.rules.len()]);
    let planner = Planner { checkpoint, options };
    for tensor in tensors {
        let matches = rules.matches(&tensor.name);
        matches.iter().for_each(|&rule| matched[rule] = true);
        let rule = matches.first().inspect(|&&rule| applied[rule] = true);
        let (action, reason) =
            planner.decide(&tensor, rule.map(|&rule| options.rules[rule].scheme));
        let output_bytes = output::tensor_bytes(&tensor, &action, options.format);
        plan.tensors.push(PlannedTensor { tensor, action, reason, output_bytes });
    }
    for (index, rule) in options.rules.iter().enumerate() {
        let rule = format!("`rules[{index}]` (`{}`)", names::excerpt(&rule.pattern));
        if !matched[index] {
            let example = plan.tensors.first().map_or("", |planned| &planned.tensor.name);
            let message = format!(
                "{rule} matches no tensor; a pattern has to match a whole name, such as `{example}`"
            );
            plan.block(Fault::UnmatchedRule, message, Vec::new());
        } else if !applied[index] {
            let message =
                format!("{rule} has no effect, since earlier rules take all that it matches");
            plan.warnings.push(Warning::new("shadowed_rule", message, Vec::new()));
        }
    }
    Ok(())
}

struct Planner<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a Options,
}

impl Planner<'_> {
    fn decide(&self, tensor: &Tensor, rule: Option<Target>) -> Fate {
        let by_rule = rule.map(|_| Reason::Rule);
        let fate = match rule.unwrap_or(Target::Scheme(self.options.scheme)) {
            _ if tensor.unwanted.is_some() && rule.is_none() => (Action::Drop, tensor.unwanted),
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
                if tensor.quantized().is_some()
                    && self.checkpoint.quantization == Quantization::Fp8 =>
            {
                (Action::Convert(FloatType::Bf16), reason)
            }
            fate => fate,
        }
    }

    /// Dequantizing restores the quantized tensors and leaves the rest. Casting takes every float.
    fn convert(&self, tensor: &Tensor, float: FloatType, by_rule: Option<Reason>) -> Fate {
        if tensor.quantized().is_some() {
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
        match tensor.shape.len() {
            0 => return (Action::Keep, Some(Reason::Scalar)),
            1 => return (Action::Keep, Some(Reason::OneDimensional)),
            _ => {}
        }
        let narrow = presets::value_bits(scheme, self.options) < 8;
        let role = roles::sensitive(&tensor.name).filter(|_| narrow && by_rule.is_none());
        let fit = match role {
            Some(_) => presets::fit(
                Scheme::Int8,
                tensor,
                &Options { group_size: None, symmetric: true, ..self.options.clone() },
            ),
            None => presets::fit(scheme, tensor, self.options),
        };
        let Some(Fit { recipe, adjusted }) = fit else {
            return (Action::Keep, Some(Reason::ShapeMismatch));
        };
        let action = Action::Quantize(Arc::new(recipe));
        if output::tensor_bytes(tensor, &action, self.options.format) >= tensor.plain_bytes() {
            return (Action::Keep, Some(Reason::WouldGrow));
        }
        (action, role.or(adjusted.then_some(Reason::BlockAdjusted)).or(by_rule))
    }
}

fn not_numbers(tensor: &Tensor) -> Option<Reason> {
    use Dtype::{BOOL, I8, I16, I32, I64, U8, U16, U32, U64};
    match tensor.dtype {
        _ if tensor.elements() == 0 => Some(Reason::Empty),
        _ if tensor.is_float() => None,
        BOOL => Some(Reason::Boolean),
        I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => Some(Reason::Integer),
        _ => Some(Reason::UnsupportedType),
    }
}
