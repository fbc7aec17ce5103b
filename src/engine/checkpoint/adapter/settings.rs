//! `adapter_config.json`, as PEFT writes it.

use regex::RegexSet;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::unsupported;
use crate::engine::base::error::Result;
use crate::engine::base::json::Entries;
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{InputFile, side_files};

/// With any of these, an adapter is more than a low-rank update of each module's own weights.
const OTHER_KINDS: [&str; 9] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
];
/// The ways to start a LoRA that leave the base model as it is.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
const DEFAULT_ALPHA: f64 = 8.0;

#[derive(Deserialize)]
pub struct Settings {
    lora_alpha: Option<f64>,
    alpha_pattern: Option<Entries<f64>>,
    use_rslora: Option<bool>,
    pub use_dora: Option<bool>,
    pub fan_in_fan_out: Option<bool>,
    pub ensure_weight_tying: Option<bool>,
    pub task_type: Option<String>,
    modules_to_save: Option<Vec<String>>,
    /// One for each entry of `alpha_pattern`.
    #[serde(skip)]
    patterns: RegexSet,
}

impl Settings {
    pub fn read(file: &InputFile) -> Result<Self> {
        refuse_other_kinds(&side_files::read_json::<Map<_, _>>(file)?.into())?;
        let settings: Self = side_files::read_json(file)?;
        let patterns = settings.alphas().iter().map(|(key, _)| format!(r"^(.*\.)?({key})$"));
        let patterns = RegexSet::new(patterns).map_err(|error| {
            unsupported(format!(
                "its `alpha_pattern` cannot be read: {}",
                excerpt(&error.to_string())
            ))
        })?;
        Ok(Self { patterns, ..settings })
    }

    fn alphas(&self) -> &[(String, f64)] {
        self.alpha_pattern.as_ref().map_or(&[], |entries| &entries.0)
    }

    /// What the product of a module's two factors is multiplied by.
    pub fn scale(&self, module: &str, rank: u64) -> f32 {
        let own = self.patterns.matches(module).iter().next().map(|entry| self.alphas()[entry].1);
        let divisor =
            if self.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 };
        (own.or(self.lora_alpha).unwrap_or(DEFAULT_ALPHA) / divisor) as f32
    }

    /// Whether a copy of the module was trained whole.
    pub fn trains_whole(&self, module: &str) -> bool {
        self.modules_to_save.iter().flatten().any(|ending| module.ends_with(ending))
    }
}

fn refuse_other_kinds(settings: &Value) -> Result<()> {
    let kind = settings["peft_type"].as_str().unwrap_or("not given");
    if !kind.eq_ignore_ascii_case("lora") {
        return Err(unsupported(format!("its `peft_type` is {}", excerpt(kind))));
    }
    let is_set = |key: &&str| match &settings[key] {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    if let Some(key) = OTHER_KINDS.into_iter().find(is_set) {
        return Err(unsupported(format!("it uses `{key}`")));
    }
    match settings["init_lora_weights"].as_str() {
        Some(start) if !PLAIN_STARTS.contains(&start.to_lowercase().as_str()) => {
            Err(unsupported(format!(
                "its `init_lora_weights` is {}, which changes the base model too",
                excerpt(start)
            )))
        }
        _ => Ok(()),
    }
}
