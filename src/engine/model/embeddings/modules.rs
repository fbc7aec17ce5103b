//! What sentence-transformers does around a model, as `modules.json` and its neighbours say.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::side_files::read_or_default;
use crate::engine::checkpoint::{Checkpoint, InputFile};

const SETTINGS: &str = "sentence_bert_config.json";

/// How the tokens' states become one vector.
#[derive(Clone, Copy, PartialEq)]
pub enum Pooling {
    Mean,
    First,
    Last,
    Max,
}

/// Each mode has a name, and a flag in older files.
const MODES: [(Pooling, [&str; 2]); 4] = [
    (Pooling::Mean, ["mean", "pooling_mode_mean_tokens"]),
    (Pooling::First, ["cls", "pooling_mode_cls_token"]),
    (Pooling::Last, ["lasttoken", "pooling_mode_lasttoken"]),
    (Pooling::Max, ["max", "pooling_mode_max_tokens"]),
];

#[derive(Default)]
pub struct Modules {
    /// Whether any module pools, even in a way that quantd lacks.
    pub pools: bool,
    pub pooling: Option<Pooling>,
    /// This describes the first module that quantd does not compute, as in "a Dense module in `2_Dense`".
    pub other: Option<String>,
    /// Whether texts are put in lower case before the tokenizer sees them.
    pub lowercases: bool,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Modules {
    /// A GGUF file has only its pooling left of them.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let Some(metadata) = &checkpoint.gguf else { return Self::read(&checkpoint.side_files) };
        let pooling = metadata.setting("pooling_type").and_then(Pooling::of_gguf);
        Ok(Self { pools: pooling.is_some(), pooling, ..Self::default() })
    }

    pub fn read(files: &[InputFile]) -> Result<Self> {
        let listed: Vec<Module> = read_or_default(files, "modules.json")?;
        let mut modules = Self::default();
        if !listed.is_empty() {
            let settings: Value = read_or_default(files, SETTINGS)?;
            modules.lowercases = settings["do_lower_case"] == true;
        }
        for Module { path, class } in listed {
            let other = match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" | "Normalize" | "LogitScore" => None,
                "Pooling" => {
                    modules.pools = true;
                    modules.pooling =
                        mode(&read_or_default(files, &format!("{path}/config.json"))?);
                    modules.pooling.is_none().then(|| "a way of pooling".to_owned())
                }
                other => Some(format!("a {} module", excerpt(other))),
            };
            modules.other =
                modules.other.or(other.map(|it| format!("{it} in `{}`", excerpt(&path))));
        }
        Ok(modules)
    }

    /// Returns `None` for a way of pooling that quantd lacks. A model that names none gets the mean.
    pub fn pooling_or_usual(&self) -> Option<Pooling> {
        if self.pools { self.pooling } else { Some(Pooling::Mean) }
    }
}

/// Returns the number of tokens to which texts are cut, unless the model has fewer positions.
///
/// Releases state it for the first module. A model that sentence-transformers saves today has it only
/// for its tokenizer, where 1e30 stands for no limit.
pub fn max_text_tokens(files: &[InputFile]) -> Result<u32> {
    for (file, key) in [(SETTINGS, "max_seq_length"), ("tokenizer_config.json", "model_max_length")]
    {
        let settings: Value = read_or_default(files, file)?;
        if settings[key].is_null() {
            continue;
        }
        let length = settings[key].as_f64().filter(|&it| it >= 1.0 && it.fract() == 0.0);
        return length.map(|it| it as u32).ok_or_else(|| {
            let problem = format!("`{key}` has to be a whole number from 1 on");
            Fault::UnsupportedTokenizer.because(problem).in_file(file)
        });
    }
    Ok(u32::MAX)
}

/// Returns `None` unless exactly one mode is set, and it is a known one.
fn mode(settings: &Map<String, Value>) -> Option<Pooling> {
    let flags =
        settings.iter().filter(|(key, value)| key.starts_with("pooling_mode_") && **value == true);
    let named = settings.get("pooling_mode").and_then(Value::as_str);
    let [given] = Vec::from_iter(flags.map(|(key, _)| key.as_str()).chain(named))[..] else {
        return None;
    };
    MODES.iter().find(|(_, names)| names.contains(&given)).map(|&(mode, _)| mode)
}

impl Pooling {
    /// Returns llama.cpp's `pooling_type`, if it has this one.
    pub fn in_gguf(self) -> Option<u32> {
        match self {
            Self::Mean => Some(1),
            Self::First => Some(2),
            Self::Last => Some(3),
            Self::Max => None,
        }
    }

    pub(super) fn of_gguf(number: u64) -> Option<Self> {
        let mut modes = MODES.into_iter().map(|(mode, _)| mode);
        modes.find(|mode| mode.in_gguf().map(u64::from) == Some(number))
    }

    /// `states` has a row of `width` values for each token, and at least one.
    pub(super) fn apply(self, states: &[f32], width: usize) -> Vec<f64> {
        let rows = states.len() / width;
        let pool = |column: usize| {
            let values = states[column..].iter().step_by(width).map(|&value| f64::from(value));
            match self {
                Self::Mean => values.sum::<f64>() / rows as f64,
                Self::First => states[column].into(),
                Self::Last => states[(rows - 1) * width + column].into(),
                Self::Max => values.max_by(f64::total_cmp).unwrap_or(f64::NAN),
            }
        };
        (0..width).map(pool).collect()
    }
}
