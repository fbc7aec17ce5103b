//! The keys of what the engine caches between jobs.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::engine::VERSION;
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::engine::rotation::Folding;

/// Hashes `facts` with the engine's and the package's versions, so that no key outlives a release.
pub fn versioned_digest(mut facts: Vec<Value>) -> String {
    facts.insert(0, json!([VERSION, env!("CARGO_PKG_VERSION")]));
    hex::encode(Sha256::digest(json!(facts).to_string()))
}

/// Jobs on one checkpoint may share a calibration cache if they have the same key. `adapter` maps
/// the path of each file of a merged adapter to its SHA-256, and `device` is the device's kind.
/// Returns `None` for a job that runs no calibration text.
pub fn calibration_cache_key(
    plan: &Plan,
    options: &Options,
    adapter: Value,
    device: &str,
) -> Option<String> {
    // The pattern names every option, so a new one does not compile until it is placed here.
    let Options {
        sequence_length,
        state_key,
        // These count through what the plan makes of them: the text and its number of tokens.
        calibration: _,
        calibration_tokens: _,
        effort: _,
        // These count only through what `rotate` folds into the model.
        rotate: _,
        scheme: _,
        activations: _,
        // The cache describes the original model, which these do not change.
        runtime: _,
        format: _,
        group_size: _,
        symmetric: _,
        signed_scales: _,
        threshold: _,
        threshold_value: _,
        custom: _,
        carry_over: _,
        rules: _,
        strict: _,
        limits: _,
        kv_cache: _,
        tensor_parallel: _,
        tokenizer_pre: _,
        evaluate: _,
        evaluation_text: _,
        target_bytes: _,
        smallest: _,
        max_shard_bytes: _,
        unstated: _,
    } = options;
    let planned = plan.calibrating()?;
    let text = &planned.source;
    let facts = json!([text, sequence_length, state_key, adapter, planned.key(device)]);
    let folding = Folding::of(options).map(|folding| json!(folding));
    Some(versioned_digest([facts].into_iter().chain(folding).collect()))
}

/// The jobs of a batch, which have one input, may share files if they have the same key.
pub fn batch_cache_key(options: &Options, device: &str) -> String {
    versioned_digest(vec![json!([options.state_key, Folding::of(options), device])])
}
