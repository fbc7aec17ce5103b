//! The base's tensors while an adapter changes them. A module's matrix may be a tensor, one expert
//! of a stack, or some rows of either.

use std::collections::{BTreeMap, BTreeSet};

use super::mismatch;
use super::names::BaseNames;
use super::port::{AdapterPort, uses_conv1d};
use super::tables::{Tables, is_head};
use crate::engine::base::error::Result;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::io::Floats;
use crate::engine::tensor::{LowRank, Tensor, Transform};

/// A tensor, or one expert's matrix in it with a row for each output.
#[derive(Clone, Copy)]
pub struct Slot {
    pub position: usize,
    pub expert: Option<u64>,
}

impl From<usize> for Slot {
    fn from(position: usize) -> Self {
        Self { position, expert: None }
    }
}

/// Selects every `step`th row from `first` on.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: u64,
    pub step: u64,
    pub count: u64,
}

impl Rows {
    pub fn of(self, matrix: &Tensor) -> Result<Tensor> {
        let range = self.first..self.first + (self.count - 1) * self.step + 1;
        matrix.transformed(&[Transform::Slice { axis: 0, range, step: self.step }])
    }

    /// Pads a factor to `total` rows, of which it fills these, with zeros in the others.
    pub fn spread(self, factor: &Tensor, total: u64) -> Result<Tensor> {
        let rank = factor.shape[1];
        let zeros = Tensor::of_floats(vec![1, rank], Floats(vec![0.0; rank as usize]));
        let mut order = vec![self.count as u32; total as usize];
        (0..self.count).for_each(|row| order[(self.first + row * self.step) as usize] = row as u32);
        Tensor::concatenate(&[factor.clone(), zeros], 0)?
            .transformed(&[Transform::Permute { axis: 0, order: order.into() }])
    }
}

struct Stack {
    matrices: Vec<Tensor>,
    is_transposed: bool,
}

pub struct BaseWeights {
    tensors: Vec<Tensor>,
    stacks: BTreeMap<usize, Stack>,
    changes: Changes,
    pub names: BaseNames,
    pub port: AdapterPort,
    /// Whether the model has matrices with a row for each input. `None` if its type does not tell.
    pub has_conv1d: Option<bool>,
    /// The head, if the base ties it to the embedding.
    tied_head: Option<usize>,
    /// The one tower of a model such as CLIP that was loaded for training.
    pub tower: Option<&'static str>,
}

/// Records what an adapter has done to the base's tensors, by their positions.
#[derive(Default)]
pub struct Changes {
    pub before: BTreeMap<usize, Tensor>,
    /// These were changed in a way that a tensor tied to them does not share.
    pub unshared: BTreeSet<usize>,
    /// Whether the trainer had parted a tied head from the embedding.
    pub is_untied: bool,
    /// The tokens whose rows were trained by themselves.
    pub tokens: BTreeSet<u32>,
    pub tables: Option<Tables>,
}

impl BaseWeights {
    pub fn new(
        checkpoint: &Checkpoint,
        tables: Option<Tables>,
        tied_head: Option<usize>,
        port: AdapterPort,
    ) -> Self {
        let has_conv1d = checkpoint.config.as_ref().is_some_and(uses_conv1d);
        let is_known = checkpoint.is_for_transformers() && !checkpoint.has_own_code();
        Self {
            tensors: checkpoint.tensors.clone(),
            stacks: BTreeMap::new(),
            changes: Changes { tables, ..Changes::default() },
            names: BaseNames::new(&checkpoint.tensors),
            port,
            has_conv1d: (is_known || has_conv1d).then_some(has_conv1d),
            tied_head,
            tower: None,
        }
    }

    pub fn tables(&self) -> Option<&Tables> {
        self.changes.tables.as_ref()
    }

    pub fn changes(&mut self) -> &mut Changes {
        &mut self.changes
    }

    /// The embedding and the head, if the base ties them.
    pub fn tied_pair(&self) -> Option<[usize; 2]> {
        Some([self.tables()?.embedding, self.tied_head?])
    }

    /// Records that the model was trained with its head apart from its embedding.
    pub fn untie(&mut self) {
        self.changes.is_untied = self.tied_head.take().is_some() || self.changes.is_untied;
    }

    /// Finds the tensor for a name in the adapter. A base stores tied tensors only once.
    pub fn find(&self, name: &str) -> Option<usize> {
        let tied = || {
            let [embedding, head] = self.tied_pair()?;
            let is_embedding = name.ends_with("embed_tokens.weight").then_some(embedding);
            is_embedding.or(is_head(name).then_some(head))
        };
        let in_tower = self.tower.and_then(|tower| self.names.find(&format!("{tower}.{name}")));
        in_tower.or_else(|| self.names.find(name)).or_else(tied)
    }

    /// If only one of a tied pair is among the `changed` positions, the other gets its values.
    /// Unless the adapter `keeps_tie`, the changes are only noted as unshared.
    pub fn propagate_to_tied(&mut self, changed: &[usize], keeps_tie: bool) -> Result<()> {
        if !keeps_tie {
            self.changes.unshared.extend(changed);
            return Ok(());
        }
        let Some(pair) = self.tied_pair() else { return Ok(()) };
        match pair.map(|position| changed.contains(&position)) {
            [true, false] => self.set(pair[1], &self.get(pair[0]).clone()),
            [false, true] => self.set(pair[0], &self.get(pair[1]).clone()),
            _ => Ok(()),
        }
    }

    /// Splits the stack at `position`, so that each of its experts is a slot.
    pub fn take_apart(&mut self, position: usize, is_transposed: bool) -> Result<()> {
        if self.stacks.contains_key(&position) {
            return Ok(());
        }
        let stack = &self.tensors[position];
        let stack = stack.transformed(if is_transposed { &[Transform::Transpose] } else { &[] })?;
        let matrices = (0..stack.shape[0]).map(|at| stack.transformed(&[Transform::Index(at)]));
        let matrices = matrices.collect::<Result<_>>()?;
        self.stacks.insert(position, Stack { matrices, is_transposed });
        Ok(())
    }

    pub fn get(&self, slot: impl Into<Slot>) -> &Tensor {
        match slot.into() {
            Slot { position, expert: None } => &self.tensors[position],
            Slot { position, expert: Some(at) } => &self.stacks[&position].matrices[at as usize],
        }
    }

    /// Gives the slot these values, in the type that it has.
    pub fn set(&mut self, slot: impl Into<Slot>, values: &Tensor) -> Result<()> {
        let slot = slot.into();
        let base = self.get(slot).clone();
        if base.is_float() != values.is_float() || !(base.is_float() || base.dtype == values.dtype)
        {
            let types = format!("{} in the adapter and {} in the base", values.dtype, base.dtype);
            return Err(mismatch(format!("`{}` is {types}", base.name)));
        }
        let Tensor { shape, dtype, storage, .. } = values.cast_like(&base)?;
        let changed = Tensor { shape, dtype, storage, tied_to: None, ..base };
        let Slot { position, expert } = slot;
        self.changes.before.entry(position).or_insert_with(|| self.tensors[position].clone());
        match expert.zip(self.stacks.get_mut(&position)) {
            Some((at, stack)) => stack.matrices[at as usize] = changed,
            None => self.tensors[position] = changed,
        }
        Ok(())
    }

    pub fn add(&mut self, slot: impl Into<Slot>, update: LowRank) -> Result<()> {
        let slot = slot.into();
        self.set(slot, &self.get(slot).with_low_rank(update)?)
    }

    /// Puts the stacks together again, and gives the checkpoint its tensors.
    pub fn write_to(mut self, checkpoint: &mut Checkpoint) -> Result<Changes> {
        self.stacks.retain(|position, _| self.changes.before.contains_key(position));
        for (position, Stack { matrices, is_transposed }) in self.stacks {
            let base = &self.tensors[position];
            let mut stack = Tensor::stack(&matrices)?;
            stack = stack.cast_like(base)?;
            // A reader that transposes it in its turn then reads whole rows of the merged matrices.
            stack = stack.transformed(if is_transposed { &[Transform::Transpose] } else { &[] })?;
            let Tensor { dtype, storage, .. } = stack;
            self.tensors[position] = Tensor { dtype, storage, tied_to: None, ..base.clone() };
        }
        let changed = BTreeSet::from_iter(self.changes.before.values().map(|tensor| &tensor.name));
        for tensor in &mut self.tensors {
            tensor.tied_to.take_if(|first| changed.contains(first));
        }
        checkpoint.tensors = self.tensors;
        Ok(self.changes)
    }
}
