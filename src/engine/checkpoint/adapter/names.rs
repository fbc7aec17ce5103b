//! Finds the base's tensor for a name in an adapter. PEFT saves the names that transformers gives
//! the modules as it runs them, whose outer parts may differ from those in the base's files.

use std::collections::HashMap;

use crate::engine::tensor::Tensor;

const OUTER_MODULES: [&str; 3] = ["model", "language_model", "backbone"];

/// Positions among the base's tensors. `None` for a name that several share.
type Positions = HashMap<String, Option<usize>>;

pub struct BaseNames {
    exact: Positions,
    bare: Positions,
    /// For an adapter of a base model, on weights that were saved with a task's head.
    without_first: Positions,
}

fn bare(name: &str) -> String {
    Vec::from_iter(name.split('.').skip_while(|part| OUTER_MODULES.contains(part))).join(".")
}

fn without_first(name: &str) -> String {
    name.split_once('.').map_or("", |(_, rest)| rest).to_owned()
}

impl BaseNames {
    pub fn new(tensors: &[Tensor]) -> Self {
        let by = |key: fn(&str) -> String| {
            let mut positions = Positions::new();
            for (position, tensor) in
                tensors.iter().enumerate().filter(|(_, tensor)| tensor.unwanted.is_none())
            {
                positions
                    .entry(key(&tensor.name))
                    .and_modify(|known| *known = None)
                    .or_insert(Some(position));
            }
            positions
        };
        Self { exact: by(str::to_owned), bare: by(bare), without_first: by(without_first) }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        let found = (self.exact.get(name).or_else(|| self.bare.get(&bare(name))))
            .or_else(|| self.exact.get(&without_first(name)))
            .or_else(|| self.without_first.get(name));
        *found?
    }
}
