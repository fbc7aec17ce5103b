//! Reads `tested.toml`, the one table of what loads where. Its first lines explain the fields.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::engine::options::{Activations, Card, Runtime, Scheme};

static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("tested.toml")).expect("the table is valid"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    versions: HashMap<Runtime, String>,
    rows: Vec<TestedRow>,
    drafts: HashMap<Runtime, Vec<String>>,
    global_scales: HashMap<String, Vec<String>>,
    notes: HashMap<String, String>,
    /// No plan depends on this section.
    #[serde(rename = "mlx_vlm")]
    _mlx_vlm: IgnoredAny,
    kernels: Kernels,
    served: Served,
}

#[derive(Deserialize)]
struct Served {
    models: Vec<ServedModel>,
}

#[derive(Deserialize)]
struct ServedModel {
    model_type: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Kernels {
    cache: Vec<Card>,
    families: Vec<FamilyRow>,
    layers: Vec<LayerRow>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FamilyRow {
    model_type: String,
    unsupported_cards: Vec<Card>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerRow {
    layer: LayerKind,
    scheme: Scheme,
    activations: Option<Activations>,
    #[serde(default)]
    zero_point: bool,
    groups: Vec<u64>,
    unsupported_cards: Vec<Card>,
}

/// vLLM has other kernels for each of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerKind {
    Dense,
    Experts,
    BiasedExperts,
}

/// How a quantized layer is stored and run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerScheme {
    pub scheme: Scheme,
    /// This is `None` if only the weights are quantized.
    pub activations: Option<Activations>,
    /// This is 0 for integers with a scale for each row, and for floats, whose scheme fixes it.
    pub group: u64,
    pub zero_point: bool,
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
    #[serde(default)]
    pub projector: bool,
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

/// Whether the runtime loads a family's GGUF file that holds a draft layer.
pub fn loads_draft(runtime: Runtime, model_type: &str) -> bool {
    TABLE.drafts.get(&runtime).is_some_and(|listed| listed.iter().any(|it| it == model_type))
}

/// Whether llama.cpp multiplies a family's matrices of one kind, such as `attn_q`, by their `.scale`.
pub fn applies_global_scale(model_type: &str, kind: &str) -> bool {
    TABLE.global_scales.get(model_type).is_some_and(|kinds| kinds.iter().any(|it| it == kind))
}

/// Whether vLLM has served results of a family on a GPU, and not only loaded them.
pub fn was_served(model_type: &str) -> bool {
    TABLE.served.models.iter().any(|model| model.model_type == model_type)
}

/// Returns the cards for which vLLM has no kernel for such a layer, or `None` if none was seen to
/// have one.
pub fn cards_lacking_layer(kind: LayerKind, wanted: LayerScheme) -> Option<&'static [Card]> {
    let LayerScheme { scheme, activations, group, zero_point } = wanted;
    let row = TABLE.kernels.layers.iter().find(|row| {
        (row.layer, row.scheme, row.activations, row.zero_point)
            == (kind, scheme, activations, zero_point)
            && row.groups.contains(&group)
    });
    row.map(|row| row.unsupported_cards.as_slice())
}

/// Returns the cards on which vLLM cannot run a family even in its default scheme.
pub fn cards_lacking_family(model_type: &str) -> &'static [Card] {
    let row = TABLE.kernels.families.iter().find(|row| row.model_type == model_type);
    row.map_or(&[], |row| &row.unsupported_cards)
}

/// Returns the cards on which vLLM cannot keep its cache in FP8.
pub fn cards_lacking_cache() -> &'static [Card] {
    &TABLE.kernels.cache
}

/// Returns the group sizes that were tried in vLLM.
pub fn groups() -> BTreeSet<u64> {
    TABLE.kernels.layers.iter().flat_map(|row| &row.groups).copied().collect()
}

pub fn version(runtime: Runtime) -> &'static str {
    TABLE.versions.get(&runtime).map_or("", String::as_str)
}

pub fn note(model_type: &str) -> Option<&'static str> {
    TABLE.notes.get(model_type).map(String::as_str)
}
