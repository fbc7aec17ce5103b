//! Language models of the Llama family, run one layer at a time.

mod architectures;
mod evaluate;
mod forward;
mod memory;
mod probe;
mod rope;
mod sample;
mod settings;
mod statistics;
mod tensors;
mod text;

use std::collections::HashMap;

pub use architectures::ARCHITECTURES;
pub use evaluate::evaluate;
#[cfg(test)]
pub use forward::Batch;
pub use forward::Runner;
pub use memory::SLAB_WEIGHTS;
pub use settings::{Settings, size, unsupported};
pub use statistics::{Input, Statistics};
pub use tensors::{EMBEDDING, HEAD, is_derived, shares_head};
pub use text::{Sequences, Tokenizer};

use super::base::error::{Fault, Result};
use super::base::names::excerpt;
use super::checkpoint::Checkpoint;
use super::tensor::Tensor;

/// A layer's matrices, in the order in which they are used.
const LINEARS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];
/// For each of a layer's four inputs, the matrices that read it.
const READERS: [std::ops::Range<usize>; 4] = [0..3, 3..4, 4..6, 6..7];
const MAX_POSITIONS: usize = 512;
const MIN_POSITIONS: u64 = 16;
const RUNNABLE: &str = "quantd runs only llama, mistral, qwen2 and qwen3 models, sent as a folder with \
                        their `config.json`; effort=calibrated, evaluate and max_kl_divergence need that";

#[derive(Clone)]
pub struct Model {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub head_dim: usize,
    pub query_width: usize,
    pub key_width: usize,
    pub vocabulary: usize,
    /// The longest sequence that is run. It fits any sliding window, so none has to be applied.
    pub positions: usize,
    pub parameters: u64,
    /// Whether the embedding serves as the head too.
    pub is_tied: bool,
    /// By their Hugging Face names. The head is among them even if it is tied.
    pub tensors: HashMap<String, Tensor>,
    first_token: Option<u32>,
    epsilon: f32,
    turns: Vec<f32>,
}

fn weight_name(layer: usize, linear: usize) -> String {
    format!("model.layers.{layer}.{}.weight", LINEARS[linear])
}

impl Model {
    pub fn new(checkpoint: &Checkpoint) -> Result<Self> {
        let refuse =
            |what: &str| Fault::UnsupportedArchitecture.because(format!("{what}, and {RUNNABLE}"));
        let config = match (&checkpoint.config, &checkpoint.gguf) {
            (_, Some(_)) => return Err(refuse("this is a GGUF file")),
            (None, _) => return Err(refuse("this checkpoint has no `config.json`")),
            (Some(config), None) => config,
        };
        let settings = Settings::new(config)?.filter(|settings| !settings.architecture.is_gemma);
        let kind = excerpt(&config["model_type"].to_string());
        let settings = settings.ok_or_else(|| refuse(&format!("the model type is {kind}")))?;
        if let Some(key) = settings.unusual_setting() {
            return Err(unsupported(format!("quantd cannot run a model with this `{key}`")));
        }
        settings.check_tensors(&checkpoint.tensors)?;
        let limits = ["max_position_embeddings", "sliding_window"].map(|key| config[key].as_u64());
        let usable = limits.into_iter().flatten().filter(|&limit| limit > 0);
        let positions = usable.fold(MAX_POSITIONS as u64, u64::min);
        if positions < MIN_POSITIONS {
            return Err(unsupported(format!(
                "a context of {positions} tokens is too short to run"
            )));
        }
        let used =
            checkpoint.tensors.iter().filter(|t| t.unwanted.is_none() && !is_derived(&t.name));
        let mut tensors: HashMap<_, _> =
            used.clone().map(|t| (t.name.clone(), t.clone())).collect();
        let is_tied = !tensors.contains_key(HEAD) || shares_head(&checkpoint.tensors);
        let embedding = tensors[EMBEDDING].clone();
        tensors.entry(HEAD.into()).or_insert(embedding);
        let first_token = config["bos_token_id"].as_u64().filter(|&id| id < settings.vocabulary);
        Ok(Self {
            layers: settings.layers as usize,
            hidden: settings.hidden as usize,
            intermediate: settings.intermediate as usize,
            head_dim: settings.head_dim as usize,
            query_width: (settings.heads * settings.head_dim) as usize,
            key_width: (settings.key_heads * settings.head_dim) as usize,
            vocabulary: settings.vocabulary as usize,
            positions: positions as usize,
            parameters: used.filter(|t| t.tied_to.is_none()).map(Tensor::elements).sum(),
            is_tied,
            tensors,
            first_token: first_token.map(|id| id as u32),
            epsilon: settings.epsilon() as f32,
            turns: settings.turns(positions as usize)?,
        })
    }

    /// For each input of each layer, and then for the head's, the matrices that read it.
    pub fn readers(&self) -> Vec<Vec<String>> {
        let of_layer = |layer| {
            READERS.map(|linears| linears.map(|linear| weight_name(layer, linear)).collect())
        };
        (0..self.layers).flat_map(of_layer).chain([vec![HEAD.to_owned()]]).collect()
    }

    fn input_widths(&self) -> [usize; 4] {
        [self.hidden, self.query_width, self.hidden, self.intermediate]
    }
}

/// SplitMix64. A library's generator may change its numbers, and with them every calibrated result.
#[derive(Default)]
struct Random(u64);

impl Random {
    /// From 0 up to, but never reaching, 1.
    fn chance(&mut self) -> f32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed >> 40) as f32 / (1 << 24) as f32
    }

    fn below(&mut self, limit: usize) -> u32 {
        (f64::from(self.chance()) * limit as f64) as u32
    }
}
