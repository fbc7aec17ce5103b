//! Attention, and its gradients.

use std::ops::Range;

use super::algebra::{Operand, Product};
use super::buffers::{CudaMatrix, Element};
use super::launch::{Argument, Kernel, WARP, launch};
use super::stream::CudaMath;
use crate::engine::base::error::Result;
use crate::engine::kernels::cuda::THREADS;
use crate::engine::math::{
    ActivationFormat, AttentionSettings, DistanceBias, MAX_POSITIONS, Math, Qkv, ScoreTerms, Window,
};

/// At most so many scores are held at once. Fewer positions waste less on the scores that the mask
/// hides.
const MAX_SCORES: usize = 1 << 24;
const MAX_QUERY_POSITIONS: usize = 512;

pub struct CudaAttention<'a> {
    inputs: Qkv<&'a CudaMatrix>,
    terms: ScoreTerms<&'a CudaMatrix>,
    at: Window,
    heads: usize,
    key_heads: usize,
    head_dim: usize,
    value_dim: usize,
    window: usize,
    scale: f32,
    weight_format: Option<ActivationFormat>,
    is_causal: bool,
}

impl<'a> CudaAttention<'a> {
    pub fn new(
        inputs: Qkv<&'a CudaMatrix>,
        terms: ScoreTerms<&'a CudaMatrix>,
        AttentionSettings { head_dim, scale, sliding_window, weight_format }: AttentionSettings,
        at: Window,
    ) -> Self {
        let Qkv { queries, keys, values } = inputs;
        let heads = queries.cols / head_dim;
        let key_heads = keys.cols / head_dim;
        let value_dim = values.cols / key_heads;
        let positions = at.first_position + queries.rows / at.sequences;
        assert!(positions <= MAX_POSITIONS && positions * at.sequences <= keys.rows);
        assert!(queries.rows.is_multiple_of(at.sequences));
        assert!(keys.rows == values.rows && heads.is_multiple_of(key_heads));
        assert!(head_dim.is_multiple_of(2) && value_dim.is_multiple_of(2));
        assert!(
            terms.sinks.is_none_or(|it| it.cols == heads && [1, queries.rows].contains(&it.rows))
        );
        assert!(terms.by_distance.is_none_or(|DistanceBias { mixes, table }| {
            mixes.rows == queries.rows && mixes.cols == heads * table.cols
        }));
        let window = positions.min(sliding_window.unwrap_or(positions));
        Self {
            inputs,
            terms,
            at,
            heads,
            key_heads,
            head_dim,
            value_dim,
            window,
            scale,
            weight_format,
            is_causal: true,
        }
    }

    pub fn both_ways(
        inputs: Qkv<&'a CudaMatrix>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Self {
        let attention =
            AttentionSettings { sliding_window: None, weight_format: None, ..attention };
        let at = Window { sequences, first_position: 0 };
        Self { is_causal: false, ..Self::new(inputs, ScoreTerms::NONE, attention, at) }
    }

    pub fn run(&self, math: &CudaMath) -> Result<CudaMatrix> {
        let Self { terms, heads, key_heads, head_dim, value_dim, window, scale, .. } = *self;
        let Qkv { queries, keys, values } = self.inputs;
        let Window { sequences, first_position } = self.at;
        let output = math.blank(queries.rows, heads * value_dim)?;
        let count = queries.rows / sequences;
        if count == 1 && self.weight_format.is_none() && terms.by_distance.is_none() {
            let shared_bytes = window * size_of::<f32>();
            launch!(
                math, Kernel { name: "attend_once", threads: sequences * heads * THREADS, shared_bytes };
                queries, keys, values, terms.sinks, self.sink_count(), output,
                sequences, first_position + 1 - window, heads, key_heads, head_dim, value_dim, window, scale,
            )?;
            return Ok(output);
        }
        for part in self.parts(math) {
            let part = part?;
            for member in 0..heads / key_heads {
                self.weigh(math, &part, member)?;
                let round = |format| math.round_activations(&part.weights, format);
                let rounded = self.weight_format.map(round).transpose()?;
                math.algebra.multiply(Product {
                    left: part.each(rounded.as_ref().unwrap_or(&part.weights)),
                    right: self.heads_of(values, part.first_key, 0),
                    output: self.heads_of(&output, part.queries.start, member * value_dim),
                    sizes: [part.queries.len(), part.seen, value_dim],
                    batch: sequences * key_heads,
                    adds: false,
                })?;
            }
        }
        Ok(output)
    }

    /// Returns the gradients of the inputs, from the `gradient` of the output.
    pub fn gradients(&self, math: &CudaMath, gradient: &CudaMatrix) -> Result<Qkv<CudaMatrix>> {
        let Self { inputs, heads, key_heads, head_dim, value_dim, scale, .. } = *self;
        assert!(gradient.rows == inputs.queries.rows && gradient.cols == heads * value_dim);
        let zeros = |like: &CudaMatrix| math.zeroed(like.rows, like.cols);
        let found = Qkv {
            queries: zeros(inputs.queries)?,
            keys: zeros(inputs.keys)?,
            values: zeros(inputs.values)?,
        };
        let batch = self.at.sequences * key_heads;
        for part in self.parts(math) {
            let part = part?;
            let QueryRange { first_key, seen, ref weights, .. } = part;
            let (first, count) = (part.queries.start, part.queries.len());
            let of_scores = math.blank(weights.rows, weights.cols)?;
            let of_keys = |matrix| self.heads_of(matrix, first_key, 0);
            for member in 0..heads / key_heads {
                let of_output = self.heads_of(gradient, first, member * value_dim);
                let of_queries = |matrix| self.heads_of(matrix, first, member * head_dim);
                let multiply = |left, right, output, sizes, adds| {
                    math.algebra.multiply(Product { left, right, output, sizes, batch, adds })
                };
                self.weigh(math, &part, member)?;
                let scores = part.each(&of_scores);
                multiply(
                    part.each(weights).transposed(),
                    of_output,
                    of_keys(&found.values),
                    [seen, count, value_dim],
                    true,
                )?;
                multiply(
                    of_output,
                    of_keys(inputs.values).transposed(),
                    scores,
                    [count, value_dim, seen],
                    false,
                )?;
                let kernel = Kernel::new("softmax_gradient", weights.rows * WARP);
                launch!(math, kernel; of_scores, weights, weights.cols, seen, scale)?;
                multiply(
                    scores,
                    of_keys(inputs.keys),
                    of_queries(&found.queries),
                    [count, seen, head_dim],
                    false,
                )?;
                multiply(
                    scores.transposed(),
                    of_queries(inputs.queries),
                    of_keys(&found.keys),
                    [seen, count, head_dim],
                    true,
                )?;
            }
        }
        Ok(found)
    }

    fn sink_count(&self) -> usize {
        self.terms.sinks.map_or(1, CudaMatrix::len)
    }

    fn parts(&self, math: &CudaMath) -> impl Iterator<Item = Result<QueryRange>> {
        let Window { sequences, first_position } = self.at;
        let count = self.inputs.queries.rows / sequences;
        let batch = sequences * self.key_heads;
        let step = (MAX_SCORES / (batch * (first_position + count))).clamp(1, MAX_QUERY_POSITIONS);
        (0..count).step_by(step).map(move |first| {
            let queries = first..count.min(first + step);
            let first_key = (first_position + first + 1).saturating_sub(self.window);
            let end = if self.is_causal { queries.end } else { count };
            let seen = first_position + end - first_key;
            // Tensor cores want their rows aligned.
            let weights = math.blank(batch * queries.len(), seen.next_multiple_of(4))?;
            Ok(QueryRange { queries, first_key, seen, weights })
        })
    }

    /// Views a matrix as one for each key head of each sequence, with a row for each position from
    /// `first` on. The columns begin `within` those of that head.
    fn heads_of<'m>(&self, matrix: &'m CudaMatrix, first: usize, within: usize) -> Operand<'m> {
        let stride = self.at.sequences * matrix.cols;
        Operand::new(matrix.buffer(), Element::F32, stride)
            .further(first * stride + within)
            .spaced(matrix.cols / self.key_heads)
    }

    /// Fills in the part's weights, for one of the query heads that share each key head.
    fn weigh(&self, math: &CudaMath, part: &QueryRange, member: usize) -> Result<()> {
        let Self { terms, key_heads, head_dim, window, scale, .. } = *self;
        let QueryRange { ref queries, first_key, seen, ref weights } = *part;
        math.algebra.multiply(Product {
            left: self.heads_of(self.inputs.queries, queries.start, member * head_dim),
            right: self.heads_of(self.inputs.keys, first_key, 0).transposed(),
            output: part.each(weights),
            sizes: [queries.len(), head_dim, seen],
            batch: self.at.sequences * key_heads,
            adds: false,
        })?;
        // Without a mask, every row counts as the one at the last position.
        let positions = if self.is_causal { queries.len() } else { 1 };
        let lead = seen - positions;
        let sharing = self.heads / key_heads;
        let pairs = self.at.sequences * key_heads;
        let first_slot = queries.start * pairs * sharing + member;
        if let Some(DistanceBias { mixes, table }) = terms.by_distance {
            launch!(
                math, Kernel::new("add_distance_bias", weights.len());
                weights, weights.cols, queries.len(), lead, scale, first_slot, pairs, sharing,
                mixes, table, table.rows, table.cols,
            )?;
        }
        launch!(
            math, Kernel::new("causal_softmax", weights.rows * WARP);
            weights, weights.cols, positions, lead, scale, first_slot, pairs, sharing,
            window, terms.sinks, self.sink_count(),
        )
    }
}

/// Some of the queries' positions, and the keys that they see.
struct QueryRange {
    queries: Range<usize>,
    first_key: usize,
    seen: usize,
    /// For each key head of each sequence, a row for each query.
    weights: CudaMatrix,
}

impl QueryRange {
    /// Views a matrix that is shaped like `weights` as one for each key head of each sequence.
    fn each<'m>(&self, matrix: &'m CudaMatrix) -> Operand<'m> {
        Operand::of(matrix).spaced(self.queries.len() * matrix.cols)
    }
}
