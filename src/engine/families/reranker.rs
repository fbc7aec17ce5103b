//! Qwen3's rerankers, which score a document by the logits of "yes" and "no". llama.cpp takes those
//! two rows of the head as a classifier, and gives the first one's share of their softmax.

use serde_json::Value;

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, Warning, text};
use crate::engine::checkpoint::{Checkpoint, side_files};
use crate::engine::containers::gguf::Metadata;
use crate::engine::io::{Floats, SourceExt};
use crate::engine::ports::gguf::GgufPort;
use crate::engine::tensor::{Tensor, Transform};

pub const CLASSIFIER: &str = "cls.output.weight";
/// A copy for `AutoModelForSequenceClassification` has the difference of the two rows here.
const DIFFERENCE: &str = "score.weight";
pub const RANK_POOLING: u32 = 4;
pub const ANSWERS: [&str; 2] = ["yes", "no"];
const MAX_CARD_BYTES: u64 = 1 << 20;
/// The prompt that these models were trained on, from their card.
const PROMPT: &str = "\
    <|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
    Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n\
    <Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

#[derive(PartialEq)]
enum Reranker {
    Qwen,
    /// The model card says that the model ranks texts, but not how.
    Other,
    None,
}

/// Only the card, the name or the modules show a reranker. An embedder's card mentions them too.
fn kind(checkpoint: &Checkpoint) -> Result<Reranker> {
    let files = &checkpoint.side_files;
    let card = files.iter().find(|file| file.path.eq_ignore_ascii_case("readme.md"));
    let card =
        card.map(|file| file.source.read_up_to(0, MAX_CARD_BYTES.min(file.source.readable())));
    let card = text::decode(&card.transpose()?.unwrap_or_default()).text.to_lowercase();
    let names_one =
        |text: &str| ["qwen3-reranker", "qwen3-vl-reranker"].iter().any(|it| text.contains(it));
    let name = checkpoint.config.as_ref().and_then(|config| config["_name_or_path"].as_str());
    let title = card.lines().find(|line| line.starts_with("# "));
    let modules: Vec<Value> = side_files::read_or_default(files, "modules.json")?;
    let is_ranking_tag =
        |line: &str| line.starts_with("pipeline_tag") && line.contains("text-ranking");
    let mut classes = modules.iter().filter_map(|module| module["type"].as_str());
    let ranks = card.lines().any(is_ranking_tag) || classes.any(|it| it.ends_with("LogitScore"));
    let is_named =
        names_one(title.unwrap_or_default()) || names_one(&name.unwrap_or_default().to_lowercase());
    Ok(match ranks {
        _ if is_named || (ranks && names_one(&card)) => Reranker::Qwen,
        true => Reranker::Other,
        false => Reranker::None,
    })
}

pub fn is_one(checkpoint: &Checkpoint) -> bool {
    kind(checkpoint).is_ok_and(|kind| kind == Reranker::Qwen)
}

/// Whether the model is a copy for sequence classification, whose head may not give its scores.
pub fn has_own_classifier(checkpoint: &Checkpoint) -> bool {
    checkpoint.tensors.iter().any(|tensor| tensor.name == DIFFERENCE)
}

pub fn prompt([query, document]: [&str; 2]) -> String {
    PROMPT.replacen("{document}", document, 1).replacen("{query}", query, 1)
}

/// Turns a copy for sequence classification back into the causal model, and sets its one row aside.
pub fn set_classifier_aside(checkpoint: &mut Checkpoint) -> Result<()> {
    let is_difference =
        |it: &Tensor| it.name == DIFFERENCE && matches!(it.shape[..], [1, _]) && it.is_float();
    let Some(position) = checkpoint.tensors.iter().position(is_difference) else { return Ok(()) };
    if kind(checkpoint)? == Reranker::Qwen {
        checkpoint.tensors[position].unwanted = Some(Reason::Merged);
        checkpoint.change_config(|config| config["tie_word_embeddings"] = true.into());
    }
    Ok(())
}

/// Returns the classifier, if the model is such a reranker. `metadata` has to hold the vocabulary.
pub fn describe(
    checkpoint: &Checkpoint,
    port: &GgufPort,
    head: &Tensor,
    metadata: &mut Metadata,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Tensor>> {
    let architecture = metadata.architecture().to_owned();
    match kind(checkpoint)? {
        Reranker::None => return Ok(None),
        Reranker::Qwen if port.reranks => {}
        _ => {
            let message = "the model ranks texts, and llama.cpp's /rerank serves only Qwen3-Reranker's way of that; \
                           prompt the result as its card says, and read the logits";
            warnings.push(Warning::new("no_classifier", message));
            return Ok(None);
        }
    }
    let hidden = head.shape[1] as usize;
    let row = |word: &str| {
        let id = metadata.texts("tokenizer.ggml.tokens").position(|token| token == word);
        let message = format!("the model is a reranker, and its tokenizer has no token `{word}`");
        let id = id.ok_or(Fault::UnsupportedTokenizer.because(message))? as u64;
        head.transformed(&[Transform::rows(id..id + 1)])
    };
    let shape = vec![1, hidden as u64];
    let difference =
        checkpoint.tensors.iter().find(|it| it.name == DIFFERENCE && it.shape == shape);
    let rows = match difference {
        Some(difference) => {
            [difference.clone(), Tensor::of_floats(shape, Floats(vec![0.0; hidden]))]
        }
        None => [row("yes")?, row("no")?],
    };
    metadata.set(format!("{architecture}.pooling_type"), RANK_POOLING);
    metadata.set(format!("{architecture}.classifier.output_labels"), vec!["yes", "no"]);
    metadata.set("tokenizer.chat_template.rerank", PROMPT);
    let others = metadata.texts("tokenizer.chat_templates").filter(|&name| name != "rerank");
    let names = Vec::from_iter(others.chain(["rerank"]).map(str::to_owned));
    metadata.set("tokenizer.chat_templates", Vec::from_iter(names.iter().map(String::as_str)));
    let classifier = Tensor::concatenate(&rows, 0)?;
    let name = CLASSIFIER.into();
    Ok(Some(Tensor {
        name,
        stored_name: None,
        stored_bytes: 0,
        unwanted: None,
        tied_to: None,
        ..classifier
    }))
}
