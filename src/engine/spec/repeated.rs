//! Layers that run several times with the same weights.
//!
//! The graph has steps and values of its own for each pass, so running it needs no notion of a loop.
//! Only the weights are shared.

use std::ops::Range;

use super::ModelSpec;

/// Some neighbouring layers, which a token passes several times before it goes on.
#[derive(Clone)]
pub struct RepeatedLayers {
    pub numbers: Range<usize>,
    pub passes: usize,
}

impl Default for RepeatedLayers {
    fn default() -> Self {
        Self { numbers: 0..0, passes: 1 }
    }
}

impl RepeatedLayers {
    /// Returns the number and the pass of each of `count` layers, in the order in which they run.
    pub fn order(&self, count: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let Range { start, end } = self.numbers;
        let once = |number| (number, 0);
        let passes = (0..self.passes).flat_map(move |pass| (start..end).map(move |it| (it, pass)));
        (0..start).map(once).chain(passes).chain((end..count).map(once))
    }
}

/// A position counts the layers of the body, which begins with the embedding.
impl ModelSpec {
    /// Returns how many of the numbered layers have had their first pass before a position.
    pub fn layers_before(&self, position: usize) -> usize {
        let earlier = self.repeated.order(self.layer_count).take(position.saturating_sub(1));
        earlier.filter(|&(_, pass)| pass == 0).count()
    }

    /// Returns the earlier position at which a layer ran with the same weights, if there is one.
    pub fn previous_pass(&self, position: usize) -> Option<usize> {
        let (_, pass) = self.repeated.order(self.layer_count).nth(position.checked_sub(1)?)?;
        (pass > 0).then(|| position - self.repeated.numbers.len())
    }

    /// Returns the positions of each pass, if the repeated layers begin here. Any other layer is a
    /// pass by itself.
    pub fn passes_from(&self, position: usize) -> Vec<Range<usize>> {
        let RepeatedLayers { ref numbers, passes } = self.repeated;
        let begins_here = position == numbers.start + 1 && !numbers.is_empty();
        let (length, passes) = if begins_here { (numbers.len(), passes) } else { (1, 1) };
        let starts = (position..).step_by(length).take(passes);
        starts.map(|start| start..start + length).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_count_every_pass() {
        let repeated = RepeatedLayers { numbers: 1..3, passes: 2 };
        let spec = ModelSpec { layer_count: 4, repeated, ..ModelSpec::default() };
        let order = Vec::from_iter(spec.repeated.order(4));
        assert_eq!(order, [(0, 0), (1, 0), (2, 0), (1, 1), (2, 1), (3, 0)]);
        assert_eq!(spec.passes_from(2), [2..4, 4..6]);
        assert_eq!([1, 6].map(|at| spec.passes_from(at).len()), [1, 1]);
        assert_eq!([0, 2, 6, 7, 8].map(|at| spec.layers_before(at)), [0, 1, 3, 4, 4]);
        let previous = [0, 3, 4, 5, 6, 7].map(|at| spec.previous_pass(at));
        assert_eq!(previous, [None, None, Some(2), Some(3), None, None]);
    }
}
