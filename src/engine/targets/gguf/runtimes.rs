//! What llama.cpp and Ollama make of a result, as the tests find with the versions in `tested.toml`.

use crate::engine::base::names::excerpt;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::reranker::RANK_POOLING;
use crate::engine::families::{FAMILIES, Family, tokenizers};
use crate::engine::options::Runtime;
use crate::engine::ports::gguf::OllamaRenderer;
use crate::engine::recipe::{Findings, PlannedTensor, dropped_by_rule};
use crate::engine::runtimes::ollama::WITH_LLAMA_SERVER;
use crate::engine::runtimes::tested;
use crate::engine::targets::Request;

const RUNTIMES: [Runtime; 2] = [Runtime::LlamaCpp, Runtime::Ollama];
const HEAD: &str = "output.weight";

/// A GGUF input that the job does not run is known only by its architecture, which families may share.
fn families<'a>(
    request: &'a Request,
    metadata: &'a Metadata,
) -> impl Iterator<Item = &'static Family> + 'a {
    FAMILIES.iter().copied().filter(move |family| match request.recognized.as_deref() {
        Ok(known) => known.family.model_type == family.model_type,
        Err(_) => family.gguf.architectures.contains(&metadata.architecture()),
    })
}

pub fn ollama_renderers(request: &Request, metadata: &Metadata) -> &'static [OllamaRenderer] {
    families(request, metadata)
        .next()
        .map(|family| family.gguf.ollama_renderers)
        .unwrap_or_default()
}

/// Returns whether the Ollama of the tests loads a result of these files, without llama.cpp's server.
pub fn suits_tested_ollama(
    request: &Request,
    metadata: &Metadata,
    parts: usize,
    has_projector: bool,
) -> bool {
    let mut rows = families(request, metadata)
        .filter_map(|family| tested::row(Runtime::Ollama, family.model_type));
    parts == 1
        && !has_word_pieces(metadata)
        && metadata.setting("moe_latent_size").is_none()
        && rows.any(|row| row.projector || !has_projector)
}

/// The tested Ollama has a WordPiece of its own, which takes every word with an accent for unknown.
fn has_word_pieces(metadata: &Metadata) -> bool {
    metadata.text("tokenizer.ggml.model") == Some(tokenizers::WORD_PIECES)
}

pub fn check(
    request: &Request,
    metadata: &Metadata,
    tensors: &[PlannedTensor],
    findings: &mut Findings,
) {
    let architecture = excerpt(metadata.architecture());
    let known = request.recognized.as_deref().ok();
    let llama_cpp = tested::version(Runtime::LlamaCpp);
    let is_tested = |family: &Family| tested::row(Runtime::LlamaCpp, family.model_type).is_some();
    if !families(request, metadata).any(is_tested) {
        let reason = |subject: &str| {
            format!(
                "{subject} is not known to load this kind of `{architecture}` model; to try it or a newer build, use format=gguf without `runtime`"
            )
        };
        findings.mark_unsupported(Runtime::Ollama, &reason("it"));
        if known.is_some() {
            findings.mark_unsupported(Runtime::LlamaCpp, &reason(llama_cpp));
        }
    }
    if families(request, metadata).any(Family::is_encoder)
        && metadata.setting("pooling_type") == Some(RANK_POOLING.into())
    {
        findings.mark_unsupported(Runtime::Ollama, "it serves no rerankers; use runtime=llama.cpp");
    }
    if request.options.runtime == Some(Runtime::Ollama) && has_word_pieces(metadata) {
        let message = format!(
            "use Ollama {WITH_LLAMA_SERVER} or later: earlier ones misread accents, curly quotes and symbols such as `$` \
             in any WordPiece model, and give wrong embeddings for texts that have them"
        );
        findings.warn("needs_later_ollama", message);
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
