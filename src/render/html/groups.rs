//! Sums a report's tensors by layer and by kind, which it tells from their names.

use std::collections::BTreeMap;

use crate::engine::report::TensorReport;

#[derive(Clone, Default)]
pub struct Group {
    pub label: String,
    pub original_bytes: u64,
    pub output_bytes: u64,
    pub worst_error: f64,
    squared_error: f64,
    squared_weights: f64,
    /// These count the weights that decode to below zero, to zero and to above it.
    signs: [f64; 3],
}

impl Group {
    pub fn of(tensor: &TensorReport) -> Self {
        let (decision, errors) = (&tensor.decision, &tensor.errors);
        let count: f64 = decision.shape.iter().map(|&extent| extent as f64).product();
        let worst_error = errors.relative_error.unwrap_or(0.0);
        let squared_error = errors.rmse.unwrap_or(0.0).powi(2) * count;
        let shares = [tensor.negative_ratio, tensor.zero_ratio, tensor.positive_ratio];
        Self {
            label: decision.name.clone(),
            original_bytes: decision.sizes.original_bytes,
            output_bytes: decision.sizes.output_bytes,
            worst_error,
            squared_error,
            squared_weights: if worst_error > 0.0 {
                squared_error / worst_error.powi(2)
            } else {
                0.0
            },
            signs: shares.map(|share| {
                share.filter(|_| decision.action == "quantized").unwrap_or(0.0) * count
            }),
        }
    }

    pub fn sum<'a>(label: String, members: impl IntoIterator<Item = &'a Self>) -> Self {
        members.into_iter().fold(Self { label, ..Self::default() }, |sum, member| Self {
            original_bytes: sum.original_bytes + member.original_bytes,
            output_bytes: sum.output_bytes + member.output_bytes,
            worst_error: sum.worst_error.max(member.worst_error),
            squared_error: sum.squared_error + member.squared_error,
            squared_weights: sum.squared_weights + member.squared_weights,
            signs: [0, 1, 2].map(|sign| sum.signs[sign] + member.signs[sign]),
            label: sum.label,
        })
    }

    /// The error is over the tensors that changed, as in the summary.
    pub fn error(&self) -> f64 {
        if self.squared_weights > 0.0 {
            (self.squared_error / self.squared_weights).sqrt()
        } else {
            0.0
        }
    }

    pub fn sign_shares(&self) -> Option<[f64; 3]> {
        let total: f64 = self.signs.iter().sum();
        (total > 0.0).then(|| self.signs.map(|count| count / total))
    }
}

fn gather<K: Ord>(
    tensors: &[Group],
    key: impl Fn(&str) -> Option<K>,
    label: fn(K) -> String,
) -> Vec<Group> {
    let mut members = BTreeMap::<K, Vec<&Group>>::new();
    for tensor in tensors {
        if let Some(key) = key(&tensor.label) {
            members.entry(key).or_default().push(tensor);
        }
    }
    members.into_iter().map(|(key, members)| Group::sum(label(key), members)).collect()
}

/// A layer is a name up to its first number. In a model with no such names, each tensor is one.
pub fn by_layer(tensors: &[Group]) -> Vec<Group> {
    let layer = |name: &str| {
        let parts: Vec<_> = name.split('.').collect();
        let (place, number) = parts
            .iter()
            .enumerate()
            .find_map(|(place, part)| Some((place, part.parse::<u64>().ok()?)))?;
        Some((parts[..place].iter().map(|part| format!("{part}.")).collect::<String>(), number))
    };
    let changed = |groups: Vec<Group>| -> Vec<_> {
        groups.into_iter().filter(|group| group.worst_error > 0.0).collect()
    };
    let layers = changed(gather(tensors, layer, |(stack, number)| format!("{stack}{number}")));
    if layers.len() > 1 { layers } else { changed(tensors.to_vec()) }
}

/// A kind is what follows a name's first number, with further numbers left out.
pub fn by_kind(tensors: &[Group]) -> Vec<Group> {
    let kind = |name: &str| {
        let is_number = |part: &&str| part.parse::<u64>().is_ok();
        let parts: Vec<_> = name.strip_suffix(".weight").unwrap_or(name).split('.').collect();
        let start = parts.iter().position(is_number).map_or(0, |place| place + 1);
        let words = |parts: &[&str]| {
            parts.iter().copied().filter(|part| !is_number(part)).collect::<Vec<_>>().join(".")
        };
        Some(words(&parts[start..])).filter(|kind| !kind.is_empty()).or_else(|| Some(words(&parts)))
    };
    gather(tensors, kind, |kind| kind)
}

/// Returns the groups with the most of `measure`, and then the others as one.
pub fn largest(groups: &[Group], count: usize, measure: fn(&Group) -> f64) -> Vec<Group> {
    let mut sorted: Vec<_> = groups.iter().filter(|group| measure(group) > 0.0).cloned().collect();
    sorted.sort_by(|a, b| measure(b).total_cmp(&measure(a)));
    if sorted.len() > count {
        let others = sorted.split_off(count - 1);
        sorted.push(Group::sum(format!("{} other kinds", others.len()), &others));
    }
    sorted
}
