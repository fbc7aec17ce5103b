//! The weights that both benchmarks use.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, StandardNormal};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Seeded draws from N(0, 0.5).
pub fn gaussian(count: usize) -> Vec<f32> {
    let draws = StandardNormal.sample_iter(SmallRng::seed_from_u64(1));
    draws.map(|draw: f32| draw * 0.5).take(count).collect()
}
