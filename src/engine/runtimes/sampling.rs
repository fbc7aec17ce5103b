//! The sampling that a model's makers advise, which llama.cpp and Ollama take as their default.

use serde_json::{Map, Value};

use crate::engine::base::error::Result;
use crate::engine::checkpoint::InputFile;
use crate::engine::checkpoint::side_files::read_or_default;
use crate::engine::containers::gguf::Metadata;

/// Each setting's name in transformers, in GGUF and in Ollama.
const SETTINGS: [[&str; 3]; 5] = [
    ["temperature", "temp", "temperature"],
    ["top_k", "top_k", "top_k"],
    ["top_p", "top_p", "top_p"],
    ["min_p", "min_p", "min_p"],
    ["repetition_penalty", "penalty_repeat", "repeat_penalty"],
];

pub fn describe(files: &[InputFile], metadata: &mut Metadata) -> Result<()> {
    let advised = Value::Object(read_or_default::<Map<_, _>>(files, "generation_config.json")?);
    for [own, name, _] in SETTINGS {
        // Without sampling, only the penalty has any effect.
        let is_used = advised["do_sample"] != false || own == "repetition_penalty";
        let key = format!("general.sampling.{name}");
        match advised[own].as_f64().filter(|value| is_used && (0.0..1e9).contains(value)) {
            Some(count) if own == "top_k" => metadata.set(key, count as i32),
            Some(number) => metadata.set(key, number as f32),
            None => {}
        }
    }
    Ok(())
}

/// Returns the names and values of a Modelfile's parameters.
pub fn parameters(metadata: &Metadata) -> Vec<(&'static str, String)> {
    let parameter = |[_, name, in_ollama]: [&'static str; 3]| {
        let value = *metadata.numbers(&format!("general.sampling.{name}"))?.first()? as f32;
        value.is_finite().then(|| (in_ollama, value.to_string()))
    };
    SETTINGS.into_iter().filter_map(parameter).collect()
}
