//! Error feedback against GPTQ as it was published, in plain F64.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::math::cuda;
use crate::engine::base::Progress;
use crate::engine::math::{CpuMath, Grid, Quantizing};
use crate::engine::scheme::{BlockType, Codebook, VECTOR};

/// The sweep operator. Sweeping every pivot leaves the inverse's negative, and sweeping some again
/// leaves their Schur complement in their place.
fn sweep(matrix: &mut [f64], size: usize, pivot: usize) {
    let row = matrix[pivot * size..][..size].to_vec();
    for (i, j) in (0..size * size).map(|at| (at / size, at % size)) {
        matrix[i * size + j] = match (i == pivot, j == pivot) {
            (true, true) => -1.0,
            (true, false) => row[j],
            (false, true) => row[i],
            (false, false) => matrix[i * size + j] * row[pivot] - row[i] * row[j],
        } / row[pivot];
    }
}

/// The levels that are nearest to a weight or, with a codebook, to a vector whose errors have
/// `costs`.
fn nearest(grid: &Grid, scale: [f32; 2], wanted: &[f64], costs: &[f64]) -> Vec<f32> {
    let width = grid.codebook.map_or(1, |book| book.width);
    let best = |(wanted, costs): (&[f64], &[f64])| {
        let entry = |book: &Codebook, entry| {
            let level = |at: usize| f32::from(book.magnitude(entry, at));
            Vec::from_iter((0..width).map(|at| level(at).copysign(wanted[at] as f32)))
        };
        let candidates = match grid.codebook {
            Some(book) => Vec::from_iter((0..book.entries.len()).map(|at| entry(book, at))),
            None => grid.levels.iter().map(|&level| vec![level]).collect(),
        };
        let cost = |levels: &Vec<f32>| {
            let error = |at: usize| wanted[at] - f64::from(scale[0] * levels[at] - scale[1]);
            (0..width).map(|at| costs[at] * error(at).powi(2)).sum::<f64>()
        };
        candidates.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap()
    };
    wanted.chunks(width).zip(costs.chunks(width)).flat_map(best).collect()
}

/// After each column, the inverse Hessian corrects those that remain.
fn round_by_inverse(hessian: &[f64], weights: &[f32], order: &[u32], grid: &Grid) -> Vec<u8> {
    let (size, mut inverse) = (order.len(), hessian.to_vec());
    (0..size).for_each(|pivot| sweep(&mut inverse, size, pivot));
    let mut weights: Vec<f64> = weights.iter().map(|&weight| weight.into()).collect();
    let mut indices = vec![0; weights.len()];
    let scale = |row, col| grid.scales[row * size.div_ceil(grid.group) + col / grid.group];
    for together in order.chunks(grid.codebook.map_or(1, |_| VECTOR)).rev() {
        let cols = together[0] as usize..together[0] as usize + together.len();
        let mut complement = inverse.clone();
        cols.clone().for_each(|col| sweep(&mut complement, size, col));
        let costs = Vec::from_iter(cols.clone().map(|col| complement[col * (size + 1)]));
        let choose = |(row, weights): (usize, &[f64])| {
            nearest(grid, scale(row, cols.start), &weights[cols.clone()], &costs)
        };
        let chosen = Vec::from_iter(weights.chunks(size).enumerate().map(choose));
        for col in cols.clone() {
            for (row, weights) in weights.chunks_mut(size).enumerate() {
                let level = chosen[row][col - cols.start];
                let index = grid.levels.iter().position(|&other| other == level).unwrap() as u8;
                let value = f64::from(grid.value(index, scale(row, col)));
                let error = (weights[col] - value) / inverse[col * (size + 1)];
                for (weight, tie) in weights.iter_mut().zip(&inverse[col * size..]) {
                    *weight -= error * tie;
                }
                indices[row * size + col] = index;
            }
            sweep(&mut inverse, size, col);
        }
    }
    indices
}

const ROWS: usize = 5;

fn check(math: &impl Quantizing, grid: &Grid, order: &[u32]) {
    let (cols, tokens, mut random) = (order.len(), 200, StdRng::seed_from_u64(2));
    let mut draw = |count| (0..count).map(|_| random.random_range(-1.0..1.0)).collect::<Vec<f32>>();
    let (inputs, weights) = (draw(tokens * cols), draw(ROWS * cols));

    let mut hessian = math.zeros(cols, cols).unwrap();
    for half in inputs.chunks(tokens / 2 * cols) {
        math.add_hessian(&mut hessian, &math.upload(half.to_vec(), cols).unwrap()).unwrap();
    }
    let diagonal: Vec<_> =
        math.diagonal(&hessian).unwrap().iter().map(|energy| energy + 1.0).collect();
    let progress = &Progress::default();
    let factor = math.cholesky(&hessian, order, &diagonal, progress).unwrap().unwrap();
    let uploaded = math.upload(weights.clone(), cols).unwrap();
    let found = math.gptq(&uploaded, &factor, order, grid, progress).unwrap();

    let entry = |at: usize| {
        let products =
            inputs.chunks(cols).map(|input| f64::from(input[at / cols] * input[at % cols]));
        products.sum::<f64>() + f64::from(at / cols == at % cols)
    };
    let exact: Vec<_> = (0..cols * cols).map(entry).collect();
    assert_eq!(found.indices, round_by_inverse(&exact, &weights, order, grid));
    let value = |(at, &index): (usize, &u8)| {
        grid.value(index, grid.scales[at / cols * 3 + at % cols / grid.group])
    };
    let values = Vec::from_iter(found.indices.iter().enumerate().map(value));
    assert_eq!(math.download(&found.values).unwrap(), values);
    assert!(math.cholesky(&hessian, order, &vec![1.0; cols], progress).unwrap().is_none());
}

/// The rows are longer than a block of GPTQ, and their last group is short.
fn check_all(math: &impl Quantizing) {
    let spread = || (0..3 * ROWS).map(|group| (group as f32).sin());
    let grid = Grid {
        levels: vec![-6.0, -4.0, -2.5, -1.0, 0.0, 1.0, 2.0, 3.5, 5.0],
        group: 64,
        scales: spread().map(|value| [0.2f32.copysign(value), value / 10.0]).collect(),
        codebook: None,
    };
    check(math, &grid, &Vec::from_iter((0..150).map(|place| place * 7 % 150)));
    let levels = Vec::from_iter((-128..128).map(|level| level as f32 / 16.0));
    check(math, &Grid { levels, ..grid }, &Vec::from_iter((0..150).rev()));

    for (kind, step) in [(BlockType::Iq2S, 0.025), (BlockType::Iq3S, 0.08)] {
        let grid = Grid {
            levels: kind.levels().into_iter().map(f32::from).collect(),
            group: 64,
            scales: spread().map(|value| [step * (1.0 + value / 5.0), 0.0]).collect(),
            codebook: kind.codebook(),
        };
        let order = (0..152).map(|place| place / 8 * 7 % 19 * 8 + place % 8);
        check(math, &grid, &Vec::from_iter(order));
    }
}

#[test]
fn feedback_chooses_the_levels_of_gptq() {
    check_all(&CpuMath::default());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rounds_as_gptq_does() {
    check_all(&cuda());
}
