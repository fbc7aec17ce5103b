//! How vLLM and transformers treat a family's compressed-tensors results, and PEFT its adapters.

use serde_json::Value;

use crate::engine::checkpoint::AdapterPort;
use crate::engine::spec::Config;

pub struct ServingPort {
    /// This says why no loader would read the family's results, which are then refused.
    pub refusal: Option<&'static str>,
    pub experts: ExpertLayout,
    /// Gives the names under which vLLM asks whether a module is quantized, besides its own.
    pub aliases: fn(&str) -> Vec<String>,
    /// Gives a setting of the language model under the key that vLLM reads, if transformers has another.
    pub respelled_setting: fn(&Config) -> Option<(&'static str, Value)>,
    /// vLLM fuses these matrices only within the named module.
    pub fused: Option<(&'static str, &'static [&'static str])>,
    /// vLLM fuses these matrices in each module that has the last of them. That one is sensitive, and
    /// a fused layer has one scheme, so they all stay in floats.
    pub fused_with_sensitive: &'static [&'static str],
    /// Whether vLLM loads stored scales for the KV cache.
    pub loads_cache_scales: bool,
    /// Whether vLLM loads stored scales for the inputs of experts.
    pub loads_expert_input_scales: bool,
    /// Whether vLLM loads a quantized head.
    pub loads_quantized_head: bool,
    /// transformers joins the floats that have this in their names, and mistakes them for experts' codes.
    pub joined_floats: Option<&'static str>,
    /// transformers reads or joins this module's `weight` directly, so its codes must not be packed.
    pub unpacked_module: Option<&'static str>,
    pub adapters: AdapterPort,
}

#[derive(PartialEq)]
pub enum ExpertLayout {
    /// vLLM and transformers both read separate matrices for each expert.
    Split,
    /// vLLM reads separate matrices, but transformers reads only stacks of floats.
    Stacked,
    /// transformers reads only stacks of floats. vLLM reads each expert's gate and up projections as
    /// one matrix whose rows alternate, and applies their biases only with integer schemes.
    Interleaved,
}

impl ServingPort {
    pub const USUAL: Self = Self {
        refusal: None,
        experts: ExpertLayout::Split,
        aliases: |_| Vec::new(),
        respelled_setting: |_| None,
        fused: None,
        fused_with_sensitive: &[],
        loads_cache_scales: true,
        loads_expert_input_scales: true,
        loads_quantized_head: true,
        joined_floats: None,
        unpacked_module: None,
        adapters: AdapterPort::USUAL,
    };
}
