//! The indexer of DeepSeek's sparse attention.

use serde_json::{Value, json};

use crate::engine::families::blocks::Indexer;
use crate::engine::ports::gguf::{GgufHeader, GgufSpec};
use crate::engine::spec::Role;

/// This key says which layers have an indexer. Without it, all do.
pub const INDEXER_OWNERS: &str = "attention.indexer.types";

pub fn describe_indexer(indexer: &Indexer, spec: &mut GgufSpec) {
    spec.size("attention.indexer.head_count", indexer.heads);
    spec.size("attention.indexer.key_length", indexer.head_dim);
    spec.size("attention.indexer.top_k", indexer.top_k);
    spec.names.push((Role::IndexerQuery, "indexer.attn_q_b"));
    spec.names.push((Role::IndexerKey, "indexer.attn_k"));
}

/// Reads what [`describe_indexer`] writes, and [`INDEXER_OWNERS`].
pub fn read_indexer(header: &GgufHeader) -> Value {
    let is_listed = header.size(INDEXER_OWNERS).is_some();
    json!({
        "index_n_heads": header.size("attention.indexer.head_count"),
        "index_head_dim": header.size("attention.indexer.key_length"),
        "index_topk": header.size("attention.indexer.top_k"),
        "indexer_types": is_listed.then(|| header.layer_types(INDEXER_OWNERS, ["full", "shared"])),
    })
}
