//! Replaces the tensors, and the rows of single tokens, of which an adapter holds full copies.

use std::collections::BTreeMap;

use super::diff::differ_anywhere;
use super::experts::{AdaptedExperts, Projection};
use super::files::Adapter;
use super::mismatch;
use super::parts::Parts;
use super::weights::BaseWeights;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::tensor::{Tensor, Transform};

pub fn apply(weights: &mut BaseWeights, parts: &Parts, adapter: &Adapter) -> Result<()> {
    let settings = &adapter.settings;
    let saved = replace_all(weights, &parts.saved, parts)?;
    weights.propagate_to_tied(&saved, true)?;
    // PEFT saves both of a tied pair, and so does a trainer that had untied them.
    if let Some(pair) = weights.tied_pair().filter(|pair| pair.iter().all(|at| saved.contains(at)))
    {
        let [embedding, head] = pair.map(|position| weights.get(position));
        if embedding.shape != head.shape
            || (adapter.is_readable && differ_anywhere(embedding, head)?)
        {
            weights.untie();
        }
    }
    let trained = replace_all(weights, &parts.trained, parts)?;
    weights.propagate_to_tied(&trained, settings.keeps_tie())?;
    let mut with_tokens = BTreeMap::new();
    for (module, rows) in &parts.tokens {
        let position = weights.find(&format!("{module}.weight"));
        let position = position.ok_or_else(|| missing_from_base(module))?;
        let embedding = weights.tables().map(|tables| &weights.get(tables.embedding).name);
        let embedding = embedding.map_or("", |name| name.trim_end_matches(".weight"));
        let tokens = settings.trained_tokens(module, embedding).unwrap_or_default();
        with_tokens.insert(position, (tokens, rows));
    }
    if let Some([embedding, head]) = weights.tied_pair() {
        match [embedding, head].map(|position| with_tokens.get(&position).copied()) {
            [Some(shared), None] if settings.keeps_tie() || !trained.contains(&head) => {
                with_tokens.insert(head, shared);
            }
            // PEFT may save the shared rows twice, which their values then show.
            [of_embedding, of_head] if of_embedding.map(|it| it.0) == of_head.map(|it| it.0) => {}
            _ => weights.changes().unshared.extend([head]),
        }
    }
    with_tokens.into_iter().try_for_each(|(at, (tokens, rows))| set_rows(weights, at, tokens, rows))
}

fn missing_from_base(name: &str) -> Error {
    Fault::AdapterMismatch.because(format!(
        "the adapter has `{}`, which the base model lacks. If this is the model that it was trained on, \
         the trainer added modules to it; save the whole model from that trainer, and send that. A file that \
         is no part of the model can be left out",
        excerpt(name)
    ))
}

/// Returns the positions of the tensors that were replaced.
fn replace_all(
    weights: &mut BaseWeights,
    tensors: &BTreeMap<String, Tensor>,
    parts: &Parts,
) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for (name, tensor) in tensors {
        let in_file = |error: Error| match parts.files.get(name) {
            Some(file) => error.in_file(file),
            None => error,
        };
        positions.extend(replace(weights, name, tensor).map_err(in_file)?);
    }
    Ok(positions)
}

fn replace(weights: &mut BaseWeights, name: &str, tensor: &Tensor) -> Result<Option<usize>> {
    let (module, parameter) = name.rsplit_once('.').unwrap_or_default();
    if let Some(projection) = Projection::named(parameter).filter(|_| tensor.shape.len() == 3)
        && let Some(experts) = AdaptedExperts::find(weights, module)?
    {
        return replace_stack(weights, &experts, projection, tensor).map(|()| None);
    }
    let position = weights.find(name).ok_or_else(|| missing_from_base(name))?;
    let base = weights.get(position);
    // A tensor may have another number of rows only if it has one for each token.
    let is_resized = weights.tables().is_some_and(|tables| tables.all.contains(&position))
        && tensor.elements() > 0
        && tensor.shape.get(1..) == base.shape.get(1..);
    if tensor.shape != base.shape && !is_resized {
        let shapes = format!("{:?} in the adapter and {:?} in the base", tensor.shape, base.shape);
        return Err(mismatch(format!("`{}` is {shapes}", base.name)));
    }
    weights.set(position, tensor).map(|()| Some(position))
}

/// The adapter has the stack in the layout in which transformers runs it.
fn replace_stack(
    weights: &mut BaseWeights,
    experts: &AdaptedExperts,
    projection: Projection,
    stack: &Tensor,
) -> Result<()> {
    let shape = experts.shape(weights, projection).map(|[rows, cols]| [experts.count, rows, cols]);
    let fits = |stack: &Tensor| stack.is_float() && shape.is_some_and(|it| stack.shape == it);
    let mut stack = stack.clone();
    if stack.is_float() && (weights.port.has_transposed_experts || !fits(&stack)) {
        stack = stack.transformed(&[Transform::Transpose])?;
    }
    let shape_mismatch =
        || mismatch(format!("`{}` does not suit the base's experts", excerpt(&stack.name)));
    if !fits(&stack) {
        return Err(shape_mismatch());
    }
    for expert in 0..experts.count {
        let matrix = stack.transformed(&[Transform::Index(expert)])?;
        for segment in experts.segments(weights, projection, expert) {
            match (segment.source_rows, segment.slot_rows) {
                (_, Some(_)) => return Err(shape_mismatch()),
                (Some(rows), None) => weights.set(segment.slot, &rows.of(&matrix)?)?,
                (None, None) => weights.set(segment.slot, &matrix)?,
            }
        }
    }
    Ok(())
}

/// Tokens that were added for training lengthen the table.
fn set_rows(
    weights: &mut BaseWeights,
    position: usize,
    tokens: &[u32],
    rows: &Tensor,
) -> Result<()> {
    let table = weights.get(position).clone();
    let ([count, width], true) = (&table.shape[..], table.is_float() && rows.is_float()) else {
        return Err(mismatch(format!("`{}` is no table of tokens", table.name)));
    };
    if rows.shape != [tokens.len() as u64, *width] || rows.elements() == 0 {
        return Err(mismatch(format!(
            "it has {:?} values for {} tokens of `{}`, which is {:?}",
            rows.shape,
            tokens.len(),
            table.name,
            table.shape
        )));
    }
    let trained = BTreeMap::from_iter(tokens.iter().zip(*count as u32..));
    let last = tokens.iter().copied().max().unwrap_or(0);
    let source = |token: u32| match trained.get(&token) {
        Some(&row) => Ok(row),
        None if u64::from(token) < *count => Ok(token),
        None => Err(mismatch(format!(
            "it trains token {last}, and has no row for token {token}, which `{}` lacks too; save it with `save_embedding_layers=True`",
            table.name
        ))),
    };
    let order =
        (0..=last.max((*count as u32).saturating_sub(1))).map(source).collect::<Result<_>>()?;
    let joined = Tensor::concatenate(&[table.clone(), rows.cast_like(&table)?], 0)?;
    weights.changes().tokens.extend(tokens);
    weights.set(position, &joined.transformed(&[Transform::Permute { axis: 0, order }])?)
}
