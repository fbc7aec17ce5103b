//! Which type each tensor takes under a mix's name. The choices are llama.cpp's.

use crate::engine::base::names::Named;
use crate::engine::containers::gguf::Metadata;
use crate::engine::options::Scheme;
use crate::engine::scheme::BlockType::{self, *};
use crate::engine::tensor::Tensor;

/// A tensor with one of these in its name is small, or is read by an operation that takes only floats.
const ALWAYS_FLOAT: [&str; 41] = [
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_tid2eid",
    "engram_gate",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "position_embd",
    "pos_embd",
    "token_types",
    "conv1d",
    "shortconv.conv",
    "conv2d_spatial",
    "conv_dw",
    "_conv.weight",
    "_clip.weight",
    "_res_query.weight",
    ".loop_",
    "indexer.k_proj",
    "indexer.proj",
    "indexer.q_proj",
    "indexer_compressor_",
    "hc_attn_fn",
    "hc_ffn_fn",
    "time_mix_first",
    "time_mix_w",
    "time_mix_v0",
    "time_mix_v1",
    "time_mix_v2",
    "time_mix_a",
    "time_mix_g1",
    "time_mix_g2",
    "time_mix_decay_w",
    "time_mix_lerp",
    "attn_rel_b",
    "sam.neck.",
    "sam.net_",
    ".rel_pos",
    ".patch_embd",
    ".patch_merger",
    "codebook",
];

const LATENTS: [&str; 6] =
    ["attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_k_b", "attn_v_b", "nextn.eh_proj"];

const MOSTLY_NVFP4: u32 = 39;

pub fn is_quantizable(tensor: &Tensor) -> bool {
    let is_matrix = tensor.shape.iter().rev().skip(1).any(|&extent| extent > 1);
    is_matrix
        && tensor.name.ends_with("weight")
        && !ALWAYS_FLOAT.iter().any(|part| tensor.name.contains(part))
}

pub fn layer_of(name: &str) -> Option<u64> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

pub fn file_type(scheme: Scheme) -> u32 {
    match scheme {
        Scheme::F16 => 1,
        Scheme::Bf16 => 32,
        _ => scheme.gguf_mix().map_or(0, |(_, id)| id),
    }
}

/// Returns the `general.file_type` that best describes a file whose weights are mostly of this type.
pub fn file_type_with(kind: BlockType) -> u32 {
    let mut mixes = Scheme::ALL.iter().filter_map(|&scheme| scheme.gguf_mix());
    let without_mix = if kind == BlockType::Nvfp4 { MOSTLY_NVFP4 } else { 0 };
    mixes.find(|&(base, _)| base == kind).map_or(without_mix, |(_, id)| id)
}

/// llama-quantize's rules for one mix, with the facts about the model that they depend on.
pub struct MixRules {
    scheme: Scheme,
    has_imatrix: bool,
    is_falcon: bool,
    /// In one architecture, llama.cpp gives all matrices of latent attention 8 bits or more.
    spares_latents: bool,
    /// With eighty layers and grouped queries, `attn_v` is so small that more bits are nearly free.
    is_70b: bool,
    has_head: bool,
    layers: u64,
    queries_per_key: u64,
    experts: u64,
    /// These are the names of the value projections, in order.
    values: Vec<String>,
    /// These are the names of the down projections, in order.
    downs: Vec<String>,
}

fn holds_values(name: &str) -> bool {
    ["attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"]
        .iter()
        .any(|part| name.contains(part))
}

/// `names` are in order of layer, and then of name.
fn place_among(names: &[String], name: &str) -> u64 {
    names.partition_point(|other| (layer_of(other), other.as_str()) < (layer_of(name), name)) as u64
}

/// llama.cpp gives more bits to the first and last eighth of the layers, and every third between.
fn gets_more_bits(index: u64, count: u64) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}

impl MixRules {
    /// `tensors` are in order of layer, and then of name.
    pub fn new(scheme: Scheme, metadata: &Metadata, tensors: &[Tensor], has_imatrix: bool) -> Self {
        let layers = metadata.setting("block_count").unwrap_or(0);
        let heads = metadata.setting("attention.head_count").unwrap_or(0);
        let key_heads = metadata.setting("attention.head_count_kv").unwrap_or(heads);
        let queries_per_key = heads.checked_div(key_heads).unwrap_or(0);
        let names = || tensors.iter().map(|tensor| tensor.name.as_str());
        Self {
            scheme: match scheme {
                Scheme::Q3K => Scheme::Q3KM,
                Scheme::Q4K => Scheme::Q4KM,
                Scheme::Q5K => Scheme::Q5KM,
                other => other,
            },
            has_imatrix,
            is_falcon: metadata.architecture() == "falcon",
            spares_latents: metadata.architecture() == "glm5-next",
            is_70b: layers == 80 && queries_per_key > 1,
            has_head: tensors
                .iter()
                .any(|tensor| tensor.name == "output.weight" && tensor.unwanted.is_none()),
            layers,
            queries_per_key,
            experts: metadata.setting("expert_count").unwrap_or(0),
            values: names().filter(|name| holds_values(name)).map(str::to_owned).collect(),
            downs: names()
                .filter(|name| name.contains(".ffn_down") && name.ends_with(".weight"))
                .map(str::to_owned)
                .collect(),
        }
    }

    /// Returns the mix's type for a tensor, even if its blocks do not divide the tensor's rows.
    pub fn wanted(&self, base: BlockType, tensor: &Tensor) -> BlockType {
        let (name, cols) = (tensor.name.as_str(), tensor.shape[tensor.shape.len() - 1]);
        let is_two_bit_codebook = matches!(base, Iq2Xxs | Iq2Xs | Iq2S);
        let steers_attention = name.contains("attn_q.weight") || name.contains("attn_k.weight");
        let is_embedding = ["token_embd.weight", "per_layer_token_embd.weight"].contains(&name);
        match name {
            _ if base == Mxfp4 && matches!(tensor.shape[..], [.., (2..), _, _]) => Mxfp4,
            _ if base == Mxfp4 => Q8_0,
            _ if self.spares_latents && LATENTS.iter().any(|part| name.contains(part)) => Q8_0,
            _ if name == "output.weight" || (is_embedding && !self.has_head) => {
                if self.is_falcon || base == Q8_0 || !cols.is_multiple_of(base.weights()) {
                    Q8_0
                } else if is_two_bit_codebook || base == Iq3Xxs {
                    Q5K
                } else {
                    Q6K
                }
            }
            _ if is_embedding && matches!(base, Tq1_0 | Tq2_0) => Q4K,
            _ if is_embedding && base == Iq3Xxs => Iq3S,
            _ if is_two_bit_codebook => self.for_two_bit_codebook(base, name, is_embedding),
            _ if holds_values(name) => self.for_values(base, name),
            _ if name.contains("attn_k.weight") && self.experts == 8 => Q8_0,
            _ if steers_attention && self.scheme == Scheme::Iq3Xs => Iq3Xxs,
            _ if steers_attention && self.scheme == Scheme::Iq3Xxs => Iq2S,
            _ if name.contains("attn_output.weight") => self.for_attention_output(base),
            _ if name.contains("ffn_down") => self.for_down(base, layer_of(name).unwrap_or(0)),
            _ if self.scheme == Scheme::Iq3Xs && self.is_inner_gate_or_up(name) => Iq3Xxs,
            _ => base,
        }
    }

    fn for_two_bit_codebook(&self, base: BlockType, name: &str, is_embedding: bool) -> BlockType {
        let is_upper = matches!(self.scheme, Scheme::Iq2S | Scheme::Iq2M);
        let larger = if is_upper { Iq3S } else { Q2K };
        let is_output = name.contains("attn_output.weight");
        // Here llama.cpp counts matrices, of which a layer with a shared expert has two.
        let is_early = || place_among(&self.downs, name) < self.layers / 8;
        match name {
            _ if holds_values(name) && (self.queries_per_key >= 4 || self.experts >= 4) => Q4K,
            _ if holds_values(name) || is_embedding => larger,
            _ if name.contains("attn_k.weight") && self.experts == 8 => Q4K,
            _ if name.contains("ffn_down") && is_early() => larger,
            _ if is_output && self.experts == 8 => Q5K,
            _ if is_output && is_upper => larger,
            _ => base,
        }
    }

    /// Whether this is a gate or up projection outside the first and last eighth of the layers.
    fn is_inner_gate_or_up(&self, name: &str) -> bool {
        let layer = self.counted_layer(layer_of(name).unwrap_or(0));
        (name.contains("ffn_gate") || name.contains("ffn_up"))
            && (self.layers / 8..7 * self.layers / 8).contains(&layer)
    }

    /// Without experts, llama.cpp counts only the layers that have a feed-forward.
    fn counted_layer(&self, layer: u64) -> u64 {
        if self.experts > 1 {
            return layer;
        }
        self.downs.partition_point(|other| layer_of(other) < Some(layer)) as u64
    }

    fn for_values(&self, base: BlockType, name: &str) -> BlockType {
        let index = place_among(&self.values, name);
        let shares_keys = self.queries_per_key >= 4;
        let wanted = match self.scheme {
            _ if self.experts == 8 => Q8_0,
            Scheme::Q2K | Scheme::Q2KS if shares_keys => Q4K,
            Scheme::Q2K => Q3K,
            Scheme::Q3KM if index >= 2 => Q4K,
            Scheme::Q3KM | Scheme::Q3KL => Q5K,
            Scheme::Iq4Nl | Scheme::Iq4Xs if shares_keys => Q5K,
            Scheme::Q4KM | Scheme::Q5KM if gets_more_bits(index, self.values.len() as u64) => Q6K,
            Scheme::Q4KS if index < 4 => Q5K,
            Scheme::Iq3Xxs | Scheme::Iq3Xs | Scheme::Iq3S if shares_keys => Q4K,
            Scheme::Iq3Xxs if !self.has_imatrix => Iq3S,
            Scheme::Iq3M => Q4K,
            _ => base,
        };
        if self.is_70b && matches!(wanted, Q3K | Q4K) { Q5K } else { wanted }
    }

    fn for_attention_output(&self, base: BlockType) -> BlockType {
        match self.scheme {
            Scheme::Q3KL if self.is_falcon => Q4K,
            _ if self.is_falcon => base,
            Scheme::Q2KS | Scheme::Q3KL if self.experts == 8 => base,
            _ if self.experts == 8
                && matches!(base, Q2K | Q3K | Q4K | Iq4Nl | Iq4Xs | Iq3Xxs | Iq3S) =>
            {
                Q5K
            }
            Scheme::Q2K => Q3K,
            Scheme::Iq3Xxs => Iq3S,
            Scheme::Q3KM | Scheme::Iq3M => Q4K,
            Scheme::Q3KL => Q5K,
            _ => base,
        }
    }

    fn for_down(&self, base: BlockType, layer: u64) -> BlockType {
        let layer = self.counted_layer(layer);
        let (is_early, is_first) = (layer < self.layers / 8, layer < self.layers / 16);
        let gets_more_bits = gets_more_bits(layer, self.layers);
        match self.scheme {
            Scheme::Q2K => Q3K,
            Scheme::Q2KS if is_early => Q4K,
            Scheme::Iq3Xxs if !self.has_imatrix && is_early => Q4K,
            Scheme::Iq3Xxs if !self.has_imatrix => Q3K,
            Scheme::Iq3M if is_early || (self.experts == 8 && gets_more_bits) => Q4K,
            Scheme::Q3KM if is_first => Q5K,
            Scheme::Q3KM if gets_more_bits || !self.is_falcon => Q4K,
            Scheme::Q3KL if self.is_falcon => Q4K,
            Scheme::Q3KL => Q5K,
            Scheme::Q4KM if gets_more_bits && self.is_falcon && !is_first => Q5K,
            Scheme::Q4KM | Scheme::Q5KM if gets_more_bits => Q6K,
            Scheme::Q4KS if is_early && !self.is_falcon => Q5K,
            Scheme::Iq4Nl | Scheme::Iq4Xs if is_early && !self.has_imatrix => Q5K,
            Scheme::Q4_0 if is_early && self.has_imatrix => Q4_1,
            Scheme::Q5_0 if is_early && self.has_imatrix => Q5_1,
            _ => base,
        }
    }

    /// Returns `wanted`, or its fallback with blocks of 32, or `None` if neither divides the rows.
    pub fn fitting(wanted: BlockType, cols: u64) -> Option<BlockType> {
        let fallback = match wanted {
            Q2K | Q3K | Tq1_0 | Tq2_0 => Q4_0,
            Q4K => Q5_0,
            Q5K => Q5_1,
            Q6K => Q8_0,
            Iq4Xs | Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S => Iq4Nl,
            small => small,
        };
        [wanted, fallback].into_iter().find(|kind| cols.is_multiple_of(kind.weights()))
    }
}
