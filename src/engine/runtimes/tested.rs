//! Reads `tested.toml`, the one table of what loads where. Its first lines explain the fields.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::engine::options::Runtime;

static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("tested.toml")).expect("the table is valid"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    versions: HashMap<Runtime, String>,
    rows: Vec<TestedRow>,
    notes: HashMap<String, String>,
    /// No plan depends on this section.
    #[serde(rename = "mlx_vlm")]
    _mlx_vlm: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TestedRow {
    runtime: Runtime,
    model_types: Vec<String>,
    #[serde(default)]
    pub schemes: Vec<String>,
    #[serde(default)]
    pub other_heads: bool,
    pub limit: Option<Limit>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    OneScheme,
    OnlyFp8,
    Fails,
}

/// Returns `None` if no test has tried such a model in the runtime.
pub fn row(runtime: Runtime, model_type: &str) -> Option<&'static TestedRow> {
    let mut rows = TABLE.rows.iter().filter(|row| row.runtime == runtime);
    rows.find(|row| row.model_types.iter().any(|listed| listed == model_type))
}

pub fn version(runtime: Runtime) -> &'static str {
    TABLE.versions.get(&runtime).map_or("", String::as_str)
}

pub fn note(model_type: &str) -> Option<&'static str> {
    TABLE.notes.get(model_type).map(String::as_str)
}
