//! Burnpack, which Burn loads.

mod write;

use std::sync::Arc;

use self::write::can_hold_block;
use super::any_model::AnyModel;
use super::{Request, Target, folder};
use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::containers::burnpack::MAX_BLOCK_EXTENT;
use crate::engine::containers::packed;
use crate::engine::options::{Options, Scheme};
use crate::engine::recipe::presets::{self, Fit, Grouping, default_group};
use crate::engine::recipe::{Action, Decision, Findings, OutputFile, PlannedTensor, Recipe};
use crate::engine::tensor::Tensor;

struct Burnpack(Arc<Request>);

pub fn open(
    request: Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    request.warn_of_gguf_metadata(findings);
    let tensors = request.checkpoint.tensors.clone();
    Ok((Box::new(Burnpack(request)), tensors))
}

impl AnyModel for Burnpack {
    const REGROUPS: bool = false;

    fn request(&self) -> &Request {
        &self.0
    }

    fn fit(&self, scheme: Scheme, tensor: &Tensor, options: &Options) -> Option<Fit> {
        let adapt = |recipe, grouping| for_burn(recipe, grouping, &tensor.shape);
        presets::fit(scheme, tensor, presets::matrix_shape(tensor), options, adapt).filter(
            |Fit { recipe, .. }| {
                recipe.per_tensor
                    || (can_hold_block(&recipe.layout.block) && recipe.layout.blocks_divide())
            },
        )
    }
}

impl Target for Burnpack {
    fn needs_explicit_rule(&self, tensor: &Tensor) -> bool {
        self.request().holds_statistics(tensor)
    }

    fn cast_needs_explicit_rule(&self) -> bool {
        false
    }

    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        self.0.decide(tensor, scheme, is_by_rule, || self.quantize(tensor, scheme, is_by_rule))
    }

    fn keep(&self, tensor: &Tensor) -> Decision {
        self.0.keep(tensor, Reason::Rule)
    }

    fn choices(&self, tensor: &Tensor, _: &Action) -> Vec<Action> {
        self.0.ladder(self, tensor)
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        folder::tensor_bytes(tensor, action, packed::arrays)
    }

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        let checkpoint = &self.0.checkpoint;
        let pieces = write::assemble(tensors, &checkpoint.weight_files)?;
        let weights = OutputFile { path: "model.bpk".into(), pieces, tensors: 0..tensors.len() };
        let others =
            folder::side_files(checkpoint, folder::config_without_quantization(checkpoint));
        Ok([weights].into_iter().chain(others).collect())
    }
}

/// Burn keeps a tensor's axes, and its blocks must divide them in extents of at most 255. A row or
/// default group that it cannot express becomes the longest run that it can, or the whole tensor.
fn for_burn(mut recipe: Recipe, grouping: Grouping, shape: &[u64]) -> Fit {
    const SHORTEST_RUN: u64 = 16;
    let cols = shape[shape.len() - 1];
    let trailing = |extents: &[u64]| [&vec![1; shape.len() - extents.len()], extents].concat();
    let wanted = match grouping {
        Grouping::Row => Some(trailing(&shape[1..])).filter(|row| can_hold_block(row)),
        Grouping::Default => default_group(cols).map(|group| trailing(&[group])),
        Grouping::Fixed { rows, cols } => Some(trailing(&[rows, cols])),
    };
    let adjusted = wanted.is_none();
    // Burn's GPU kernels take one scale for each packed word, so runs of whole words come first.
    let per_word = u64::from(32 / recipe.layout.value.bits());
    let runs = (SHORTEST_RUN.min(cols)..=MAX_BLOCK_EXTENT).filter(|&run| cols.is_multiple_of(run));
    let run = runs.max_by_key(|&run| (run.is_multiple_of(per_word), run));
    let block = wanted.or(run.map(|run| trailing(&[run])));
    recipe.per_tensor = block.is_none();
    recipe.layout.block = block.unwrap_or_else(|| shape.to_vec());
    recipe.layout.shape = shape.to_vec();
    // Burn's own NVFP4 preset packs natively, but only packed words run on its GPU backends.
    recipe.layout.packing.word_bytes = 4;
    recipe.method.round_up = true;
    Fit { recipe, adjusted }
}
