//! The parts that several families are composed of.

mod attention;
mod delta_net;
mod draft;
mod experts;
pub mod gguf;
mod indexer;
mod latent_attention;
mod mamba2;
mod mlp;
pub mod mlx;

pub use attention::{Attention, Bias, Gate, Names, QkNorm};
pub use delta_net::{DeltaNet, MAX_TAPS, l2_norm};
pub use draft::{DraftNames, numbered_draft};
pub use experts::{Mixture, RoutedExperts};
pub use indexer::Indexer;
pub use latent_attention::LatentAttention;
pub use mamba2::Mamba2;
pub use mlp::{Gating, Mlp, Projections, activation};

use crate::engine::base::error::Result;
use crate::engine::spec::{Builder, Config, Norms, Role, Value};

/// A mixer or a feed-forward network.
pub trait Block {
    fn build(&self, model: &mut Builder, input: Value) -> Value;
}

impl<F: Fn(&mut Builder, Value) -> Value> Block for F {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        self(model, input)
    }
}

pub fn plain_norms(config: &Config) -> Result<Norms> {
    let config = config.with_default("rms_norm_eps", 1e-6);
    Ok(Norms { epsilon: config.number("rms_norm_eps")? as f32, adds_one: false })
}

/// Reads `layer_types`, and returns the value that `known` pairs with each layer's entry.
pub fn layer_types<T: Copy>(
    config: &Config,
    known: &[(&str, T)],
    usual: impl Fn(usize) -> T,
) -> Result<Vec<T>> {
    let read = |word: &serde_json::Value| Some(known.iter().find(|(known, _)| word == known)?.1);
    config.by_layer(config.spelling(&["layers_block_type", "layer_types"]), read, usual)
}

pub fn sliding_layers(config: &Config, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    layer_types(config, &[("sliding_attention", true), ("full_attention", false)], usual)
}

/// Reads `mlp_layer_types`, and returns true for each layer that has no experts.
pub fn dense_layers(config: &Config, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    let is_dense = |kind: &serde_json::Value| {
        ["dense", "sparse"].contains(&kind.as_str()?).then(|| kind == "dense")
    };
    config.by_layer("mlp_layer_types", is_dense, usual)
}

/// Computes `stream + block(norm(stream))`.
pub fn pre_norm(
    model: &mut Builder,
    (role, norm): (Role, &str),
    block: &dyn Block,
    stream: Value,
) -> Value {
    let input = model.norm(role, norm, stream);
    let output = block.build(model, input);
    model.add(output, stream)
}

/// Builds a pre-norm layer, with Llama's names for the two norms.
pub fn llama_layer(
    model: &mut Builder,
    mixer: &dyn Block,
    feed_forward: &dyn Block,
    stream: Value,
) -> Value {
    let stream = pre_norm(model, (Role::MixerNorm, "input_layernorm"), mixer, stream);
    pre_norm(model, (Role::FeedForwardNorm, "post_attention_layernorm"), feed_forward, stream)
}

/// A block with a norm before it and one after it, as in Gemma.
pub struct Sandwich {
    before: (Role, &'static str),
    after: (Role, &'static str),
}

impl Sandwich {
    pub const MIXER: Self = Self {
        before: (Role::MixerNorm, "input_layernorm"),
        after: (Role::MixerPostNorm, "post_attention_layernorm"),
    };
    pub const FEED_FORWARD: Self = Self {
        before: (Role::FeedForwardNorm, "pre_feedforward_layernorm"),
        after: (Role::FeedForwardPostNorm, "post_feedforward_layernorm"),
    };

    pub fn open(&self, model: &mut Builder, stream: Value) -> Value {
        model.norm(self.before.0, self.before.1, stream)
    }

    /// Adds the block's normalized output to the stream.
    pub fn close(&self, model: &mut Builder, output: Value, stream: Value) -> Value {
        let output = model.norm(self.after.0, self.after.1, output);
        model.add(output, stream)
    }

    pub fn around(&self, model: &mut Builder, block: &dyn Block, stream: Value) -> Value {
        let input = self.open(model, stream);
        let output = block.build(model, input);
        self.close(model, output, stream)
    }
}

/// Builds the embedding, layers, final norm and head under Llama's names, and returns the logits.
pub fn decoder(
    config: &Config,
    model: &mut Builder,
    layer: impl FnMut(&mut Builder, usize, Value) -> Value,
) -> Result<Value> {
    let stream = model.embed("embed_tokens");
    let stream = model.layers(config.layer_count()?, stream, layer);
    Ok(norm_and_head(model, "norm", stream))
}

pub fn norm_and_head(model: &mut Builder, norm: &str, stream: Value) -> Value {
    let input = model.norm(Role::FinalNorm, norm, stream);
    model.head(input)
}
