//! What llama.cpp and Ollama make of a result, as the tests find with the versions in `tested.toml`.

use crate::engine::base::names::excerpt;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{FAMILIES, Family, tokenizers};
use crate::engine::options::Runtime;
use crate::engine::recipe::{Findings, PlannedTensor, dropped_by_rule};
use crate::engine::runtimes::tested;
use crate::engine::targets::{Request, shards};

const RUNTIMES: [Runtime; 2] = [Runtime::LlamaCpp, Runtime::Ollama];
const HEAD: &str = "output.weight";

pub fn check(
    request: &Request,
    metadata: &Metadata,
    tensors: &[PlannedTensor],
    findings: &mut Findings,
) {
    let architecture = excerpt(metadata.architecture());
    let known = request.recognized.as_deref().ok();
    let [llama_cpp, ollama] = RUNTIMES.map(tested::version);
    let is_tested = |runtime, family: &Family| tested::row(runtime, family.model_type).is_some();
    if known.is_some_and(|known| !is_tested(Runtime::LlamaCpp, known.family)) {
        let reason = format!(
            "{llama_cpp} is not known to load this kind of `{architecture}` model; to try it or a newer build, use format=gguf without `runtime`"
        );
        findings.mark_unsupported(Runtime::LlamaCpp, &reason);
    }
    // A GGUF input that the job does not run is known only by its architecture.
    let may_be_of = |family: &Family| match known {
        Some(known) => known.family.model_type == family.model_type,
        None => family.gguf.architectures.contains(&metadata.architecture()),
    };
    let is_in_ollama =
        FAMILIES.iter().any(|family| may_be_of(family) && is_tested(Runtime::Ollama, family));
    if !is_in_ollama || metadata.setting("moe_latent_size").is_some() {
        let reason = format!(
            "release {ollama} is not known to load this kind of `{architecture}` model; to try it or a newer one, use format=gguf without `runtime`"
        );
        findings.mark_unsupported(Runtime::Ollama, &reason);
    }
    if shards::ranges([tensors], &request.options).is_ok_and(|ranges| ranges.len() > 1) {
        findings.mark_unsupported(
            Runtime::Ollama,
            "it is not known to load a split file; leave out `max_shard_bytes`",
        );
    }
    let ties_head = known.is_some_and(|known| known.spec.ties_head);
    if let Some(name) = dropped_by_rule(tensors).iter().find(|&name| !(ties_head && name == HEAD)) {
        findings.mark_all_unsupported(&RUNTIMES, &format!("a rule drops `{}`", excerpt(name)));
    }
    let is_second_copy = |planned: &PlannedTensor| {
        planned.tensor.name == HEAD && planned.is_written() && planned.tensor.stored_bytes > 0
    };
    if ties_head && tensors.iter().any(is_second_copy) {
        let message = format!(
            "the configuration ties the head, but it is stored too, and so is written; if it only repeats the embedding, the rule `{HEAD}=drop` saves its room"
        );
        findings.warn("tied_head_stored", message);
    }
    if let Some(name) =
        request.options.tokenizer_pre.as_ref().filter(|name| !tokenizers::is_tested(name))
    {
        let message = format!(
            "{llama_cpp} has no `tokenizer_pre` `{name}`, and a build that lacks it refuses to load the file; \
             Ollama would guess other rules, so there is no Modelfile"
        );
        findings.mark_all_unsupported(&RUNTIMES, &message);
        findings.warn("unknown_tokenizer_pre", message);
    }
}
