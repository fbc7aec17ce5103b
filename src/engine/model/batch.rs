//! What a run keeps of its sequences between steps.

use std::collections::HashMap;
use std::sync::Arc;

use super::Sequences;
use crate::engine::math::Window;
use crate::engine::spec::Value;

/// Some sequences on their way through the model.
pub struct Batch<T> {
    /// By position, from the start of the sequences on.
    pub tokens: Vec<u32>,
    pub at: Window,
    /// Those that a later step reads, by their ids.
    pub(super) values: HashMap<usize, Arc<T>>,
}

/// What the steps remember of earlier positions, when sequences are run a token at a time.
pub struct Cache<T> {
    /// How many positions there will be.
    pub(super) length: usize,
    /// By the id of the value that each is about.
    pub(super) entries: HashMap<(usize, Entry), T>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Entry {
    Keys,
    Values,
}

impl<T> Batch<T> {
    pub fn new(tokens: Vec<u32>, at: Window) -> Self {
        Self { tokens, at, values: HashMap::new() }
    }

    /// Batches of at most `tokens`, or of one sequence.
    pub fn of_text(text: &Sequences, tokens: usize) -> Vec<Self> {
        let batch = |part: Sequences| {
            Self::new(part.by_position(), Window { sequences: part.count(), first_position: 0 })
        };
        text.parts(tokens).map(batch).collect()
    }

    /// A token for each row.
    pub fn current_tokens(&self) -> &[u32] {
        &self.tokens[self.at.first_position * self.at.sequences..]
    }

    pub fn get(&self, value: Value) -> &T {
        &self.values[&value.id]
    }
}

impl<T> Clone for Batch<T> {
    fn clone(&self) -> Self {
        Self { tokens: self.tokens.clone(), at: self.at, values: self.values.clone() }
    }
}

impl<T> Cache<T> {
    pub fn new(length: usize) -> Self {
        Self { length, entries: HashMap::new() }
    }
}
