//! What llama.cpp b9222 and Ollama 0.24 make of a result, as the tests find.

use crate::engine::base::names::excerpt;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::tokenizers;
use crate::engine::options::Runtime;
use crate::engine::recipe::{Findings, PlannedTensor, dropped_by_rule};
use crate::engine::targets::{Request, shards};

const BOTH: [Runtime; 2] = [Runtime::LlamaCpp, Runtime::Ollama];
const HEAD: &str = "output.weight";
/// The architectures that Ollama has been seen to load. It wants Qwen3-VL's tower in the same file.
const IN_OLLAMA: &str = "\
    deepseek2 gemma3 gemma4 glm4moe gpt-oss granite granitehybrid granitemoe lfm2 lfm2moe llama mamba2 \
    minimax-m2 mistral3 nemotron_h nemotron_h_moe olmo2 phi3 qwen2 qwen2vl qwen3 qwen35 qwen35moe \
    qwen3moe qwen3next smollm3";

pub fn check(
    request: &Request,
    metadata: &Metadata,
    tensors: &[PlannedTensor],
    findings: &mut Findings,
) {
    let architecture = excerpt(metadata.architecture());
    let known = request.recognized.as_deref().ok();
    if known.is_some_and(|known| !known.family.tested.in_llama_cpp) {
        let reason = format!(
            "build 9222 lacks the architecture `{architecture}`; for a newer one, use format=gguf without `runtime`"
        );
        findings.object(&[Runtime::LlamaCpp], &reason);
    }
    let has_latent_experts = metadata.setting("moe_latent_size").is_some();
    if has_latent_experts || !IN_OLLAMA.split(' ').any(|known| known == architecture) {
        let reason = format!(
            "release 0.24 is not known to load this kind of `{architecture}` model; to try it or a newer one, use format=gguf without `runtime`"
        );
        findings.object(&[Runtime::Ollama], &reason);
    }
    if shards::ranges([tensors], &request.options).is_ok_and(|ranges| ranges.len() > 1) {
        findings.object(
            &[Runtime::Ollama],
            "it is not known to load a split file; leave out `max_shard_bytes`",
        );
    }
    let ties_head = known.is_some_and(|known| known.spec.ties_head);
    if let Some(name) = dropped_by_rule(tensors).iter().find(|&name| !(ties_head && name == HEAD)) {
        findings.object(&BOTH, &format!("a rule drops `{}`", excerpt(name)));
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
        request.options.tokenizer_pre.as_ref().filter(|name| !tokenizers::is_known(name))
    {
        let message = format!(
            "quantd knows no llama.cpp that has the `tokenizer_pre` `{name}`, and one that lacks it does not load the file"
        );
        findings.object(&BOTH, &message);
        findings.warn("unknown_tokenizer_pre", message);
    }
}
