//! Reads rows of the embeddings that are too large to load: one may have tens of gigabytes.

use rayon::prelude::*;

use super::{Batch, Model};
use crate::engine::base::error::{Fault, Result};
use crate::engine::spec::{Ngrams, WeightId};
use crate::engine::tensor::FloatReader;

/// Reads the rows of each of the batch's current tokens, one after the other.
pub fn read_rows<T>(
    model: &Model,
    parts: &[WeightId],
    ngrams: Option<&Ngrams>,
    batch: &Batch<T>,
) -> Result<Vec<f32>> {
    let rows = match ngrams {
        Some(ngrams) => hashed_rows(model, ngrams, batch)?,
        None => batch.current_tokens().iter().map(|&token| token.into()).collect(),
    };
    let tables = Vec::from_iter(parts.iter().map(|&part| &model.weights[part]));
    let readers = tables.iter().map(|table| FloatReader::new(table)).collect::<Result<Vec<_>>>()?;
    let mut ends = Vec::new();
    for table in &tables {
        ends.push(ends.last().unwrap_or(&0) + table.shape[0]);
    }
    let width = tables[0].shape[1];
    let mut values = vec![0.0; rows.len() * width as usize];
    let wanted = values.par_chunks_mut(width as usize).zip(rows);
    wanted.try_for_each_init(Default::default, |buffers, (values, row)| {
        let part = ends.partition_point(|&end| end <= row);
        if part == ends.len() {
            let message =
                format!("`{}` has no row {row}, which the model looks up", tables[0].name);
            return Err(Fault::ShapeMismatch.because(message));
        }
        let first = (row + tables[part].shape[0] - ends[part]) * width;
        values.copy_from_slice(readers[part].read_f32(first..first + width, buffers)?);
        Ok(())
    })?;
    Ok(values)
}

fn hashed_rows<T>(model: &Model, ngrams: &Ngrams, batch: &Batch<T>) -> Result<Vec<u64>> {
    let integers = |weight: WeightId| -> Result<Vec<i64>> {
        let tensor = &model.weights[weight];
        let bytes = tensor.values()?.0.read_vec(0, tensor.elements() as usize)?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    };
    let multipliers = integers(ngrams.multipliers)?;
    let heads = Vec::from_iter(integers(ngrams.sizes)?.into_iter().zip(integers(ngrams.offsets)?));
    let sequences = batch.at.sequences;
    let mut rows = Vec::new();
    for at in batch.at.first_position * sequences..batch.tokens.len() {
        let mut hash = multipliers[0].wrapping_mul(batch.tokens[at].into());
        let earlier = batch.tokens[..=at].iter().rev().step_by(sequences).skip(1);
        let mut earlier = earlier.take_while(|&&token| token != ngrams.end_of_text).fuse();
        let heads_by_length = heads.chunks(heads.len() / (ngrams.longest - 1));
        for (multiplier, heads) in multipliers[1..].iter().zip(heads_by_length) {
            let token = *earlier.next().unwrap_or(&ngrams.end_of_text);
            hash ^= multiplier.wrapping_mul(token.into());
            // A size of zero gives a row that no table has.
            let row = |&(size, offset): &(i64, i64)| {
                hash.checked_rem_euclid(size).map_or(-1, |row| row.wrapping_add(offset))
            };
            rows.extend(heads.iter().map(row).map(i64::cast_unsigned));
        }
    }
    Ok(rows)
}
