//! A word for how close a result is to its original.

use crate::engine::base::names::named_enum;

named_enum! {
    /// How close the result's predictions are to the original's, by their mean KL divergence. A result
    /// with any one sequence above 1 is `poor` at best. An ONNX model goes by the largest relative or
    /// centred error of its outputs, or share of changed integers, with the steps 0.02, 0.1, 0.25 and 0.5.
    /// An embedder or a reranker goes by its centred error, with the same steps.
    pub enum Grade {
        /// Up to 0.02.
        Excellent = "excellent",
        /// Up to 0.1.
        Good = "good",
        /// Up to 0.2.
        Fair = "fair",
        /// Up to 1.
        Poor = "poor",
        /// Above 1. It fails the job's verdict, unless `limits.max_kl_divergence` allows that much.
        Broken = "broken",
    }
}

impl Grade {
    pub const BROKEN_ABOVE: f64 = 1.0;
    const LIMITS: [(Self, f64); 4] = [
        (Self::Excellent, 0.02),
        (Self::Good, 0.1),
        (Self::Fair, 0.2),
        (Self::Poor, Self::BROKEN_ABOVE),
    ];

    pub const OUTPUTS_BROKEN_ABOVE: f64 = 0.5;
    const OUTPUT_LIMITS: [(Self, f64); 4] = [
        (Self::Excellent, 0.02),
        (Self::Good, 0.1),
        (Self::Fair, 0.25),
        (Self::Poor, Self::OUTPUTS_BROKEN_ABOVE),
    ];

    /// Grades the mean KL divergence over all sequences, and that over the worst one.
    pub fn of(mean: f64, worst: f64) -> Self {
        let within = Self::LIMITS.into_iter().find(|&(_, limit)| mean <= limit);
        let grade = within.map_or(Self::Broken, |(grade, _)| grade);
        if worst > Self::BROKEN_ABOVE { grade.max(Self::Poor) } else { grade }
    }

    /// Grades the change of the ONNX output that has changed most.
    pub fn of_outputs(change: f64) -> Self {
        let within = Self::OUTPUT_LIMITS.into_iter().find(|&(_, limit)| change <= limit);
        within.map_or(Self::Broken, |(grade, _)| grade)
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Excellent => "the result is hard to tell from the original",
            Self::Good => "the result stays close to the original",
            Self::Fair => "the result differs noticeably from the original",
            Self::Poor => "the result is clearly worse than the original",
            Self::Broken => "the result no longer behaves like the original",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Grade::{self, *};

    #[test]
    fn the_mean_gives_the_grade_and_one_wrecked_sequence_lowers_it() {
        let means = [0.0, 0.02, 0.021, 0.1, 0.2, 0.24, 1.0, 1.01, f64::INFINITY];
        let grades = [Excellent, Excellent, Good, Good, Fair, Poor, Poor, Broken, Broken];
        assert_eq!(means.map(|mean| Grade::of(mean, mean)), grades);
        assert_eq!([Grade::of(0.05, 0.9), Grade::of(0.05, 2.5)], [Good, Poor]);
    }
}
