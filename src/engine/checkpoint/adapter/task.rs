//! Gives the base model the head of the task that an adapter was trained for, such as a classifier.

use serde_json::{Map, Value, json};

use super::names::{BaseNames, layer_of};
use super::parts::Parts;
use super::port::AdapterPort;
use super::settings::AdapterSettings;
use crate::engine::base::Reason;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::tensor::Tensor;

/// Each of PEFT's `task_type`s is paired with the suffix of transformers' classes for it.
const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];
/// The first four give the labels' scores.
const HEAD_MODULES: [&str; 7] = [
    "score",
    "classifier",
    "qa_outputs",
    "classification_head",
    "pre_classifier",
    "pooler",
    "head",
];
const PRETRAINING_HEADS: [&str; 6] =
    ["cls", "decoder", "lm_head", "vocab_layer_norm", "vocab_projector", "vocab_transform"];
const MAX_LABELS: u64 = 1 << 20;

fn outermost(name: &str) -> &str {
    name.trim_start_matches("language_model.").split('.').next().unwrap_or(name)
}

/// The class that was trained, if it is one with such a head.
fn trained_class(
    config: &Value,
    parts: &Parts,
    settings: &AdapterSettings,
    port: AdapterPort,
) -> Option<String> {
    // transformers' `add_adapter` saves neither the task nor the class.
    let has = |name: &str| parts.trained.contains_key(name);
    let implied = match (settings.base_class(), has("score.weight"), has("score.bias")) {
        (None, true, false) => Some("SEQ_CLS"),
        (None, true, true) => Some("TOKEN_CLS"),
        _ => None,
    };
    let named = settings.task_type.as_deref().or(implied);
    let task = TASKS.into_iter().find(|&(task, _)| named == Some(task));
    let Some((_, ending)) = task else {
        let is_of_task = |it: &&str| it.ends_with("Classification") || it.ends_with("Answering");
        return settings.base_class().filter(is_of_task).map(str::to_owned);
    };
    let base = config["architectures"][0].as_str().unwrap_or_default();
    let family = base.rsplit_once("For").map_or(base, |(family, _)| family);
    let family = family.trim_end_matches("Model").trim_end_matches("LMHead");
    let is_text_alone = port.has_text_task_classes && !family.ends_with("Text");
    Some(format!("{family}{}{ending}", if is_text_alone { "Text" } else { "" }))
}

/// Moves the tensors of a head that the base lacks, or has in another shape, out of `parts`.
pub fn adopt_head(
    checkpoint: &mut Checkpoint,
    parts: &mut Parts,
    settings: &AdapterSettings,
    port: AdapterPort,
) -> Result<()> {
    let class = checkpoint.config.as_ref().and_then(|it| trained_class(it, parts, settings, port));
    let Some(class) = class else { return Ok(()) };
    let names = BaseNames::new(&checkpoint.tensors);
    let is_new = |name: &String, tensor: &mut Tensor| {
        HEAD_MODULES.contains(&outermost(name))
            && names.find(name).is_none_or(|at| checkpoint.tensors[at].shape != tensor.shape)
    };
    let mut head = Vec::from_iter(parts.saved.extract_if(.., is_new));
    head.retain(|(name, _)| !parts.trained.contains_key(name));
    head.extend(parts.trained.extract_if(.., is_new));
    let is_scores = |(name, tensor): &&(String, Tensor)| {
        HEAD_MODULES[..4].contains(&outermost(name)) && tensor.shape.len() == 2
    };
    let Some(labels) = head.iter().filter(is_scores).map(|(_, it)| it.shape[0]).min() else {
        parts.trained.extend(head);
        return check_has(checkpoint, &class, "head", |name| {
            HEAD_MODULES[..4].contains(&outermost(name))
        });
    };
    let mut layers = checkpoint.tensors.iter().filter_map(|it| layer_of(&it.name));
    let is_decoder = layers.any(|(stack, ..)| stack.starts_with("decoder"));
    for tensor in checkpoint.tensors.iter_mut().filter(|tensor| tensor.unwanted.is_none()) {
        let module = outermost(&tensor.name);
        let is_pretraining =
            PRETRAINING_HEADS.contains(&module) && !(is_decoder && module == "decoder");
        if is_pretraining || head.iter().any(|(name, _)| *name == tensor.name) {
            tensor.unwanted = Some(Reason::Merged);
        }
    }
    let like = checkpoint.tensors.iter().rfind(|it| it.is_float() && it.shape.len() > 1).cloned();
    parts.added_head = head.len();
    for (name, tensor) in head {
        let tensor = like.as_ref().map_or_else(|| Ok(tensor.clone()), |it| tensor.cast_like(it))?;
        let file = checkpoint.weight_files.len() - 1;
        let tensor = Tensor { name, stored_name: None, file, stored_bytes: 0, ..tensor };
        checkpoint.tensors.push(tensor);
    }
    checkpoint.tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
    if class.ends_with(TASKS[0].1) && port.classifies_through_pooler {
        check_has(checkpoint, &class, "`pooler`", |name| name.contains("pooler."))?;
    }
    checkpoint.side_files.retain(|file| file.path != "generation_config.json");
    checkpoint.change_config(|config| set_task_and_labels(config, class, labels.min(MAX_LABELS)));
    Ok(())
}

/// A module that the base lacks starts at random, and is lost unless the adapter has it.
fn check_has(
    checkpoint: &Checkpoint,
    class: &str,
    module: &str,
    is_it: impl Fn(&str) -> bool,
) -> Result<()> {
    let is_whole = checkpoint.config.as_ref().is_some_and(|it| it["architectures"][0] == class);
    match is_whole || checkpoint.tensors.iter().any(|tensor| is_it(&tensor.name)) {
        true => Ok(()),
        false => Err(Fault::AdapterMismatch.because(format!(
            "the adapter was trained on a {}, whose {module} is neither in it nor in the base model; \
             train it with that module in `modules_to_save`",
            excerpt(class)
        ))),
    }
}

/// Labels that a trainer has named keep their names.
fn set_task_and_labels(config: &mut Value, class: String, labels: u64) {
    config["architectures"] = json!([class]);
    if config["id2label"].as_object().is_some_and(|named| named.len() as u64 == labels) {
        return;
    }
    let named = || (0..labels).map(|label| (label, format!("LABEL_{label}")));
    config["id2label"] =
        Map::from_iter(named().map(|(id, name)| (id.to_string(), name.into()))).into();
    config["label2id"] = Map::from_iter(named().map(|(id, name)| (name, id.into()))).into();
    if config.get("num_labels").is_some() {
        config["num_labels"] = labels.into();
    }
}
