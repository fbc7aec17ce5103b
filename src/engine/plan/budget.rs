//! Gives each tensor the type that gives the least estimated loss within a size.

use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use super::Plan;
use crate::engine::base::Reason;
use crate::engine::base::error::{Fault, Result};
use crate::engine::options::Options;
use crate::engine::recipe::{Action, PlannedTensor};
use crate::engine::targets::Target;

pub struct Budget {
    pub limit: u64,
    /// The size of the result if every unit takes its first choice.
    pub smallest: u64,
    units: Vec<Unit>,
    /// This plan has no files yet. It is cloned and finished for each set of choices.
    unfinished: Plan,
    target: Box<dyn Target>,
    options: Options,
}

/// Tensors that must take the same scheme. All have the same list of choices, smallest first.
struct Unit {
    members: Vec<usize>,
    bytes: Vec<u64>,
}

/// Groups the tensors that a server fuses. Every other tensor forms a group by itself.
fn fused_sets(tensors: &[PlannedTensor], target: &dyn Target) -> Vec<Vec<usize>> {
    let mut fused_sets = BTreeMap::<_, Vec<_>>::new();
    for (index, planned) in tensors.iter().enumerate() {
        let key = target.budget_unit(planned);
        if key.is_some() || !planned.choices.is_empty() {
            fused_sets.entry(key.ok_or(index)).or_default().push(index);
        }
    }
    fused_sets.into_values().collect()
}

impl Unit {
    /// Keeps only the choices that all members have. A member with a rule has only that scheme.
    fn new(
        tensors: &mut [PlannedTensor],
        mut members: Vec<usize>,
        target: &dyn Target,
    ) -> Option<Self> {
        let schemes_of = |&member: &usize| -> Vec<_> {
            let PlannedTensor { choices, action, .. } = &tensors[member];
            let fixed = choices.is_empty().then_some(action);
            choices.iter().chain(fixed).map(Action::scheme_name).collect()
        };
        let schemes: Vec<_> = members.iter().map(schemes_of).collect();
        let is_common =
            |action: &Action| schemes.iter().all(|own| own.contains(&action.scheme_name()));
        members.iter().for_each(|&member| tensors[member].choices.retain(is_common));
        members.retain(|&member| !tensors[member].choices.is_empty());
        let bytes_of = |choice: usize| -> u64 {
            let members = members.iter().map(|&member| &tensors[member]);
            members.map(|p| target.tensor_bytes(&p.tensor, &p.choices[choice])).sum()
        };
        let count = tensors[*members.first()?].choices.len();
        let mut sizes: Vec<_> = (0..count).map(|choice| (bytes_of(choice), choice)).collect();
        sizes.sort_unstable();
        for &member in &members {
            let choices = &mut tensors[member].choices;
            *choices = sizes.iter().map(|&(_, choice)| choices[choice].clone()).collect();
        }
        Some(Self { members, bytes: sizes.into_iter().map(|(bytes, _)| bytes).collect() })
    }
}

impl Budget {
    /// Returns the largest plan, to be shown and queued, or the smallest if the job is blocked.
    pub(super) fn plan(
        mut unfinished: Plan,
        target: Box<dyn Target>,
        options: &Options,
        limit: u64,
    ) -> Result<Plan> {
        let fused_sets = fused_sets(&unfinished.tensors, &*target).into_iter();
        let units = fused_sets.filter_map(|set| Unit::new(&mut unfinished.tensors, set, &*target));
        let units = units.collect();
        let options = options.clone();
        let mut budget = Self { limit, smallest: 0, units, unfinished, target, options };
        let mut smallest = budget.with(&vec![0; budget.units.len()])?;
        budget.smallest = smallest.output_bytes();
        if budget.smallest > limit {
            let message = format!(
                "`target_bytes` is {limit}, and the smallest possible result with these options has {} bytes",
                budget.smallest
            );
            smallest.findings.block(Fault::BudgetTooSmall, message);
        }
        if smallest.findings.is_blocked() {
            return Ok(smallest);
        }
        let largest: Vec<_> = budget.units.iter().map(|unit| unit.bytes.len() - 1).collect();
        let middle = budget.unfinished.tensors.len() / 2;
        let is_late = |unit: &Unit| unit.members.iter().any(|&member| member >= middle);
        let mixed = |(unit, &pick): (&Unit, &usize)| if is_late(unit) { pick } else { 0 };
        let mixed: Vec<_> = budget.units.iter().zip(&largest).map(mixed).collect();
        let mut largest = budget.with(&largest)?;
        // The job may end at any mix, so the plan promises only what holds for a mix and both ends.
        largest.findings.add_unsupported(smallest.findings);
        largest.findings.add_unsupported(budget.with(&mixed)?.findings);
        Ok(Plan { budget: Some(Arc::new(budget)), ..largest })
    }

    pub(super) fn searches(&self) -> bool {
        self.options.smallest
    }

    /// `losses` has an estimated loss for each choice of each tensor.
    pub fn mixes(&self, losses: &[Vec<f64>]) -> Mixes<'_> {
        let of_unit = |unit: &Unit| -> Vec<f64> {
            let total = |choice: usize| unit.members.iter().map(|&m| losses[m][choice]).sum();
            (0..unit.bytes.len()).map(total).collect()
        };
        Mixes { budget: self, losses: self.units.iter().map(of_unit).collect() }
    }

    /// Greedily makes the affordable upgrade that saves the most loss per byte, until none is left.
    fn spend(&self, mut spare: u64, losses: &[Vec<f64>]) -> Vec<usize> {
        let best_change = |unit: usize, from: usize, spare: u64| {
            let (bytes, losses) = (&self.units[unit].bytes, &losses[unit]);
            let better = (from + 1..bytes.len())
                .filter(|&to| bytes[to] - bytes[from] <= spare && losses[to] < losses[from]);
            // Positive floats sort in the same order as their bits.
            let gain = |to: usize| (losses[from] - losses[to]) / (bytes[to] - bytes[from]) as f64;
            better.map(|to| (gain(to).to_bits(), unit, to)).max()
        };
        let mut picks = vec![0; self.units.len()];
        let mut changes: BinaryHeap<_> =
            (0..picks.len()).filter_map(|unit| best_change(unit, 0, spare)).collect();
        while let Some((_, unit, to)) = changes.pop() {
            let bytes = &self.units[unit].bytes;
            if let Some(left) = spare.checked_sub(bytes[to] - bytes[picks[unit]]) {
                (spare, picks[unit]) = (left, to);
            }
            changes.extend(best_change(unit, picks[unit], spare));
        }
        picks
    }

    fn with(&self, picks: &[usize]) -> Result<Plan> {
        let mut plan = self.unfinished.clone();
        for (unit, &pick) in self.units.iter().zip(picks) {
            for &member in &unit.members {
                let planned = &mut plan.tensors[member];
                match (&mut planned.action, &planned.choices[pick]) {
                    // Only the type changes, so that the recipe keeps its importance matrix.
                    (Action::Blocks(recipe), Action::Blocks(choice)) => {
                        (recipe.kind, recipe.carried) = (choice.kind, choice.carried);
                    }
                    (action, choice) => *action = choice.clone(),
                }
                planned.reason = Some(if planned.action.is_carried() {
                    Reason::CarriedOver
                } else {
                    Reason::Budget
                });
                planned.output_bytes = self.target.tensor_bytes(&planned.tensor, &planned.action);
            }
        }
        plan.finish(&*self.target, &self.options)
    }
}

/// The best mix of types for each size, from `smallest` bytes up.
pub struct Mixes<'b> {
    pub budget: &'b Budget,
    /// Holds the estimated loss of each choice of each unit.
    losses: Vec<Vec<f64>>,
}

impl Mixes<'_> {
    /// Returns the plan with the least estimated loss that fits in `limit` bytes.
    pub fn fit(&self, limit: u64) -> Result<Plan> {
        let Self { budget, losses } = self;
        // Headers and padding also vary with the types, which only a layout can tell.
        let mut reserve = 0;
        loop {
            let spare = (limit - budget.smallest).checked_sub(reserve);
            let picks = spare.map_or(vec![0; losses.len()], |spare| budget.spend(spare, losses));
            let plan = budget.with(&picks)?;
            match plan.output_bytes().saturating_sub(limit) {
                0 => return plan.runnable(),
                excess => reserve = 2 * reserve + excess,
            }
        }
    }

    /// Returns the estimated loss of the best mix within `limit` bytes.
    pub fn estimated_loss(&self, limit: u64) -> f64 {
        let picks = self.budget.spend(limit - self.budget.smallest, &self.losses);
        picks.into_iter().zip(&self.losses).map(|(pick, losses)| losses[pick]).sum()
    }
}
