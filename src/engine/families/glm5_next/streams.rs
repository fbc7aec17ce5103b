//! Manifold-constrained hyper-connections (mHC). Each block reads a weighted sum of the residual
//! streams and adds to each its own share, while a doubly stochastic matrix mixes them.

use crate::engine::families::prelude::*;
use crate::engine::math::Runs;
use crate::engine::spec::{Site, StreamsPart};
use crate::engine::tensor::Transform;

const MAX_STREAMS: usize = 8;
/// Each iteration adds ten steps to each block's graph.
const MAX_ITERATIONS: usize = 64;

pub struct Streams {
    pub count: usize,
    pub iterations: usize,
    pub epsilon: f32,
}

impl Streams {
    pub fn read(config: &Config) -> Result<Self> {
        config.require("mhc", true)?;
        Ok(Self {
            count: config.size_up_to("hc_mult", MAX_STREAMS)?,
            iterations: config.size_up_to("hc_sinkhorn_iters", MAX_ITERATIONS)?,
            epsilon: config.number("hc_eps")? as f32,
        })
    }

    /// Returns the logits of the reading weights, of the shares, and of the matrix row by row.
    fn logits(&self, model: &mut Builder, site: Site, streams: Value) -> [Value; 3] {
        let module = if site == Site::Mixer { "hc_attn" } else { "hc_ffn" };
        let widths = [self.count, self.count, self.count * self.count];
        let all = widths.iter().sum();
        let normed = model.rms_norm(streams, streams.width, None, model.norms.epsilon);
        let role = Role::Streams(site, StreamsPart::Mixes);
        let matrix = model.weight(role, &format!("{module}_fn"), &[all, streams.width], Vec::new());
        let projected = model.apply(matrix, normed);
        let parts = model.split(projected, widths);
        std::array::from_fn(|number| {
            let mut slice = |part, name, length, first: usize, count: usize| {
                let steps = vec![Transform::rows(first as u64..(first + count) as u64)];
                let role = Role::Streams(site, part);
                let weight = model.weight(role, &format!("{module}_{name}"), &[length], steps);
                model.load(weight)
            };
            let scale = slice(StreamsPart::Scales, "scale", widths.len(), number, 1);
            let base = slice(StreamsPart::Base, "base", all, number * self.count, widths[number]);
            let scaled = model.multiply(parts[number], scale);
            model.add(scaled, base)
        })
    }

    /// Sinkhorn's iteration normalizes the rows and the columns in turn. The softmax does the first rows.
    fn doubly_stochastic(&self, model: &mut Builder, logits: Value) -> Value {
        let inverse = [Unary::Shift(self.epsilon), Unary::Reciprocal];
        let matrix = model.softmax(logits, self.count);
        let mut matrix = model.map(matrix, Unary::Shift(self.epsilon));
        for iteration in 0..self.iterations {
            if iteration > 0 {
                let rows = model.totals(matrix, self.count);
                let factors = model.chain(rows, inverse);
                matrix = model.multiply(matrix, factors);
            }
            let columns = model.rearrange(matrix, Runs::Sum { run: self.count, times: self.count });
            let factors = model.chain(columns, inverse);
            let factors = model.tile(factors, self.count);
            matrix = model.multiply(matrix, factors);
        }
        matrix
    }

    /// Each new stream is the sum of the old ones, weighted by its column of the matrix.
    fn mix(&self, model: &mut Builder, matrix: Value, streams: Value) -> Value {
        let stream = |model: &mut Builder, first| {
            let column = model.rearrange(matrix, Runs::Slice { run: self.count, first, count: 1 });
            model.weighted_sum(streams, column)
        };
        (1..self.count).fold(stream(model, 0), |earlier, number| {
            let next = stream(model, number);
            model.join([earlier, next], 1)
        })
    }

    pub fn around(
        &self,
        model: &mut Builder,
        site: Site,
        block: &dyn Block,
        streams: Value,
    ) -> Value {
        let [weights, shares, matrix] = self.logits(model, site, streams);
        let weights = model.chain(weights, [Unary::Sigmoid, Unary::Shift(self.epsilon)]);
        let read = model.weighted_sum(streams, weights);
        let input = match site {
            Site::Mixer => model.norm(Role::MixerNorm, "input_layernorm", read),
            _ => model.norm(Role::FeedForwardNorm, "post_attention_layernorm", read),
        };
        let output = block.build(model, input);
        let shares = model.chain(shares, [Unary::Sigmoid, Unary::Scale(2.0)]);
        let copies = model.tile(output, self.count);
        let injected = model.multiply(copies, shares);
        let matrix = self.doubly_stochastic(model, matrix);
        let mixed = self.mix(model, matrix, streams);
        model.add(injected, mixed)
    }
}
