//! Has the model write its own calibration text.

use super::forward::Batch;
use super::{EMBEDDING, Random, Runner, Sequences};
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Window};

/// Sequences that are written side by side.
pub const AT_ONCE: usize = 64;
/// One sequence in so many starts as a document does. The rest start with a random token, which
/// leads the model to more kinds of text than it would choose.
const PROPER_START: usize = 4;

impl<M: Math> Runner<'_, M> {
    pub fn sample(&self, tokens: usize) -> Result<Sequences> {
        let (math, model, mut random) = (self.math, self.model, Random::default());
        let length = model.calibration_length();
        // Every layer is needed for every token. Those that do not fit are loaded each time.
        let spare = math.free_bytes()?.saturating_sub(model.sampling_bytes());
        let resident = model.layers.min((spare / 4 * 3 / model.layer_bytes()) as usize);
        let resident = (0..resident).map(|layer| self.layer(layer)).collect::<Result<Vec<_>>>()?;
        let (embedding, head) = (self.load(EMBEDDING)?, self.head()?);
        let (mut text, count) = (Sequences { length, tokens: Vec::new() }, tokens.div_ceil(length));
        for first in (0..count).step_by(AT_ONCE) {
            let sequences = AT_ONCE.min(count - first);
            let cache = || math.zeros(length * sequences, model.key_width);
            let caches = (0..model.layers).map(|_| Ok([cache()?, cache()?]));
            let mut caches = caches.collect::<Result<Vec<_>>>()?;
            let start = |sequence: usize| {
                let proper = model.first_token.filter(|_| sequence.is_multiple_of(PROPER_START));
                proper.unwrap_or_else(|| random.below(model.vocabulary))
            };
            let mut written = vec![(0..sequences).map(start).collect::<Vec<_>>()];
            for first_position in 0..length - 1 {
                let hidden = math.select_rows(&embedding, &written[first_position])?;
                let mut batch = Batch { hidden, at: Window { sequences, first_position } };
                for (layer, cache) in caches.iter_mut().enumerate() {
                    let loaded;
                    let layer = if layer < resident.len() {
                        &resident[layer]
                    } else {
                        loaded = self.layer(layer)?;
                        &loaded
                    };
                    batch = self.apply(layer, &batch, Some(cache), &mut |_, _| Ok(()))?;
                    self.count(sequences);
                }
                let chances: Vec<_> = (0..sequences).map(|_| random.chance()).collect();
                written.push(math.sample(&self.logits(&head, &batch)?, &chances)?);
            }
            for sequence in 0..sequences {
                text.tokens.extend(written.iter().map(|tokens| tokens[sequence]));
            }
        }
        Ok(text)
    }
}
