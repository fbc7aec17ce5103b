//! Reads named values from a JSON object or a form, in which every value arrives as text.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::json::{self, Entries};
use crate::engine::base::names::{self, Named};

const MAX_LIST_ITEMS: usize = 1000;
/// This is room for 1,000 rules, or for the lengths of 10,000 files.
const MAX_NODES: u64 = 100_000;
/// The largest integer that every JSON reader holds exactly.
const MAX_INTEGER: f64 = 9_007_199_254_740_991.0;

fn expected(key: &str, what: &str, found: &Value) -> Error {
    invalid(key, format!("expected {what}, found {}", names::excerpt(&found.to_string())))
}

/// Null counts as absent, and so does the empty text that forms send for a blank input.
fn is_given(value: &Value) -> bool {
    !value.is_null() && *value != ""
}

/// The values of one object that have not been taken yet.
#[derive(Clone, Default)]
pub struct Fields {
    /// Messages put this before each key, as in `rules[2].`.
    prefix: String,
    values: BTreeMap<String, Value>,
    known: Vec<&'static str>,
}

impl Fields {
    pub fn new(entries: impl IntoIterator<Item = (String, Value)>) -> Result<Self> {
        Self::with_prefix(String::new(), entries)
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        Self::new(json::parse_up_to::<Entries<Value>>(MAX_NODES, bytes)?.0)
    }

    /// The fields of the object that is the value of `key`.
    pub fn nested(key: &str, value: Value) -> Result<Self> {
        match unwrap_json_text(key, value)? {
            Value::Object(object) => Self::with_prefix(format!("{key}."), object),
            other => Err(expected(key, "a JSON object", &other)),
        }
    }

    fn with_prefix(
        prefix: String,
        entries: impl IntoIterator<Item = (String, Value)>,
    ) -> Result<Self> {
        let mut values = BTreeMap::new();
        for (key, value) in entries {
            if values.insert(names::normalize(&key), value).is_some() {
                let key = format!("{prefix}{}", names::excerpt(&key));
                return Err(invalid(&key, "was given twice"));
            }
        }
        Ok(Self { prefix, values, known: Vec::new() })
    }

    pub fn take<T: FromField>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.known.push(key);
        let value = self.values.remove(key).filter(is_given);
        value.map(|value| T::from_field(&format!("{}{key}", self.prefix), value)).transpose()
    }

    /// Takes a number of bytes, which may have a unit.
    pub fn take_size(&mut self, key: &'static str) -> Result<Option<u64>> {
        Ok(self.take(key)?.map(|Size(bytes)| bytes))
    }

    /// Refuses any of these `keys`, which belong elsewhere. `problem` says where.
    pub fn refuse(&self, keys: &[&str], problem: impl Fn(&str) -> String) -> Result<()> {
        match keys.iter().find(|key| self.values.contains_key(**key)) {
            Some(key) => Err(invalid(&format!("{}{key}", self.prefix), problem(key))),
            None => Ok(()),
        }
    }

    /// A value that `other` gives replaces the one of the same name.
    pub fn overridden_by(mut self, other: Self) -> Self {
        for (key, value) in other.values {
            if is_given(&value) || !self.values.contains_key(&key) {
                self.values.insert(key, value);
            }
        }
        self
    }

    /// Estimates the memory that a copy takes.
    pub fn bytes(&self) -> u64 {
        self.values.values().map(|value| value.to_string().len() as u64).sum()
    }

    /// Refuses whatever was not taken.
    pub fn finish(self) -> Result<()> {
        match self.values.keys().next() {
            None => Ok(()),
            Some(key) => {
                let within = self.prefix.strip_suffix('.').map(|parent| format!("`{parent}`: "));
                let message = names::unknown("option", key, &self.known);
                Err(Fault::InvalidOption.because(within.unwrap_or_default() + &message))
            }
        }
    }
}

fn unwrap_json_text(key: &str, value: Value) -> Result<Value> {
    match value {
        Value::String(text) => {
            json::parse_up_to(MAX_NODES, text.as_bytes()).map_err(|error| invalid(key, error))
        }
        other => Ok(other),
    }
}

pub trait FromField: Sized {
    fn from_field(key: &str, value: Value) -> Result<Self>;
}

impl FromField for Fields {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        Self::nested(key, value)
    }
}

impl FromField for String {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let Value::String(text) = value else { return Err(expected(key, "text", &value)) };
        match text.find('\0') {
            Some(at) => {
                Err(invalid(key, format!("has a NUL at byte {at}; expected text, in UTF-8")))
            }
            None => Ok(text),
        }
    }
}

impl<T: Named> FromField for T {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        names::parse(&String::from_field(key, value)?).map_err(|problem| invalid(key, problem))
    }
}

impl FromField for bool {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        match (value.as_bool(), value.as_str().map(names::normalize).as_deref()) {
            (Some(true), _) | (_, Some("true" | "1")) => Ok(true),
            (Some(false), _) | (_, Some("false" | "0")) => Ok(false),
            _ => Err(expected(key, "true or false", &value)),
        }
    }
}

impl FromField for f64 {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        number.filter(|n: &f64| n.is_finite()).ok_or_else(|| expected(key, "a number", &value))
    }
}

impl FromField for u64 {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        match f64::from_field(key, value.clone()) {
            Ok(number) if number.fract() == 0.0 && (0.0..=MAX_INTEGER).contains(&number) => {
                Ok(number as u64)
            }
            _ => Err(expected(key, "a whole number from 0 to 2^53 - 1", &value)),
        }
    }
}

/// A number of bytes.
pub struct Size(pub u64);

impl FromField for Size {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let with_unit =
            value.as_str().filter(|text| text.trim_end().ends_with(char::is_alphabetic));
        let bytes = with_unit
            .map_or(Ok(value.clone()), |text| parse_size::parse_size(text.trim()).map(Value::from));
        let whole = bytes.ok().and_then(|bytes| u64::from_field(key, bytes).ok());
        let what = "a whole number of bytes from 0 to 2^53 - 1, or a size such as 95MB or 1.5GiB";
        whole.map(Self).ok_or_else(|| expected(key, what, &value))
    }
}

impl<T: FromField> FromField for Vec<T> {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        match unwrap_json_text(key, value)? {
            Value::Array(items) if items.len() > MAX_LIST_ITEMS => Err(invalid(
                key,
                format!("has {} items; the limit is {MAX_LIST_ITEMS}", items.len()),
            )),
            Value::Array(items) => (items.into_iter().enumerate())
                .map(|(index, item)| T::from_field(&format!("{key}[{index}]"), item))
                .collect(),
            other => Err(expected(key, "a JSON list", &other)),
        }
    }
}

/// An object whose keys are the user's own, such as file names.
impl<T: FromField> FromField for BTreeMap<String, T> {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        match unwrap_json_text(key, value)? {
            Value::Object(object) => (object.into_iter())
                .map(|(name, item)| Ok((name, T::from_field(key, item)?)))
                .collect(),
            other => Err(expected(key, "a JSON object", &other)),
        }
    }
}
