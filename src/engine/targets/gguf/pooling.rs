//! What sentence-transformers does after the model, which llama.cpp has to do too.

use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::InputFile;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::Recognized;
use crate::engine::families::reranker::RANK_POOLING;
use crate::engine::model::embeddings::{Modules, max_text_tokens};
use crate::engine::runtimes::ollama::MAX_TEXT_TOKENS;

pub fn describe(files: &[InputFile], known: &Recognized, metadata: &mut Metadata) -> Result<()> {
    let refuse = |what: &str| {
        Fault::UnsupportedArchitecture.because(format!(
            "`modules.json` has {what}, which GGUF has no place for, so the embeddings would differ; \
             use runtime=transformers"
        ))
    };
    let modules = Modules::read(files)?;
    if let Some(other) = &modules.other {
        return Err(refuse(other));
    }
    let is_encoder = known.family.is_encoder();
    let number: u32 = match if is_encoder { modules.pooling_or_usual() } else { modules.pooling } {
        _ if known.spec.classifies() => RANK_POOLING,
        None => return Ok(()),
        Some(pooling) => pooling.in_gguf().ok_or_else(|| refuse("a way of pooling"))?,
    };
    metadata.set(format!("{}.pooling_type", metadata.architecture()), number);
    if is_encoder {
        let context = metadata.setting("context_length").unwrap_or(0) as u32;
        metadata.set(MAX_TEXT_TOKENS, max_text_tokens(files)?.min(context));
    }
    Ok(())
}
