//! Rules that choose a scheme for each tensor by its name.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use super::{Fields, FromField, Scheme};
use crate::engine::base::error::{Result, invalid};
use crate::engine::base::names::{self, Named};

const MAX_PATTERN_BYTES: usize = 1024;

/// Chooses what happens to the tensors whose names match.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rule {
    /// A glob on the whole name: `*`, `?`, `[0-9]` and `{a,b}`. Case counts.
    #[serde(rename = "match")]
    #[schema(example = "*.lm_head.*")]
    pub pattern: String,
    /// A scheme, `keep` or `drop`.
    pub scheme: Treatment,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Treatment {
    Keep,
    Drop,
    #[serde(untagged)]
    Scheme(Scheme),
}

impl Treatment {
    fn names() -> impl Iterator<Item = &'static str> {
        Scheme::ALL.iter().map(|scheme| scheme.name()).chain(["keep", "drop"])
    }
}

impl PartialSchema for Treatment {
    fn schema() -> RefOr<Schema> {
        let text = ObjectBuilder::new().schema_type(Type::String).enum_values(Some(Self::names()));
        text.description(Some("What a rule does with the tensors that it matches.")).into()
    }
}

impl ToSchema for Treatment {
    /// Generated clients know it by this name.
    fn name() -> std::borrow::Cow<'static, str> {
        "Target".into()
    }
}

impl FromField for Treatment {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let text = String::from_field(key, value)?;
        match names::normalize(&text).as_str() {
            "keep" => Ok(Self::Keep),
            "drop" => Ok(Self::Drop),
            _ => names::parse(&text).map(Self::Scheme).map_err(|_| {
                let valid: Vec<_> = Self::names().collect();
                invalid(key, names::unknown("value", &text, &valid))
            }),
        }
    }
}

impl FromField for Rule {
    fn from_field(key: &str, value: Value) -> Result<Self> {
        let mut fields = Fields::nested(key, value)?;
        let (pattern, scheme) = (fields.take::<String>("match")?, fields.take("scheme")?);
        fields.finish()?;
        match pattern.zip(scheme) {
            None => Err(invalid(key, "needs both `match` and `scheme`")),
            Some((pattern, _)) if pattern.len() > MAX_PATTERN_BYTES => {
                Err(invalid(key, format!("`match` is longer than {MAX_PATTERN_BYTES} bytes")))
            }
            Some((pattern, scheme)) => Ok(Self { pattern, scheme }),
        }
    }
}

pub struct RuleSet(GlobSet);

impl RuleSet {
    pub fn compile(rules: &[Rule]) -> Result<Self> {
        let mut globs = GlobSetBuilder::new();
        for (index, rule) in rules.iter().enumerate() {
            let glob = GlobBuilder::new(&rule.pattern).empty_alternates(true).build();
            globs.add(glob.map_err(|error| invalid(&format!("rules[{index}].match"), error))?);
        }
        globs.build().map(Self).map_err(|error| invalid("rules", error))
    }

    /// The positions of the rules that match, in order.
    pub fn matches(&self, name: &str) -> Vec<usize> {
        self.0.matches(name)
    }
}
