//! Finds the tables: the tensors that have a row for each token, such as the embedding and the head.

use std::collections::BTreeSet;

use super::names::layer_of;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::checkpoint::config::text_settings;
use crate::engine::tensor::Tensor;

/// Each field holds positions among the base's tensors.
pub struct Tables {
    pub embedding: usize,
    pub head: Option<usize>,
    /// This includes the head's bias and any further embeddings.
    pub all: BTreeSet<usize>,
}

/// Counts the outer modules that a tensor shares with a stack of layers.
fn depth(name: &str, stacks: &BTreeSet<&str>) -> usize {
    let shared =
        |stack: &&str| name.split('.').zip(stack.split('.')).take_while(|(a, b)| a == b).count();
    stacks.iter().map(shared).max().unwrap_or(0)
}

impl Tables {
    /// Goes by shapes and by nesting, since each family has its own names. The embedding is in the
    /// module that has the layers, and the head is outside it.
    pub fn find(checkpoint: &mut Checkpoint) -> Option<Self> {
        let stated = text_settings(checkpoint.config.as_ref()?)["vocab_size"].as_u64()?;
        name_embedding(&mut checkpoint.tensors);
        let wanted = checkpoint.tensors.iter().enumerate().filter(|(_, it)| it.unwanted.is_none());
        let stacks =
            BTreeSet::from_iter(wanted.clone().filter_map(|(_, it)| Some(layer_of(&it.name)?.0)));
        let outer = wanted.filter(|(_, Tensor { name, .. })| {
            layer_of(name).is_none() && !name.contains("pos") && !name.contains("wpe.")
        });
        let heights =
            outer.clone().filter(|(_, it)| it.shape.len() == 2).map(|(_, it)| it.shape[0]);
        // Some embeddings are padded beyond the stated size.
        let size = heights.filter(|&rows| rows >= stated).min()?;
        let tables = outer.filter(|(_, it)| it.shape.len() < 3 && it.shape.first() == Some(&size));
        let matrices = tables.clone().filter(|(_, it)| it.shape.len() == 2 && it.is_float());
        let rank = |tensor: &Tensor| (depth(&tensor.name, &stacks), !is_head(&tensor.name));
        let (embedding, first) =
            matrices.clone().max_by_key(|(_, it)| (rank(it), usize::MAX - it.name.len()))?;
        let mut heads =
            matrices.filter(|(_, it)| it.shape == first.shape && rank(it) < rank(first));
        let head = heads.next().map(|(position, _)| position);
        Some(Self { embedding, head, all: tables.map(|(position, _)| position).collect() })
    }
}

/// Whether a tensor's name is one that transformers gives a language model's head.
pub fn is_head(name: &str) -> bool {
    let heads =
        ["lm_head", "embed_out", "output_projection", "proj_out", "decoder", "unembed_tokens"];
    name.strip_suffix(".weight").is_some_and(|module| heads.iter().any(|it| module.ends_with(it)))
}

/// A tied pair that is stored as its head is the embedding, whatever becomes of the head.
fn name_embedding(tensors: &mut [Tensor]) -> Option<()> {
    let is_wanted = |tensor: &&Tensor| tensor.unwanted.is_none();
    let head =
        tensors.iter().position(|it| is_wanted(&it) && it.name.ends_with("lm_head.weight"))?;
    let rows = tensors[head].shape.first();
    let may_be_embedding = |it: &&Tensor| {
        it.shape.len() == 2 && it.shape.first() == rows && layer_of(&it.name).is_none()
    };
    (tensors.iter().filter(is_wanted).filter(may_be_embedding).count() == 1).then_some(())?;
    let name = tensors.iter().find_map(|tensor| match layer_of(&tensor.name)?.0 {
        "backbone.layers" => Some("backbone.embeddings.weight".to_owned()),
        "transformer.h" => Some("transformer.wte.weight".to_owned()),
        stack => Some(format!("{}embed_tokens.weight", stack.strip_suffix("layers")?)),
    })?;
    tensors[head].rename(|_| name.clone());
    Some(())
}
