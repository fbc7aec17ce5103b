//! Chooses what happens to each tensor: the rules say so first, and then the format.

use std::collections::BTreeSet;

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, names};
use crate::engine::options::{Options, RuleSet, Treatment};
use crate::engine::recipe::{Action, Decision, Findings, PlannedTensor};
use crate::engine::targets::{Target, why_not_floats};
use crate::engine::tensor::Tensor;

pub fn decide_all(
    target: &mut dyn Target,
    tensors: Vec<Tensor>,
    options: &Options,
    findings: &mut Findings,
) -> Result<Vec<PlannedTensor>> {
    let rules = match_rules(target, &tensors, options, findings)?;
    target.prepare(&tensors, &rules);
    let plan = |(tensor, rule): (Tensor, Option<Treatment>)| {
        let (action, reason) = decide(target, &tensor, rule, options);
        let has_choices = options.budget().is_some()
            && rule.is_none()
            && tensor.unwanted.is_none()
            && why_not_floats(&tensor).is_none();
        let choices = if has_choices { target.choices(&tensor, &action) } else { Vec::new() };
        let output_bytes = target.tensor_bytes(&tensor, &action);
        PlannedTensor { tensor, action, reason, output_bytes, siblings: Vec::new(), choices }
    };
    let mut planned: Vec<_> = tensors.into_iter().zip(rules).map(plan).collect();
    target.link(&mut planned, findings);
    Ok(planned)
}

fn decide(
    target: &dyn Target,
    tensor: &Tensor,
    rule: Option<Treatment>,
    options: &Options,
) -> Decision {
    match rule.unwrap_or(Treatment::Scheme(options.scheme)) {
        _ if tensor.unwanted.is_some() => (Action::Drop, tensor.unwanted),
        Treatment::Drop => (Action::Drop, Some(Reason::Rule)),
        Treatment::Keep => target.keep(tensor),
        Treatment::Scheme(scheme) => match why_not_floats(tensor) {
            Some(reason) => (Action::Keep, Some(reason)),
            None => target.decide(tensor, scheme, rule.is_some()),
        },
    }
}

/// Returns the treatment that the first matching rule gives each tensor.
fn match_rules(
    target: &dyn Target,
    tensors: &[Tensor],
    options: &Options,
    findings: &mut Findings,
) -> Result<Vec<Option<Treatment>>> {
    let rules = RuleSet::compile(&options.rules)?;
    let mut matched = vec![false; options.rules.len()];
    let mut applied = matched.clone();
    let mut treatments = Vec::with_capacity(tensors.len());
    let matching = |tensor: &Tensor| {
        let names = [tensor.name.as_str()].into_iter().chain(tensor.stored_name.as_deref());
        BTreeSet::from_iter(names.flat_map(|name| rules.matches(name)))
    };
    let mut broad_rules = BTreeSet::new();
    if !options.rules.is_empty() && tensors.iter().any(|tensor| target.needs_explicit_rule(tensor))
    {
        broad_rules.extend(
            tensors.iter().filter(|tensor| !target.needs_explicit_rule(tensor)).flat_map(matching),
        );
        broad_rules.retain(|&rule| match options.rules[rule].scheme {
            Treatment::Scheme(scheme) => {
                scheme.float().is_none() || target.cast_needs_explicit_rule()
            }
            _ => false,
        });
    }
    for tensor in tensors {
        let mut matches = matching(tensor);
        matches.retain(|rule| !(broad_rules.contains(rule) && target.needs_explicit_rule(tensor)));
        matches.iter().for_each(|&rule| matched[rule] = true);
        let first = matches.first().inspect(|&&rule| applied[rule] = true);
        treatments.push(first.map(|&rule| options.rules[rule].scheme));
    }
    for (index, rule) in options.rules.iter().enumerate() {
        let rule = format!("`rules[{index}]` (`{}`)", names::excerpt(&rule.pattern));
        if !matched[index] {
            let example = tensors.first().map_or("", |tensor| &tensor.name);
            let message = format!(
                "{rule} matches no tensor; a pattern has to match a whole name, such as `{example}`"
            );
            findings.block(Fault::UnmatchedRule, message);
        } else if !applied[index] {
            let message =
                format!("{rule} has no effect, since earlier rules take all that it matches");
            findings.warn("shadowed_rule", message);
        }
    }
    Ok(treatments)
}
