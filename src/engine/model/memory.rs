//! The memory that each way of running a model needs on its device, if every value there is an F32.

use std::ops::RangeInclusive;

use super::Model;
use crate::engine::spec::{Expert, Experts, Layer, Op, Step};

/// Tokens that pass a layer at once, unless [`batch_tokens`] has more.
const BATCH_TOKENS: usize = 2048;
/// Rows that pass an expert at once.
pub const EXPERT_ROWS: usize = 4 * BATCH_TOKENS;
/// A matrix is rounded in slabs of about so many weights, whose rows are a multiple of `SLAB_ROWS`.
pub const SLAB_WEIGHTS: usize = 1 << 23;
pub const SLAB_ROWS: usize = 1024;
/// Rows of a matrix whose errors are weighed together.
pub const FISHER_BLOCK: usize = SLAB_ROWS;
/// Each kind of matrix has its sensitivity measured on a text of this size.
pub const SENSITIVITY_SEQUENCES: usize = 4;
pub const SENSITIVITY_LENGTH: usize = 64;
/// A regression keeps about so many rows aside, at most, to check its result on.
pub const HELD_OUT_ROWS: usize = 4096;
const MAX_FIRST_TOKENS: usize = 4096;
/// A recurrence keeps a state for each sequence, so sequences of one token go in small batches.
pub const FIRST_TOKENS_AT_ONCE: usize = 512;
/// Evaluation takes so many tokens at once, or else one sequence.
const EVALUATED_AT_ONCE: usize = 512;
/// Calibration holds two sums and two factors at once, each a square of an input's width.
const SQUARE_MATRICES: usize = 4;
/// Small experts are loaded in groups of about this size.
const EXPERT_GROUP_BYTES: u64 = 128 << 20;
/// No device pads an expert's tokens by more.
const SLOT_PADDING: usize = 64;
/// Sampling takes as many sequences at once as fit in these bytes at least, within these bounds.
const SAMPLING_BYTES: u64 = 3 << 30;
const SAMPLED_AT_ONCE: RangeInclusive<usize> = 64..=512;
/// Sampling and the backward pass load all of a layer's experts, if they take no more than this.
const TOGETHER_BYTES: u64 = 4 << 30;
/// This covers the buffers that do not grow with the model.
const FIXED_BYTES: u64 = 256 << 20;

/// A GPU does better on larger batches, and beside a long text their memory counts for little. Sums
/// depend on this, so the memory that happens to be free has no say.
pub fn batch_tokens(text_tokens: usize) -> usize {
    (text_tokens / 16).clamp(BATCH_TOKENS, 4 * BATCH_TOKENS)
}

/// The backward pass holds logits, so its batches are smaller.
pub fn backward_tokens(text_tokens: usize) -> usize {
    batch_tokens(text_tokens / 2).min(2 * BATCH_TOKENS)
}

/// How many sequences of one token are added to a calibration text.
pub fn first_token_count(text_tokens: usize) -> usize {
    (text_tokens / 16).clamp(1, MAX_FIRST_TOKENS)
}

fn bytes(values: usize) -> u64 {
    4 * values as u64
}

/// How many values a batch holds for each token.
#[derive(Default)]
struct Widths {
    /// The most while the batch runs.
    running: usize,
    /// The most while the batch waits for the others.
    waiting: usize,
}

impl Model {
    fn own_bytes(&self, layer: &Layer) -> u64 {
        4 * layer.matrices().map(|weight| self.weights[weight].elements()).sum::<u64>()
    }

    /// How many experts are loaded in one go, where they run one after the other.
    pub fn experts_at_once(&self, mixture: &Experts) -> usize {
        let fitting = EXPERT_GROUP_BYTES / self.own_bytes(&mixture.experts[0].layer);
        (fitting as usize).clamp(1, mixture.experts.len().div_ceil(2))
    }

    /// This counts two groups of experts: one that runs, and one that is loaded meanwhile.
    fn layer_bytes(&self, layer: &Layer) -> u64 {
        let group =
            |it: &Experts| self.experts_at_once(it) as u64 * self.own_bytes(&it.experts[0].layer);
        self.own_bytes(layer) + 2 * layer.mixtures().map(group).max().unwrap_or(0)
    }

    fn bytes_with_experts(&self, layer: &Layer) -> u64 {
        layer.inner().chain([layer]).map(|layer| self.own_bytes(layer)).sum()
    }

    /// Results depend on this, so the memory that happens to be free has no say.
    pub fn loads_experts_together(&self, layer: &Layer) -> bool {
        layer.inner().map(|expert| self.own_bytes(expert)).sum::<u64>() <= TOGETHER_BYTES
    }

    /// What the experts of any layer add if they run at once on `tokens`, with `copies` of their values.
    fn together_bytes(&self, tokens: usize, copies: usize) -> u64 {
        let of_layer = |layer: &Layer| {
            let values = layer.mixtures().map(|mixture| {
                let slots =
                    tokens * mixture.routing.router.top_k + SLOT_PADDING * mixture.experts.len();
                let widths = mixture.experts[0].layer.steps.iter().map(|step| step.output.width);
                copies * slots * (mixture.input.width + widths.sum::<usize>())
            });
            values.max().map_or(0, |values| bytes(values) + self.bytes_with_experts(layer))
        };
        let layers = self.spec().body.iter().filter(|layer| self.loads_experts_together(layer));
        layers.map(of_layer).max().unwrap_or(0)
    }

    fn largest_layer_bytes(&self) -> u64 {
        self.spec().body.iter().map(|layer| self.layer_bytes(layer)).max().unwrap_or(0)
    }

    fn head_bytes(&self) -> u64 {
        self.layer_bytes(&self.spec().head)
    }

    fn widths(&self) -> Widths {
        let mut widths = Widths::default();
        let mut held = 0;
        for layer in &self.spec().body {
            for Step { op, output, last_uses } in &layer.steps {
                if let Op::Experts(mixture) = op {
                    // All batches' inputs and outputs are copied into one matrix each.
                    widths.waiting = widths.waiting.max(held + 2 * output.width);
                    let inner = mixture.experts[0].layer.steps.iter().map(|step| step.output.width);
                    widths.running =
                        widths.running.max(EXPERT_ROWS / BATCH_TOKENS * inner.sum::<usize>());
                }
                widths.running = widths.running.max(held + output.width);
                held =
                    held + output.width - last_uses.iter().map(|value| value.width).sum::<usize>();
            }
            widths.waiting = widths.waiting.max(held);
        }
        widths
    }

    /// What it takes to run `tokens` in batches of `batch`, with one layer loaded.
    fn running_bytes(&self, tokens: usize, batch: usize) -> u64 {
        let Widths { running, waiting } = self.widths();
        // Freed memory is not always fit for the next value.
        FIXED_BYTES + self.largest_layer_bytes() + bytes(tokens * waiting + 2 * batch * running)
    }

    /// What sampling keeps of one sequence.
    fn sequence_bytes(&self, length: usize) -> u64 {
        let remembered = |step: &Step| match step.op {
            Op::Attend { inputs, .. } => length * (inputs.keys.width + inputs.values.width),
            Op::Scan { inputs, key_dim, .. } => key_dim * inputs.values.width,
            Op::Convolve { input, taps, dilation } => taps.width * dilation * input.width,
            Op::Delay { input, positions } => positions * input.width,
            _ => 0,
        };
        bytes(self.spec().steps().map(remembered).sum::<usize>() + self.spec().vocabulary)
    }

    /// How many sequences are written side by side. A step takes a GPU hardly longer for more of them, so
    /// they may fill a quarter of its `spare_bytes`. The text depends on this, so it goes in powers of two.
    pub fn sampled_at_once(&self, tokens: usize, length: usize, spare_bytes: u64) -> usize {
        let fitting = SAMPLING_BYTES.max(spare_bytes / 4) / self.sequence_bytes(length);
        (1usize << fitting.max(1).ilog2())
            .clamp(*SAMPLED_AT_ONCE.start(), *SAMPLED_AT_ONCE.end())
            .min(tokens.div_ceil(length))
    }

    pub fn sampling_bytes(&self, at_once: usize, length: usize) -> u64 {
        self.running_bytes(at_once, at_once)
            + self.together_bytes(at_once, 1)
            + 2 * self.head_bytes()
            + at_once as u64 * self.sequence_bytes(length)
    }

    fn widest_input(&self) -> usize {
        self.spec().inputs.iter().map(|input| input.width).max().unwrap_or(0)
    }

    /// What it takes to round one slab.
    pub fn rounding_bytes(&self) -> u64 {
        let largest = self.spec().weights.iter().map(|weight| weight.elements()).max().unwrap_or(0);
        let slab = SLAB_WEIGHTS.max(SLAB_ROWS * self.widest_input());
        bytes(5 * slab.min(largest as usize))
    }

    /// What it takes to calibrate an expert on `rows` tokens.
    pub fn expert_bytes(&self, expert: &Expert, rows: usize) -> u64 {
        let widths = || expert.layer.steps.iter().map(|step| step.output.width);
        let running = 2 * rows.min(EXPERT_ROWS) * widths().sum::<usize>();
        let sums = SQUARE_MATRICES * widths().max().unwrap_or(0).pow(2);
        2 * self.own_bytes(&expert.layer)
            + bytes(5 * rows * expert.input.width + running + sums)
            + self.rounding_bytes()
    }

    /// The original model and the quantized one run side by side, and one slab is rounded.
    pub fn calibration_bytes(&self, tokens: usize) -> u64 {
        let layers = || self.spec().body[1..].iter();
        let twice = layers().map(|layer| 2 * self.layer_bytes(layer)).max().unwrap_or(0);
        // The passes of repeated layers are calibrated side by side.
        let all = (tokens + first_token_count(tokens)) * self.spec().repeated.passes;
        // At a mixture, the stream's drift is held twice.
        let drift = if layers().any(|layer| layer.inner().next().is_some()) { 2 * all } else { 0 };
        let state = |step: &Step| match step.op {
            Op::Scan { inputs, key_dim, .. } => {
                FIRST_TOKENS_AT_ONCE.min(first_token_count(tokens)) * key_dim * inputs.values.width
            }
            _ => 0,
        };
        self.running_bytes(2 * all, 2 * batch_tokens(tokens))
            + twice.saturating_sub(self.largest_layer_bytes())
            + bytes(SQUARE_MATRICES * self.widest_input().pow(2))
            + bytes(2 * HELD_OUT_ROWS.min(all) * self.widest_input())
            + bytes(drift * self.spec().hidden + self.spec().steps().map(state).max().unwrap_or(0))
            + self.rounding_bytes()
    }

    /// What a batch of `tokens` keeps of all layers for the backward pass, with its gradients.
    pub fn tape_bytes(&self, tokens: usize) -> u64 {
        bytes(tokens * (self.spec().body.len() + 2) * self.widths().waiting)
    }

    /// Taking a gradient back holds one batch's tape, and all values of one layer.
    fn propagation_bytes(&self, text_tokens: usize) -> u64 {
        let (spec, batch) = (self.spec(), backward_tokens(text_tokens));
        let widths =
            |layer: &Layer| layer.steps.iter().map(|step| step.output.width).sum::<usize>();
        let widest = spec.body.iter().chain([&spec.head]).map(widths).max().unwrap_or(0);
        self.running_bytes(0, batch)
            + self.tape_bytes(batch)
            + self.together_bytes(batch, 2)
            + bytes(3 * batch * widest)
    }

    /// The backward pass also holds the Fisher information of every matrix and mixture.
    pub fn backward_bytes(&self, text_tokens: usize) -> u64 {
        let spec = self.spec();
        let own = (0..spec.weights.len()).filter(|&id| self.has_own_fisher(id));
        let heights = own.map(|id| spec.weights[id].shape[0] as usize);
        let shared = spec.body.iter().flat_map(Layer::mixtures).map(|it| it.input.width);
        let blocks = heights.chain(shared).map(|rows| rows * rows.min(FISHER_BLOCK));
        self.propagation_bytes(text_tokens) + bytes(blocks.sum())
    }

    /// Distillation holds the whole model, and the original's hidden states for its text.
    pub fn distillation_bytes(&self, text_tokens: usize) -> u64 {
        let spec = self.spec();
        let layers = || spec.body.iter().chain([&spec.head]);
        let largest = layers().map(|layer| self.bytes_with_experts(layer)).max().unwrap_or(0);
        // A sixteenth is for the state of each scale's tuning, and a layer is copied to apply that.
        4 * self.parameters * 17 / 16
            + 2 * (self.head_bytes() + largest)
            + self.propagation_bytes(text_tokens)
            + bytes(
                text_tokens * self.widths().waiting
                    + 2 * backward_tokens(text_tokens) * spec.vocabulary,
            )
    }

    /// What a batch takes that keeps every value of the body.
    pub fn all_values_bytes(&self, tokens: usize) -> u64 {
        let steps = self.spec().body.iter().flat_map(|layer| &layer.steps);
        bytes(tokens * steps.map(|step| step.output.width).sum::<usize>())
    }

    /// How many kinds of matrix have their sensitivity measured for a size budget, in all passes.
    pub fn sensitivity_runs(&self) -> usize {
        let spec = self.spec();
        let layers = spec.body.iter().chain([&spec.head]);
        let used =
            layers.flat_map(|layer| layer.inner().take(1).chain([layer])).flat_map(Layer::matrices);
        1 + used.filter(|&weight| spec.weights[weight].input.is_some()).count()
    }

    pub fn sensitivity_bytes(&self) -> u64 {
        let tokens = SENSITIVITY_SEQUENCES * SENSITIVITY_LENGTH;
        // One kind of matrix is perturbed in all experts at once, which is at most half of them.
        let perturbed = self.spec().body.iter().map(|layer| self.bytes_with_experts(layer) / 2);
        self.running_bytes(tokens * self.sensitivity_runs(), tokens)
            + perturbed.chain([self.head_bytes()]).max().unwrap_or(0)
            + bytes(2 * tokens * self.spec().vocabulary)
    }

    pub fn measuring_bytes(&self, tokens: usize) -> u64 {
        self.running_bytes(tokens, batch_tokens(tokens))
    }

    /// An embedder's texts run one by one, and the two models one after the other.
    pub fn embedding_bytes(&self, tokens: usize, longest: usize) -> u64 {
        self.running_bytes(tokens, longest) + self.head_bytes()
    }

    pub fn evaluated_at_once(length: usize) -> usize {
        length.max(EVALUATED_AT_ONCE)
    }

    pub fn evaluation_bytes(&self, tokens: usize, length: usize) -> u64 {
        let batch = Self::evaluated_at_once(length);
        self.running_bytes(2 * tokens, batch)
            + self.head_bytes()
            + bytes(2 * batch * self.spec().vocabulary)
    }
}
