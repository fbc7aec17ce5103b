//! Attention residuals. The layers' outputs are summed in blocks, and whatever reads them takes a
//! softmax mix of the finished blocks and the current one.

use crate::engine::math::Runs;
use crate::engine::spec::{Builder, Role, Site, StreamsPart, Value};
use crate::engine::tensor::Transform;

/// This norm does not follow the configuration.
const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct Residuals {
    /// The finished blocks lie side by side, each normalized.
    pub blocks: Option<Value>,
    /// This is the sum of the current block so far.
    pub partial: Value,
}

impl Residuals {
    /// Returns all blocks side by side, each normalized.
    pub fn sources(&self, model: &mut Builder) -> Value {
        let latest = model.rms_norm(self.partial, self.partial.width, None, EPSILON);
        self.blocks.map_or(latest, |blocks| model.join([blocks, latest], 1))
    }

    pub fn begin_block(&self, model: &mut Builder, first_output: Value) -> Self {
        Self { blocks: Some(self.sources(model)), partial: first_output }
    }

    pub fn add(self, model: &mut Builder, output: Value) -> Self {
        Self { partial: model.add(output, self.partial), ..self }
    }

    /// Returns a mix for each of the `count` queries in a tensor, whose name is relative to the stem.
    pub fn read(
        &self,
        model: &mut Builder,
        (site, name): (Site, &str),
        count: usize,
    ) -> Vec<Value> {
        let hidden = model.hidden();
        let shape = if count == 1 { vec![hidden] } else { vec![count, hidden] };
        let flat = vec![Transform::Reshape(vec![(count * hidden) as u64])];
        let role = Role::Streams(site, StreamsPart::Query);
        let weight = model.under(&model.stem(), |model| model.weight(role, name, &shape, flat));
        let (queries, sources) = (model.load(weight), self.sources(model));
        let of_query = |number| {
            let own = Runs::Slice { run: queries.width, first: number * hidden, count: hidden };
            let query = model.rearrange(queries, own);
            mix(model, sources, query)
        };
        (0..count).map(of_query).collect()
    }
}

/// Attends to each token's own `sources` with a query that is the same for all tokens.
pub fn mix(model: &mut Builder, sources: Value, query: Value) -> Value {
    let query = model.scale(query, (query.width as f64).sqrt().recip());
    let queries = model.tile(query, sources.width / query.width);
    let products = model.multiply(sources, queries);
    let scores = model.totals(products, query.width);
    let shares = model.softmax(scores, scores.width);
    model.weighted_sum(sources, shares)
}
