//! Decides which sizes to try, in search of the smallest mix that holds a limit on KL divergence.
//!
//! Every trial is scored on two halves of the evaluation text. The first half steers the search.
//! The second is looked at only when the search has settled: if the mix fails there, it is dropped,
//! and the search goes on upwards with a stricter target.

use std::ops::RangeInclusive;

use crate::engine::report::SizeTried;

/// After so many trials, only the largest mix is still tried.
const MAX_TRIALS: usize = 10;
/// Sizes within this ratio are not told apart.
const SIZE_STEP: f64 = 1.01;
/// A mix that uses this share of the target could be only about one such step smaller.
const NEAR_TARGET: f64 = 0.94;

pub struct SizeSearch {
    sizes: RangeInclusive<u64>,
    limit: f64,
    /// The KL divergence on the first half has to be within this.
    target: f64,
    trials: Vec<Trial>,
}

#[derive(Clone, Copy)]
struct Trial {
    /// The size that the mix was asked to fit, and the size that it has.
    size: u64,
    bytes: u64,
    halves: [f64; 2],
    is_dropped: bool,
}

impl SizeSearch {
    pub fn new(sizes: RangeInclusive<u64>, limit: f64) -> Self {
        Self { sizes, limit, target: limit, trials: Vec::new() }
    }

    pub fn record(&mut self, size: u64, bytes: u64, halves: [f64; 2]) {
        self.trials.push(Trial { size, bytes, halves, is_dropped: false });
    }

    /// Sizes that are near each other may get the same mix.
    pub fn measured_before(&self, bytes: u64) -> Option<[f64; 2]> {
        self.trials.iter().find(|trial| trial.bytes == bytes).map(|trial| trial.halves)
    }

    /// The next size to try. `estimate` falls with the size about as the KL divergence does.
    pub fn next(&mut self, estimate: impl Fn(u64) -> f64) -> Option<u64> {
        loop {
            if let Some(size) = self.propose(&estimate) {
                return Some(size);
            }
            let Trial { bytes, halves: [first, second], .. } = self.best()?;
            if second <= self.limit {
                return None;
            }
            self.target = self.target.min(self.limit * first / second);
            let same = self.trials.iter_mut().filter(|trial| trial.bytes == bytes);
            same.for_each(|trial| trial.is_dropped = true);
        }
    }

    /// The size to make. If no mix holds the limit, that is the largest.
    pub fn chosen(&self) -> u64 {
        self.best().map_or(*self.sizes.end(), |trial| trial.size)
    }

    /// Lists the trials from the smallest up.
    pub fn sizes_tried(&self) -> Vec<SizeTried> {
        let chosen = self.trials.iter().find(|trial| trial.size == self.chosen());
        let describe = |trial: &Trial| {
            let is_chosen = chosen.is_some_and(|chosen| chosen.bytes == trial.bytes);
            SizeTried {
                output_bytes: trial.bytes,
                kl_divergence: trial.halves[0],
                held_out_kl_divergence: (is_chosen || trial.is_dropped).then_some(trial.halves[1]),
                chosen: is_chosen,
            }
        };
        let mut tried = Vec::from_iter(self.trials.iter().map(describe));
        tried.sort_by_key(|size| size.output_bytes);
        tried.dedup_by_key(|size| size.output_bytes);
        tried
    }

    fn holds(&self, trial: &Trial) -> bool {
        !trial.is_dropped && trial.halves[0] <= self.target
    }

    fn best(&self) -> Option<Trial> {
        self.trials.iter().filter(|trial| self.holds(trial)).min_by_key(|trial| trial.size).copied()
    }

    /// Returns `None` once there is no better mix to be expected.
    fn propose(&self, estimate: impl Fn(u64) -> f64) -> Option<u64> {
        let (smallest, largest) = (*self.sizes.start(), *self.sizes.end());
        let above = self.best();
        let failed =
            self.trials.iter().filter(|trial| above.is_none_or(|above| trial.size < above.size));
        let below = failed.max_by_key(|trial| trial.size).copied();
        let is_last = self.trials.len() >= MAX_TRIALS;
        let is_settled = match above {
            Some(above) => {
                is_last || above.size == smallest || above.halves[0] > NEAR_TARGET * self.target
            }
            None => below.is_some_and(|below| below.size == largest),
        };
        let from =
            below.map_or(smallest, |below| largest.min((below.size as f64 * SIZE_STEP) as u64 + 1));
        let to =
            above.map_or(largest, |above| smallest.max((above.size as f64 / SIZE_STEP) as u64));
        if is_settled || from > to {
            return None;
        }
        // The logarithms of the two are taken to lie on a line, with a slope of 1 until there are two points.
        let log = |figure: f64| figure.max(f64::MIN_POSITIVE).ln();
        let point = |trial: Trial| [log(trial.halves[0]), log(estimate(trial.size))];
        let (near, slope) = match (below.map(point), above.map(point)) {
            (None, None) => {
                let middle = (smallest as f64 * largest as f64).sqrt();
                return Some(middle.clamp(from as f64, to as f64) as u64);
            }
            _ if is_last => return Some(largest),
            (Some(low), Some(high)) if low[0] > high[0] => {
                (low, (low[1] - high[1]) / (low[0] - high[0]))
            }
            (Some(only), _) | (_, Some(only)) => (only, 1.0),
        };
        let wanted = near[1] + slope * (log(self.target * NEAR_TARGET.sqrt()) - near[0]);
        let (mut low, mut high) = (from, to);
        while low < high {
            let middle = low.midpoint(high);
            if log(estimate(middle)) <= wanted { high = middle } else { low = middle + 1 }
        }
        Some(low)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: RangeInclusive<u64> = 2_000_000..=8_000_000;

    /// The divergence falls to a quarter with each further megabyte.
    fn divergence(size: u64) -> f64 {
        16.0 * 0.25f64.powf(size as f64 / 1e6)
    }

    /// The second half has `harder` times the divergence of the first.
    fn search(limit: f64, harder: f64, estimate: fn(u64) -> f64) -> SizeSearch {
        let mut search = SizeSearch::new(SIZES, limit);
        while let Some(size) = search.next(estimate) {
            assert!(SIZES.contains(&size) && search.trials.len() <= MAX_TRIALS);
            search.record(size, size, [divergence(size), harder * divergence(size)]);
        }
        search
    }

    #[test]
    fn it_ends_within_two_steps_of_the_smallest_size_that_holds_on_both_halves() {
        let estimates: [fn(u64) -> f64; 3] = [
            |size| 900.0 * divergence(size),
            |size| divergence(size).sqrt(),
            |size| 1e9 / size as f64,
        ];
        for (limit, harder) in [(0.5, 1.0), (0.05, 0.7), (0.05, 1.4), (0.001, 1.1)] {
            for estimate in estimates {
                let chosen = search(limit, harder, estimate).chosen();
                let worse = |size: f64| harder.max(1.0) * divergence(size as u64);
                assert!(worse(chosen as f64) <= limit, "{limit} {harder}");
                assert!(worse(chosen as f64 / SIZE_STEP.powi(2)) > limit, "{limit} {harder}");
            }
        }
    }

    #[test]
    fn a_limit_beyond_the_sizes_gives_the_nearest_one() {
        assert_eq!(search(5.0, 1.0, divergence).chosen(), *SIZES.start());
        assert_eq!(search(0.0, 1.0, divergence).chosen(), *SIZES.end());
        assert_eq!(search(1e-5, 1.0, |_| 1.0).chosen(), *SIZES.end());
    }

    #[test]
    fn only_a_mix_that_the_search_settled_on_shows_its_held_out_half() {
        let tried = search(0.05, 1.4, divergence).sizes_tried();
        let shown = tried
            .iter()
            .filter_map(|size| Some((size.chosen, size.held_out_kl_divergence? <= 0.05)));
        assert_eq!(Vec::from_iter(shown), [(false, false), (true, true)]);
    }
}
