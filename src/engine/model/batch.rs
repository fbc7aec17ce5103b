//! What a run keeps of its sequences between steps.

use std::collections::HashMap;
use std::sync::Arc;

use super::Sequences;
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Window};
use crate::engine::spec::{Expert, Lookup, Step, Value};

/// Some sequences on their way through the model.
pub struct Batch<T> {
    /// The tokens are ordered by position, from the start of the sequences on.
    pub tokens: Vec<u32>,
    /// The types are in the order of the tokens. Those that are missing are 0.
    pub token_types: Vec<u32>,
    pub at: Window,
    /// The values that a later step reads, by their ids.
    pub(super) values: HashMap<usize, Arc<T>>,
}

/// What the steps remember of earlier positions, when sequences are run a token at a time.
pub struct DecodeCache<T> {
    /// How many positions there will be.
    length: usize,
    /// The keys have the id of the value that each step makes.
    entries: HashMap<(usize, Entry), T>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entry {
    Keys,
    Values,
    /// A recurrence's state, or the latest rows of a convolution's input.
    State,
}

impl<T> Batch<T> {
    pub fn new(tokens: Vec<u32>, at: Window) -> Self {
        Self { tokens, token_types: Vec::new(), at, values: HashMap::new() }
    }

    /// The rows that an expert takes. It looks at neither tokens nor positions.
    pub fn of_expert(expert: &Expert, rows: T) -> Self {
        let mut batch = Self::new(Vec::new(), Window { sequences: 1, first_position: 0 });
        batch.set(expert.input, rows);
        batch
    }

    /// Cuts a text into batches of at most `tokens`, or of one sequence.
    pub fn of_text(text: &Sequences, tokens: usize) -> Vec<Self> {
        let batch = |part: Sequences| {
            Self::new(part.by_position(), Window { sequences: part.count(), first_position: 0 })
        };
        text.parts(tokens).map(batch).collect()
    }

    /// Returns the token of each row, without those of earlier positions.
    pub fn current_tokens(&self) -> &[u32] {
        &self.tokens[self.at.first_position * self.at.sequences..]
    }

    /// Returns the row of a small table that each of the current tokens reads.
    pub(super) fn rows_by(&self, lookup: Lookup) -> Vec<u32> {
        let row = |token: usize| match lookup {
            Lookup::Position => (token / self.at.sequences) as u32,
            Lookup::TokenType => self.token_types.get(token).copied().unwrap_or(0),
        };
        (self.at.first_position * self.at.sequences..self.tokens.len()).map(row).collect()
    }

    pub fn rows(batches: &[Self]) -> usize {
        batches.iter().map(|batch| batch.current_tokens().len()).sum()
    }

    /// Joins a value's rows in all batches into one matrix.
    pub fn join(math: &impl Math<Matrix = T>, batches: &[Self], value: Value) -> Result<T> {
        let mut joined = math.zeros(Self::rows(batches), value.width)?;
        let mut first = 0;
        for batch in batches {
            math.set_rows(&mut joined, first, batch.get(value))?;
            first += batch.current_tokens().len();
        }
        Ok(joined)
    }

    /// Undoes [`Self::join`], for batches whose rows begin at `first`.
    pub fn split(
        math: &impl Math<Matrix = T>,
        joined: &T,
        first: usize,
        batches: &[Self],
    ) -> Result<Vec<T>> {
        let mut rows = first as u32..;
        let part = |batch: &Self| {
            let rows = Vec::from_iter(rows.by_ref().take(batch.current_tokens().len()));
            math.select_rows(joined, &rows)
        };
        batches.iter().map(part).collect()
    }

    pub fn get(&self, value: Value) -> &T {
        &self.values[&value.id]
    }

    pub fn set(&mut self, value: Value, matrix: T) {
        self.values.insert(value.id, Arc::new(matrix));
    }

    /// Takes the other's values in place of its own, wherever both have one.
    pub fn overlay(&mut self, other: &Self) {
        for (id, value) in &mut self.values {
            other.values.get(id).into_iter().for_each(|new| *value = new.clone());
        }
    }

    /// Returns the same tokens with one of their values, which becomes the `other` of another model.
    pub fn with_only(&self, value: Value, other: Value) -> Option<Self> {
        let values = HashMap::from([(other.id, self.values.get(&value.id)?.clone())]);
        Some(Self { values, ..Self::new(self.tokens.clone(), self.at) })
    }

    pub fn ids(&self) -> impl Iterator<Item = usize> {
        self.values.keys().copied()
    }

    pub fn by_id(&self, id: usize) -> &T {
        &self.values[&id]
    }

    /// Keeps what a step made, and forgets what no later one reads.
    pub fn record(&mut self, step: &Step, output: Arc<T>) {
        step.last_uses.iter().for_each(|value| drop(self.values.remove(&value.id)));
        self.values.insert(step.output.id, output);
    }
}

impl<T> Clone for Batch<T> {
    fn clone(&self) -> Self {
        Self {
            tokens: self.tokens.clone(),
            token_types: self.token_types.clone(),
            at: self.at,
            values: self.values.clone(),
        }
    }
}

impl<T> DecodeCache<T> {
    pub fn new(length: usize) -> Self {
        Self { length, entries: HashMap::new() }
    }

    /// Appends the batch's keys and values to those of its earlier positions, and returns them all.
    pub(super) fn append(
        &mut self,
        math: &impl Math<Matrix = T>,
        step: &Step,
        new: [Value; 2],
        batch: &Batch<T>,
    ) -> Result<[&T; 2]> {
        let Window { sequences, first_position } = batch.at;
        let keys = [Entry::Keys, Entry::Values].map(|entry| (step.output.id, entry));
        for (key, value) in keys.into_iter().zip(new) {
            let known = self.entries.remove(&key);
            let mut all =
                known.map_or_else(|| math.zeros(self.length * sequences, value.width), Ok)?;
            math.set_rows(&mut all, first_position * sequences, batch.get(value))?;
            self.entries.insert(key, all);
        }
        Ok(keys.map(|key| &self.entries[&key]))
    }

    pub(super) fn take_state(&mut self, step: &Step) -> Option<T> {
        self.entries.remove(&(step.output.id, Entry::State))
    }

    pub(super) fn keep_state(&mut self, step: &Step, state: T) {
        self.entries.insert((step.output.id, Entry::State), state);
    }
}
