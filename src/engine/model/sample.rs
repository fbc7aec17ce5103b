//! Has the model write its own calibration text.

use super::random::Random;
use super::{Batch, DecodeCache, Loaded, Runner, Sequences, Turns};
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Window};
use crate::engine::spec::Layer;
use crate::engine::tensor::FloatReader;

/// How a sequence starts. A model that always started as it likes would write few kinds of text.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Document,
    /// The chat template's tokens are given, if there is one.
    Chat,
    /// The first words of a built-in passage are given, if there is a tokenizer.
    Opening,
    RandomToken,
}

/// The sequences take these in turn.
const STARTS: [Start; 8] = {
    use Start::*;
    [Document, Chat, Opening, Opening, RandomToken, Opening, Opening, Opening]
};

#[derive(Clone, Copy)]
pub struct Sampling<'a> {
    pub tokens: usize,
    pub length: usize,
    /// So many sequences are written side by side.
    pub at_once: usize,
    /// What the tokenizer puts before every text. A model that has never seen a text without it
    /// would write nonsense.
    pub prefix: Option<u32>,
    pub turns: Option<&'a Turns>,
    pub openings: &'a [Vec<u32>],
}

pub fn sample<M: Math>(
    runner: &Runner<M>,
    sampling: Sampling,
    mut random: Random,
) -> Result<Sequences> {
    let Sampling { tokens, length, at_once, prefix, turns, openings } = sampling;
    let spec = runner.model.spec();
    let resident = load_resident(runner, at_once, length)?;
    let head = runner.load(&spec.head)?;
    let mut text = Sequences { length, tokens: Vec::new() };
    let count = tokens.div_ceil(length);
    let mut openings = openings.iter().cycle();
    for first in (0..count).step_by(at_once) {
        let sequences = at_once.min(count - first);
        let mut chats = Vec::new();
        let given = |at: usize| {
            let start = STARTS[(first + at) % STARTS.len()];
            chats.extend(turns.filter(|_| start == Start::Chat).map(|turns| (at, turns.begin())));
            let words = match start {
                Start::Document if prefix.is_some() => Some(Vec::new()),
                Start::Document => spec.first_token.map(|token| vec![token]),
                Start::Opening => openings.next().cloned(),
                Start::Chat | Start::RandomToken => None,
            };
            let words = words.unwrap_or_else(|| vec![random.below(spec.vocabulary)]);
            Vec::from_iter(prefix.into_iter().chain(words))
        };
        let given = Vec::from_iter((0..sequences).map(given));
        let mut overrule = |position: usize, latest: &mut [u32]| {
            for (token, given) in latest.iter_mut().zip(&given) {
                *token = given.get(position).copied().unwrap_or(*token);
            }
            chats.iter_mut().for_each(|(at, chat)| latest[*at] = chat.next(latest[*at]));
        };
        let mut written = vec![0; sequences];
        overrule(0, &mut written);
        let mut cache = DecodeCache::new(length);
        for first_position in 0..length - 1 {
            let mut batches = [Batch::new(written.clone(), Window { sequences, first_position })];
            for (number, layer) in spec.body.iter().enumerate() {
                let loaded = match resident.get(number) {
                    Some(loaded) => loaded,
                    None => &runner.load_whole(layer)?,
                };
                runner.run(loaded, &mut batches, Some(&mut cache))?;
                runner.count(layer, sequences);
            }
            let draws: Vec<_> = (0..sequences).map(|_| random.uniform()).collect();
            written.extend(runner.math.sample(&*runner.logits(&head, &batches[0])?, &draws)?);
            overrule(first_position + 1, &mut written[(first_position + 1) * sequences..]);
        }
        for sequence in 0..sequences {
            text.tokens.extend(written[sequence..].iter().step_by(sequences));
        }
    }
    Ok(text)
}

/// Every layer is needed for every token. This loads the first ones, as many as fit and at least
/// the embedding. The others are loaded each time.
fn load_resident<'a, M: Math>(
    runner: &Runner<'a, M>,
    at_once: usize,
    length: usize,
) -> Result<Vec<Loaded<'a, M>>> {
    let needed = runner.model.sampling_bytes(at_once, length);
    let mut spare = runner.math.free_bytes()?.saturating_sub(needed) / 8 * 7;
    let spec = runner.model.spec();
    let mut resident = vec![runner.load(&spec.body[0])?];
    for (position, layer) in spec.body.iter().enumerate().skip(1) {
        let earlier = spec.previous_pass(position).map(|earlier| &resident[earlier]);
        let Some(left) = spare.checked_sub(resident_bytes(runner, layer, earlier)?) else { break };
        spare = left;
        resident.push(runner.load_with_experts(layer, earlier)?);
    }
    Ok(resident)
}

fn resident_bytes<M: Math>(
    runner: &Runner<M>,
    layer: &Layer,
    earlier: Option<&Loaded<M>>,
) -> Result<u64> {
    let is_new = |weight: &usize| earlier.is_none_or(|it| !it.matrices.contains_key(weight));
    let bytes = |weight: usize| {
        let tensor = &runner.model.weights[weight];
        Ok(tensor.elements() * runner.math.weight_bytes(FloatReader::new(tensor)?.float) as u64)
    };
    layer.inner().chain([layer]).flat_map(Layer::matrices).filter(is_new).map(bytes).sum()
}
