//! Typed reads of a model's `config.json`, with the defaults that transformers has.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;

/// No dimension may exceed this, so that products of a few cannot overflow.
const MAX_SIZE: usize = 1 << 22;
pub const MAX_LAYERS: usize = 512;
const MAX_HEAD_DIM: usize = 4096;

pub fn unsupported(problem: impl std::fmt::Display) -> Error {
    Fault::UnsupportedArchitecture.because(format!("`config.json`: {problem}"))
}

/// A default never stands in for a value that is there but unreadable.
#[derive(Clone)]
pub struct Config {
    /// The file is shared, since it may be large, and each layer may have a variant of it.
    file: Arc<Value>,
    changes: Map<String, Value>,
    defaults: Value,
}

impl Config {
    pub fn new(file: Value, defaults: Value) -> Self {
        Self { file: Arc::new(file), changes: Map::new(), defaults }
    }

    fn given(&self, key: &str) -> Option<&Value> {
        self.changes.get(key).or(self.file.get(key))
    }

    /// Returns null if the file sets the key to null, or if neither it nor the defaults have the key.
    pub fn get(&self, key: &str) -> &Value {
        self.given(key).unwrap_or(&self.defaults[key])
    }

    pub fn has(&self, key: &str) -> bool {
        !self.get(key).is_null()
    }

    /// Whether the file itself sets the key.
    pub fn is_given(&self, key: &str) -> bool {
        self.given(key).is_some_and(|value| !value.is_null())
    }

    /// Returns the first of these spellings that the file uses, or else the last.
    pub fn spelling<'k>(&self, keys: &[&'k str]) -> &'k str {
        let used = keys.iter().find(|key| self.is_given(key));
        used.unwrap_or(&keys[keys.len() - 1])
    }

    fn or_default(&self, key: &str) -> &Value {
        if self.has(key) { self.get(key) } else { &self.defaults[key] }
    }

    pub fn size_up_to(&self, key: &str, limit: usize) -> Result<usize> {
        let size = self.or_default(key).as_u64().map(|size| size as usize);
        size.filter(|size| (1..=limit).contains(size)).ok_or_else(|| {
            unsupported(format!("`{key}` has to be a whole number from 1 to {limit}"))
        })
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_up_to(key, MAX_SIZE)
    }

    /// Returns `None` for null, and for zero.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        (self.has(key) && self.get(key) != 0).then(|| self.size(key)).transpose()
    }

    /// Reads a count of positions, which may be far larger than any dimension of a matrix.
    pub fn positions(&self, key: &str) -> Result<Option<usize>> {
        let is_set = self.has(key) && self.get(key) != 0;
        is_set.then(|| self.size_up_to(key, u32::MAX as usize)).transpose()
    }

    pub fn layer_count(&self) -> Result<usize> {
        self.size_up_to("num_hidden_layers", MAX_LAYERS)
    }

    /// RoPE and the attention kernels take a head's columns in pairs.
    pub fn head_size(&self, key: &str) -> Result<usize> {
        let size = self.size_up_to(key, MAX_HEAD_DIM)?;
        if size.is_multiple_of(2) { Ok(size) } else { Err(self.refuse(key)) }
    }

    pub fn number(&self, key: &str) -> Result<f64> {
        let number = self.or_default(key).as_f64().filter(|&number| number > 0.0);
        number.ok_or_else(|| unsupported(format!("`{key}` has to be a positive number")))
    }

    pub fn optional_number(&self, key: &str) -> Result<Option<f64>> {
        self.has(key).then(|| self.number(key)).transpose()
    }

    /// Null counts as false.
    pub fn flag(&self, key: &str) -> Result<bool> {
        let flag = if self.has(key) { self.get(key).as_bool() } else { Some(false) };
        flag.ok_or_else(|| unsupported(format!("`{key}` has to be true or false")))
    }

    /// Reads a string, and returns the value that `choices` pairs with it.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let found = choices.iter().find(|(word, _)| self.or_default(key) == word);
        found.map(|&(_, meaning)| meaning).ok_or_else(|| self.refuse(key))
    }

    /// Returns `None` if the setting is missing, and refuses an entry for which `read` gives `None`.
    pub fn list<T>(&self, key: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        let entries = || self.get(key).as_array()?.iter().map(&read).collect::<Option<Vec<T>>>();
        self.has(key).then(|| entries().ok_or_else(|| self.refuse(key))).transpose()
    }

    /// Reads a list with an entry for each layer. `usual` supplies the entries that the list lacks.
    pub fn by_layer<T>(
        &self,
        key: &str,
        read: impl Fn(&Value) -> Option<T>,
        usual: impl Fn(usize) -> T,
    ) -> Result<Vec<T>> {
        let layers = self.layer_count()?;
        let mut entries = self.list(key, read)?.unwrap_or_default();
        entries.extend((entries.len()..layers).map(usual));
        entries.truncate(layers);
        Ok(entries)
    }

    /// Whether the setting is missing or has this value.
    pub fn is_usual(&self, key: &str, usual: impl Into<Value>) -> bool {
        let (found, usual) = (self.get(key), usual.into());
        found.is_null()
            || *found == usual
            || (found.is_number() && found.as_f64() == usual.as_f64())
    }

    /// Refuses every other value of a setting that would change the computation.
    pub fn require(&self, key: &str, usual: impl Into<Value>) -> Result<()> {
        if self.is_usual(key, usual) { Ok(()) } else { Err(self.refuse(key)) }
    }

    /// Refuses a setting that is not a divisor of `whole`.
    pub fn divisor_of(&self, key: &str, whole: usize) -> Result<usize> {
        let size = self.size(key)?;
        let message = || unsupported(format!("`{key}` is {size}, and has to divide {whole}"));
        whole.is_multiple_of(size).then_some(size).ok_or_else(message)
    }

    pub fn refuse(&self, key: &str) -> Error {
        let found = excerpt(&self.get(key).to_string());
        unsupported(format!("quantd cannot run or convert a model whose `{key}` is {found}"))
    }

    /// Returns all the settings as one object, defaults included.
    pub fn with_defaults(&self) -> Value {
        let parts = [self.defaults.as_object(), self.file.as_object(), Some(&self.changes)];
        Value::Object(parts.into_iter().flatten().flat_map(Clone::clone).collect())
    }

    /// Returns a copy in which one setting is overridden.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut config = self.clone();
        config.changes.insert(key.to_owned(), value.into());
        config
    }

    /// Returns a copy with one more default, unless the family has its own for the key.
    pub fn with_default(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut config = self.clone();
        if config.defaults[key].is_null() {
            config.defaults[key] = value.into();
        }
        config
    }
}
