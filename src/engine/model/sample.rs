//! Has the model write its own calibration text.

use super::forward::Loaded;
use super::random::Random;
use super::{Batch, DecodeCache, Runner, Sequences, Turns};
use crate::engine::base::error::Result;
use crate::engine::math::{Math, Window};
use crate::engine::spec::Layer;
use crate::engine::tensor::FloatReader;

/// One sequence in so many starts as a document does, and for a chat model the next is a conversation.
/// The rest start with a random token, which leads the model to more kinds of text than it would choose.
const DOCUMENT_START: usize = 4;

#[derive(Clone, Copy)]
pub struct Sampling<'a> {
    pub tokens: usize,
    pub length: usize,
    /// What the tokenizer puts before every text. A model that has never seen a text without it
    /// would write nonsense.
    pub prefix: Option<u32>,
    pub turns: Option<&'a Turns>,
}

pub fn sample<M: Math>(
    runner: &Runner<M>,
    sampling: Sampling,
    mut random: Random,
) -> Result<Sequences> {
    let Sampling { tokens, length, prefix, turns } = sampling;
    let spec = runner.model.spec();
    let resident = load_resident(runner, tokens, length)?;
    let head = runner.load(&spec.head)?;
    let mut text = Sequences { length, tokens: Vec::new() };
    let count = tokens.div_ceil(length);
    let at_once = runner.model.sampled_at_once(tokens, length);
    for first in (0..count).step_by(at_once) {
        let sequences = at_once.min(count - first);
        let start = |sequence: usize| {
            let usual = spec.first_token.filter(|_| sequence.is_multiple_of(DOCUMENT_START));
            prefix.or(usual).unwrap_or_else(|| random.below(spec.vocabulary))
        };
        let mut written: Vec<_> = (0..sequences).map(start).collect();
        let chats = (1..sequences).step_by(DOCUMENT_START);
        let mut chats = Vec::from_iter(chats.filter_map(|at| Some((at, turns?.begin()))));
        let mut follow_template = |latest: &mut [u32]| {
            chats.iter_mut().for_each(|(at, chat)| latest[*at] = chat.next(latest[*at]));
        };
        follow_template(&mut written);
        let mut cache = DecodeCache::new(length);
        for first_position in 0..length - 1 {
            let mut batches = [Batch::new(written.clone(), Window { sequences, first_position })];
            for (number, layer) in spec.body.iter().enumerate() {
                let loaded = match resident.get(number) {
                    Some(loaded) => loaded,
                    None => &runner.load(layer)?,
                };
                runner.run(loaded, &mut batches, Some(&mut cache))?;
                runner.count(layer, sequences);
            }
            let draws: Vec<_> = (0..sequences).map(|_| random.uniform()).collect();
            written.extend(runner.math.sample(&*runner.logits(&head, &batches[0])?, &draws)?);
            let latest = &mut written[(first_position + 1) * sequences..];
            if first_position == 0 && prefix.is_some() {
                let randomized = (0..sequences).filter(|at| !at.is_multiple_of(DOCUMENT_START));
                randomized.for_each(|at| latest[at] = random.below(spec.vocabulary));
            }
            follow_template(latest);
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
    tokens: usize,
    length: usize,
) -> Result<Vec<Loaded<'a, M>>> {
    let needed = runner.model.sampling_bytes(tokens, length);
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
