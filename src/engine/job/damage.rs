//! Estimates, from a sample of its rows, the harm that each of a tensor's choices would do.
//!
//! It works on the CPU and sums in order, so that every device makes the same choices from it.

use std::collections::HashMap;

use rayon::prelude::*;

use super::calibrate::{peak, relative};
use super::coder::Coder;
use super::{Notes, Work};
use crate::engine::base::error::Result;
use crate::engine::io::Span;
use crate::engine::kernels::cpu::CpuLane;
use crate::engine::model::EMBEDDING;
use crate::engine::plan::{PlannedModel, PlannedTensor, roles};

const SAMPLE_WEIGHTS: u64 = 1 << 16;
/// A whole number of blocks of any GGUF type.
const SAMPLE_COLUMNS: u64 = 1 << 14;
/// Without calibration, how many times the error of an embedding or a head counts.
const SENSITIVE_FACTOR: f64 = 8.0;

/// For each tensor that the model uses: what a unit of squared error costs in each column.
fn costs(model: &PlannedModel, notes: &Notes) -> HashMap<usize, Vec<f32>> {
    let hidden = model.original.hidden;
    let lookup = (vec![EMBEDDING.to_owned()], &vec![(hidden as f32).recip(); hidden]);
    let mut costs = HashMap::new();
    for (names, importance) in
        model.original.readers().into_iter().zip(&notes.importance).chain([lookup])
    {
        for name in names {
            let sums =
                costs.entry(model.places[&name]).or_insert_with(|| vec![0.0; importance.len()]);
            let sensitivity = (notes.sensitivities[&name] as f32).max(1e-20);
            sums.iter_mut().zip(importance).for_each(|(sum, share)| *sum += sensitivity * share);
        }
    }
    costs
}

/// A figure for each choice of each tensor: the KL divergence to expect if the model was probed,
/// and otherwise the relative squared error times the number of weights.
pub fn damages(work: Work, probed: Option<(&PlannedModel, &Notes)>) -> Result<Vec<Vec<f64>>> {
    let costs = probed.map(|(model, notes)| costs(model, notes)).unwrap_or_default();
    let of_tensor = |lane: &mut CpuLane, (index, planned): (usize, &PlannedTensor)| {
        let PlannedTensor { tensor, choices, .. } = planned;
        let (costs, mut damages) = (costs.get(&index).map_or(&[][..], Vec::as_slice), Vec::new());
        for choice in choices {
            work.progress.check()?;
            let coder = Coder::new(tensor, choice, || peak([tensor].into_iter(), work))?;
            let [error, energy] = sample(&coder, lane, costs)?;
            let factor = roles::sensitive(&tensor.name).map_or(1.0, |_| SENSITIVE_FACTOR);
            let factor =
                if costs.is_empty() { factor / energy.max(f64::MIN_POSITIVE) } else { 1.0 };
            damages.push(error * factor * tensor.elements() as f64);
        }
        Ok(damages)
    };
    work.plan.tensors.par_iter().enumerate().map_init(CpuLane::default, of_tensor).collect()
}

/// The mean cost of a weight's error, and the mean square of a weight.
fn sample(coder: &Coder, lane: &mut CpuLane, costs: &[f32]) -> Result<[f64; 2]> {
    let (tiles, mut buffers) = (coder.tiles, Default::default());
    let cols = tiles.cols.min(SAMPLE_COLUMNS);
    let (rows, costs) =
        ((SAMPLE_WEIGHTS / cols).min(tiles.rows), &costs[..costs.len().min(cols as usize)]);
    let (importance, mut sums) = (relative(costs), [0.0; 2]);
    for row in (0..rows).map(|sample| sample * tiles.rows / rows) {
        let span = Span { row, rows: 1, col: 0, cols };
        let (grid, start) =
            (coder.grid(coder.fit(lane, span, &importance)?.lines), span.start(tiles.cols));
        for (col, &weight) in
            coder.reader().read_f32(start..start + cols, &mut buffers)?.iter().enumerate()
        {
            let error = f64::from(weight - grid.nearest(weight, grid.lines[col / grid.group]).1);
            sums[0] += error * error * costs.get(col).map_or(1.0, |&cost| cost.into());
            sums[1] += f64::from(weight).powi(2);
        }
    }
    Ok(sums.map(|sum| sum / (rows * cols) as f64))
}
