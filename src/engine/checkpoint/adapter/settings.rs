//! `adapter_config.json`, as PEFT and mlx-lm write it.

use regex::RegexSet;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::unsupported;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::json::Entries;
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{InputFile, side_files};

/// With any of these, an adapter is more than a low-rank update of each module's own weights.
const UNSUPPORTED_SETTINGS: [&str; 4] =
    ["kasa_config", "megatron_config", "use_bdlora", "use_qalora"];
/// With any of these, what an adapter does depends on the input or needs further layers.
const UNMERGEABLE_SETTINGS: [&str; 3] =
    ["alora_invocation_tokens", "arrow_config", "layer_replication"];
/// Adapters of these `peft_type`s depend on the input or need further layers too.
const UNMERGEABLE_TYPES: [&str; 9] = [
    "ADAPTION_PROMPT",
    "CARTRIDGE",
    "CPT",
    "MULTITASK_PROMPT_TUNING",
    "POLY",
    "PREFIX_TUNING",
    "PROMPT_TUNING",
    "P_TUNING",
    "XLORA",
];
/// These values of `init_lora_weights` leave the base model as it is.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
const DEFAULT_ALPHA: f64 = 8.0;

#[derive(Deserialize)]
pub struct AdapterSettings {
    lora_alpha: Option<f64>,
    alpha_pattern: Option<Entries<f64>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    pub fan_in_fan_out: Option<bool>,
    ensure_weight_tying: Option<bool>,
    pub task_type: Option<String>,
    modules_to_save: Option<Vec<String>>,
    target_parameters: Option<Vec<String>>,
    #[serde(alias = "token_indices")]
    trainable_token_indices: Option<Tokens>,
    /// Only mlx-lm writes this.
    lora_parameters: Option<MlxParameters>,
    /// Each entry of `alpha_pattern` has a pattern here.
    #[serde(skip)]
    patterns: RegexSet,
    #[serde(skip)]
    all: Value,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Tokens {
    OfEmbedding(Vec<u32>),
    ByModule(Entries<Vec<u32>>),
}

#[derive(Deserialize)]
struct MlxParameters {
    scale: f32,
}

impl AdapterSettings {
    pub fn read(file: &InputFile) -> Result<Self> {
        let all = side_files::read_json::<Map<_, _>>(file)?.into();
        refuse_other_kinds(&all)?;
        let settings: Self = side_files::read_json(file)?;
        let patterns = settings.alphas().iter().map(|(key, _)| format!(r"^(.*\.)?({key})$"));
        let patterns = RegexSet::new(patterns).map_err(|error| {
            unsupported(format!(
                "its `alpha_pattern` cannot be read: {}",
                excerpt(&error.to_string())
            ))
        })?;
        Ok(Self { patterns, all, ..settings })
    }

    fn alphas(&self) -> &[(String, f64)] {
        self.alpha_pattern.as_ref().map_or(&[], |entries| &entries.0)
    }

    /// The product of the two factors of a module, or of a parameter, is multiplied by this.
    pub fn scale(&self, target: &str, rank: u64) -> f32 {
        if let Some(parameters) = &self.lora_parameters {
            return parameters.scale;
        }
        let own = self.patterns.matches(target).iter().next().map(|entry| self.alphas()[entry].1);
        let divisor =
            if self.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 };
        (own.or(self.lora_alpha).unwrap_or(DEFAULT_ALPHA) / divisor) as f32
    }

    pub fn is_mlx(&self) -> bool {
        self.lora_parameters.is_some()
    }

    pub fn is_dora(&self) -> bool {
        self.use_dora == Some(true) || self.all["fine_tune_type"] == "dora"
    }

    /// Whether a tied head follows every change of the embedding. In mlx-lm, it is the same module.
    pub fn keeps_tie(&self) -> bool {
        self.ensure_weight_tying == Some(true) || self.is_mlx()
    }

    /// Whether a copy of the module was trained whole.
    pub fn trains_whole(&self, module: &str) -> bool {
        self.modules_to_save.iter().flatten().any(|ending| module.ends_with(ending))
    }

    /// Yields the names that `target_parameters` would match, if the module has such parameters.
    pub fn targeted_parameters(&self, module: &str) -> impl Iterator<Item = &str> {
        self.target_parameters.iter().flatten().filter_map(move |target| {
            let parameter = target.rsplit('.').next()?;
            format!(".{module}.{parameter}").ends_with(&format!(".{target}")).then_some(parameter)
        })
    }

    /// The tokens whose rows were trained in this module, in the order of those rows.
    pub fn trained_tokens(&self, module: &str, embedding: &str) -> Option<&[u32]> {
        match self.trainable_token_indices.as_ref()? {
            Tokens::OfEmbedding(tokens) => Some(tokens),
            Tokens::ByModule(Entries(modules)) => {
                let of = |name: &str| modules.iter().find(|(ending, _)| name.ends_with(ending));
                of(module).or_else(|| of(embedding)).map(|(_, tokens)| &tokens[..])
            }
        }
    }

    /// Whether PEFT adapts this weight, named within its layer, in all layers that have it.
    /// Experts do not count, since `target_parameters` may choose those of single layers.
    pub fn targets_in_every_layer(&self, weight: &str) -> bool {
        let module = weight.strip_suffix(".weight").and_then(|module| module.rsplit('.').next());
        let mut targets = self.all["target_modules"].as_array().into_iter().flatten();
        module.is_some_and(|module| targets.any(|target| target == module))
            && !weight.contains("experts.")
            && !is_set(&self.all["layers_to_transform"])
            && !is_set(&self.all["exclude_modules"])
    }

    pub fn base(&self) -> Option<&str> {
        base_model(&self.all)
    }

    /// The model's class, which PEFT notes where there is no `task_type`.
    pub fn base_class(&self) -> Option<&str> {
        self.all["auto_mapping"]["base_model_class"].as_str()
    }

    /// The module of the whole model that the trained class is, if that is one of two towers.
    pub fn tower(&self) -> Option<&'static str> {
        let towers = [("VisionModel", "vision_model"), ("TextModel", "text_model")];
        let class = self.base_class()?;
        towers.into_iter().find_map(|(kind, tower)| class.contains(kind).then_some(tower))
    }

    /// Returns `None` for a version before 0.18, which does not say.
    pub fn peft_version(&self) -> Option<(u64, u64)> {
        let mut numbers = self.all["peft_version"].as_str()?.split('.').map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    }
}

/// PEFT and mlx-lm name the base model under different keys.
pub fn base_model(settings: &Value) -> Option<&str> {
    let base = settings["base_model_name_or_path"].as_str().or(settings["model"].as_str());
    base.filter(|base| !base.is_empty())
}

fn is_set(setting: &Value) -> bool {
    match setting {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn unmergeable(problem: String) -> Error {
    Fault::UnsupportedAdapter.because(format!(
        "no tool can merge this adapter into weights, since {problem}. Quantize the base model by itself \
         with runtime=transformers, and let PEFT load the adapter beside the result"
    ))
}

fn refuse_other_kinds(settings: &Value) -> Result<()> {
    if settings["fine_tune_type"] == "full" {
        let message = "mlx-lm saved whole weights in this adapter, in its own layout; make a model of them with `mlx_lm.fuse`, and send that";
        return Err(Fault::UnsupportedAdapter.because(message));
    }
    if settings["lora_parameters"].is_object() {
        return Ok(());
    }
    let Some(kind) = settings["peft_type"].as_str() else {
        let message = "its `adapter_config.json` is neither PEFT's, which has a `peft_type`, nor mlx-lm's; merge the adapter with the tool that trained it, and send that";
        return Err(Fault::UnsupportedAdapter.because(message));
    };
    let of_type = format!("its `peft_type` is {}", excerpt(kind));
    match kind.to_uppercase().as_str() {
        "LORA" | "TRAINABLE_TOKENS" => {}
        kind if UNMERGEABLE_TYPES.contains(&kind) => return Err(unmergeable(of_type)),
        _ => return Err(unsupported(of_type)),
    }
    if let Some(key) = UNMERGEABLE_SETTINGS.into_iter().find(|key| is_set(&settings[key])) {
        return Err(unmergeable(format!("it uses `{key}`")));
    }
    if let Some(key) = UNSUPPORTED_SETTINGS.into_iter().find(|key| is_set(&settings[key])) {
        return Err(unsupported(format!("it uses `{key}`")));
    }
    match settings["init_lora_weights"].as_str() {
        Some(init) if !PLAIN_INITS.contains(&init.to_lowercase().as_str()) => {
            Err(unsupported(format!(
                "its `init_lora_weights` is {}, which changes the base model too",
                excerpt(init)
            )))
        }
        _ => Ok(()),
    }
}
