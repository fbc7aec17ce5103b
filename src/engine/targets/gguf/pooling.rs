//! What sentence-transformers does after the model, which llama.cpp has to do too.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::InputFile;
use crate::engine::checkpoint::side_files::read_or_default;
use crate::engine::containers::gguf::Metadata;

/// Each mode's name, its older flag, and llama.cpp's number for it.
const MODES: [(&str, &str, u32); 3] = [
    ("mean", "pooling_mode_mean_tokens", 1),
    ("cls", "pooling_mode_cls_token", 2),
    ("lasttoken", "pooling_mode_lasttoken", 3),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

pub fn describe(files: &[InputFile], metadata: &mut Metadata) -> Result<()> {
    for Module { path, class } in read_or_default::<Vec<_>>(files, "modules.json")? {
        let refuse = |what: &str| {
            Fault::UnsupportedArchitecture.because(format!(
                "`modules.json` has {what} in `{}`, which GGUF has no place for, so the embeddings would \
                 differ; use runtime=transformers",
                excerpt(&path)
            ))
        };
        match class.rsplit('.').next().unwrap_or_default() {
            "Transformer" | "Normalize" | "LogitScore" => {}
            "Pooling" => {
                let settings = read_or_default(files, &format!("{path}/config.json"))?;
                let mode = mode(&settings).ok_or_else(|| refuse("a way of pooling"))?;
                metadata.set(format!("{}.pooling_type", metadata.architecture()), mode);
            }
            other => return Err(refuse(&format!("a {} module", excerpt(other)))),
        }
    }
    Ok(())
}

/// Returns `None` unless exactly one mode is set, and llama.cpp has it.
fn mode(settings: &Map<String, Value>) -> Option<u32> {
    let flags =
        settings.iter().filter(|(key, value)| key.starts_with("pooling_mode_") && **value == true);
    let named = settings.get("pooling_mode").and_then(Value::as_str);
    let [given] = Vec::from_iter(flags.map(|(key, _)| key.as_str()).chain(named))[..] else {
        return None;
    };
    MODES.iter().find(|(name, flag, _)| [*name, *flag].contains(&given)).map(|&(.., number)| number)
}
