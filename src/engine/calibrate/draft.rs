//! Calibrates a draft layer on the states that it will really be given: those of the quantized model.
//!
//! Its target is the original draft on the original's states. So it also undoes what it can of the main
//! model's errors, as any later layer does.

use super::activations::{Activations, TokenInfo};
use super::sequential::SequentialPass;
use crate::engine::base::error::Result;
use crate::engine::math::Quantizing;
use crate::engine::model::{Batch, Model};
use crate::engine::spec::Value;

/// Gives a draft the main model's `states`. Returns `None` if `main` does not hold them.
pub fn inputs<T>(draft: &Model, main: &Activations<T>, states: Value) -> Option<Activations<T>> {
    let given = draft.spec().given?;
    let side = |side: &[Batch<T>]| {
        side.iter().map(|it| it.with_only(states, given)).collect::<Option<_>>()
    };
    let tokens = main.tokens.iter().map(|it| TokenInfo::plain(it.emphasis.clone())).collect();
    Some(Activations { original: side(&main.original)?, quantized: side(&main.quantized)?, tokens })
}

/// The `pass` has the draft's runner and its matrices.
pub fn calibrate<M: Quantizing>(
    pass: &SequentialPass<M>,
    mut activations: Activations<M::Matrix>,
) -> Result<()> {
    for layer in &pass.runner.model.spec().body {
        pass.layer([(layer, &mut activations)])?;
    }
    let has_own_head = pass.matrices.last().is_some_and(|head| !head.is_empty());
    if has_own_head { pass.head(activations) } else { Ok(()) }
}
