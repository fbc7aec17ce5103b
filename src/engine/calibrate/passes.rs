//! Lines up the passes of repeated layers, so that each matrix is calibrated once, on all of them.
//!
//! A later pass reads what the earlier ones made, with layers that are not quantized yet. So the
//! original model makes those values beforehand, for both sides, and then all passes go through the
//! layers abreast. Within its pass, each still carries the quantized model's own errors.

use std::ops::Range;

use super::activations::{Activations, TokenInfo};
use crate::engine::base::error::Result;
use crate::engine::math::Math;
use crate::engine::model::Runner;

/// Returns the activations at the start of each pass, given those at the start of the first.
pub fn starts<M: Math>(
    runner: &Runner<M>,
    passes: &[Range<usize>],
    first: Activations<M::Matrix>,
) -> Result<Vec<Activations<M::Matrix>>> {
    let mut starts = vec![first];
    for pass in &passes[..passes.len() - 1] {
        let mut original = starts[starts.len() - 1].original.clone();
        for layer in &runner.model.spec().body[pass.clone()] {
            runner.run(&runner.load(layer)?, &mut original, None)?;
        }
        let mut quantized = original.clone();
        quantized.iter_mut().zip(&starts[0].quantized).for_each(|(own, first)| own.overlay(first));
        let tokens =
            starts[0].tokens.iter().map(|it| TokenInfo::plain(it.emphasis.clone())).collect();
        starts.push(Activations { original, quantized, tokens });
    }
    Ok(starts)
}
