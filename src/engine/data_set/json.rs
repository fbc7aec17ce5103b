//! JSON that keeps the order of its keys, which shows in a prompt.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Json {
    Text(String),
    List(Vec<Json>),
    Object(IndexMap<String, Json>),
    /// Null, a boolean or a number.
    Other(Value),
}

impl Json {
    pub const NULL: Self = Self::Other(Value::Null);

    pub fn object<const N: usize>(entries: [(&str, Self); N]) -> Self {
        Self::Object(entries.map(|(key, value)| (key.to_owned(), value)).into())
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Other(Value::Null))
    }

    pub fn text(&self) -> Option<&str> {
        let Self::Text(text) = self else { return None };
        Some(text)
    }

    pub fn list(&self) -> Option<&[Self]> {
        let Self::List(items) = self else { return None };
        Some(items)
    }

    /// Spreadsheets capitalize a column's name, and tables have a null for what a row lacks.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Object(entries) = self else { return None };
        let is_it = |(own, value): &(&String, &Self)| is_key(own, key) && !value.is_null();
        entries.iter().find(is_it).map(|(_, value)| value)
    }

    /// The value of the first of these keys that it has.
    pub fn any(&self, keys: &[&str]) -> Option<&Self> {
        keys.iter().find_map(|key| self.get(key))
    }

    pub fn keys(&self) -> Vec<&String> {
        let Self::Object(entries) = self else { return Vec::new() };
        entries.keys().collect()
    }

    /// Parses a text that holds a JSON list or object, as a table's cell may. Other values are copied.
    pub fn parse_if_text(&self) -> Self {
        let to_json = self.text().filter(|text| text.trim_start().starts_with(['[', '{']));
        to_json.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| self.clone())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("its keys are texts")
    }
}

pub fn is_key(own: &str, key: &str) -> bool {
    own.trim().eq_ignore_ascii_case(key)
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}
