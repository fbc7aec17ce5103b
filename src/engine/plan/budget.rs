//! Gives each tensor the type that does the least damage within a size.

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
    /// All that it takes to finish the plan, once the choices are made.
    unsettled: Plan,
    target: Box<dyn Target>,
    options: Options,
}

/// Tensors that take the same choice. Each has the same list of them, smallest first.
struct Unit {
    members: Vec<usize>,
    bytes: Vec<u64>,
}

/// The tensors that a server fuses, and each other one by itself.
fn families(tensors: &[PlannedTensor], target: &dyn Target) -> Vec<Vec<usize>> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for (index, planned) in tensors.iter().enumerate() {
        let key = target.budget_unit(planned);
        if key.is_some() || !planned.choices.is_empty() {
            families.entry(key.ok_or(index)).or_default().push(index);
        }
    }
    families.into_values().collect()
}

impl Unit {
    /// Leaves the family the choices that all of it has. A member with a rule has only its scheme.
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
    /// The plan to show and to queue. If the budget cannot be met, that is the smallest one.
    pub(super) fn plan(
        mut unsettled: Plan,
        target: Box<dyn Target>,
        options: &Options,
        limit: u64,
    ) -> Result<Plan> {
        let families = families(&unsettled.tensors, &*target).into_iter();
        let units =
            families.filter_map(|family| Unit::new(&mut unsettled.tensors, family, &*target));
        let (units, options) = (units.collect(), options.clone());
        let mut budget = Self { limit, smallest: 0, units, unsettled, target, options };
        let mut smallest = budget.with(&vec![0; budget.units.len()])?;
        budget.smallest = smallest.output_bytes();
        if budget.smallest > limit {
            let message = format!(
                "`target_bytes` is {limit}, and the smallest possible result with these options has {} bytes",
                budget.smallest
            );
            smallest.findings.block(Fault::BudgetTooSmall, message, Vec::new());
        }
        if smallest.findings.is_blocked() {
            return Ok(smallest);
        }
        let largest: Vec<_> = budget.units.iter().map(|unit| unit.bytes.len() - 1).collect();
        let largest = budget.with(&largest)?;
        Ok(Plan { budget: Some(Arc::new(budget)), ..largest })
    }

    pub(super) fn searches(&self) -> bool {
        self.options.smallest
    }

    /// `damages` has a figure for each tensor's choices.
    pub fn mixes(&self, damages: &[Vec<f64>]) -> Mixes<'_> {
        let of_unit = |unit: &Unit| -> Vec<f64> {
            let total = |choice: usize| unit.members.iter().map(|&m| damages[m][choice]).sum();
            (0..unit.bytes.len()).map(total).collect()
        };
        Mixes { budget: self, damages: self.units.iter().map(of_unit).collect() }
    }

    /// Again and again makes the affordable change that spares the most damage for each byte.
    fn spend(&self, mut spare: u64, damages: &[Vec<f64>]) -> Vec<usize> {
        let best_change = |unit: usize, from: usize, spare: u64| {
            let (bytes, damages) = (&self.units[unit].bytes, &damages[unit]);
            let better = (from + 1..bytes.len())
                .filter(|&to| bytes[to] - bytes[from] <= spare && damages[to] < damages[from]);
            // Floats above zero order as their bits do.
            let gain = |to: usize| (damages[from] - damages[to]) / (bytes[to] - bytes[from]) as f64;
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
        let mut plan = self.unsettled.clone();
        for (unit, &pick) in self.units.iter().zip(picks) {
            for &member in &unit.members {
                let planned = &mut plan.tensors[member];
                match (&mut planned.action, &planned.choices[pick]) {
                    // It keeps its importance.
                    (Action::Blocks(recipe), Action::Blocks(choice)) => recipe.kind = choice.kind,
                    (action, choice) => *action = choice.clone(),
                }
                planned.reason = Some(Reason::Budget);
                planned.output_bytes = self.target.tensor_bytes(&planned.tensor, &planned.action);
            }
        }
        plan.settled(&*self.target, &self.options)
    }
}

/// The best mix of types for each size, from `smallest` bytes up.
pub struct Mixes<'b> {
    pub budget: &'b Budget,
    /// For each unit's choices.
    damages: Vec<Vec<f64>>,
}

impl Mixes<'_> {
    /// The plan with the least damage that fits.
    pub fn fit(&self, limit: u64) -> Result<Plan> {
        let Self { budget, damages } = self;
        // Headers and padding also vary with the types, which only a layout can tell.
        let mut reserve = 0;
        loop {
            let spare = (limit - budget.smallest).checked_sub(reserve);
            let picks = spare.map_or(vec![0; damages.len()], |spare| budget.spend(spare, damages));
            let plan = budget.with(&picks)?;
            match plan.output_bytes().saturating_sub(limit) {
                0 => return plan.runnable(),
                excess => reserve = 2 * reserve + excess,
            }
        }
    }

    /// The estimated damage of that plan.
    pub fn damage(&self, limit: u64) -> f64 {
        let picks = self.budget.spend(limit - self.budget.smallest, &self.damages);
        picks.into_iter().zip(&self.damages).map(|(pick, damages)| damages[pick]).sum()
    }
}
