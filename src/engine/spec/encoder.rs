//! What an encoder has that a language model lacks: learned positions, LayerNorm, and no head for tokens.

use std::ops::Range;

use super::{Builder, Lookup, ModelSpec, Op, Purpose, Role, Value};
use crate::engine::math::Runs;
use crate::engine::tensor::Transform;

impl ModelSpec {
    /// Whether the head is an encoder's classifier, which reads the first token's state.
    pub fn classifies(&self) -> bool {
        self.weights[self.head_weight()].role == Role::Classifier
    }

    /// Returns 0 for a model that has no such table.
    pub fn rows_of(&self, table: Lookup) -> usize {
        let weight = self.weights.iter().find(|weight| weight.role == table.role());
        weight.map_or(0, |weight| weight.shape[0] as usize)
    }
}

impl Builder<'_> {
    /// This has to come first. The names begin with `stem` only if the model was saved with a head.
    pub fn begin_encoder(&mut self, stem: &str, layers: &'static str) {
        let has_stem = self.tensors.keys().any(|name| name.starts_with(stem));
        self.layout.stem = if has_stem { stem.into() } else { String::new() };
        self.prefix.clone_from(&self.layout.stem);
        self.layers_module = layers;
        self.spec.is_bidirectional = true;
        self.spec.ties_head = false;
    }

    /// Ends the body with the tokens' `states`. Any later steps are the head, and give whole names.
    pub fn end_encoder(&mut self, states: Value) {
        self.prefix.clear();
        self.spec.head_input = states;
    }

    /// Allows all tensors whose whole names begin with `start`, which the model never reads.
    pub fn ignore_all(&mut self, start: &str) {
        for &name in self.tensors.keys().filter(|name| name.starts_with(start)) {
            self.spec.purposes.insert(name.to_owned(), Purpose::Unused);
        }
    }

    /// Looks each token up in a table whose last `rows` are the ones in use.
    pub fn look_up(&mut self, by: Lookup, module: &str, rows: Range<usize>) -> Value {
        let used = Transform::rows(rows.start as u64..rows.end as u64);
        let steps = Vec::from_iter((rows.start > 0).then_some(used));
        let shape = [rows.end, self.hidden()];
        let table = self.weight(by.role(), &format!("{module}.weight"), &shape, steps);
        self.push(Op::LookUp { table, by }, self.hidden())
    }

    /// LayerNorm is RMSNorm of what the mean leaves, with a bias.
    pub fn layer_norm(&mut self, role: Role, module: &str, input: Value) -> Value {
        // Checkpoints that come from TensorFlow keep its names.
        let is_old = self.stored_shape(&format!("{module}.gamma")).is_some();
        let [gains, bias] = if is_old { ["gamma", "beta"] } else { ["weight", "bias"] };
        let sum = self.rearrange(input, Runs::Sum { run: 1, times: input.width });
        let negated_mean = self.scale(sum, -(input.width as f64).recip());
        let centred = self.add(input, negated_mean);
        let gains = self.vector(role, &format!("{module}.{gains}"), input.width);
        let normalized = self.rms_norm(centred, input.width, Some(gains), self.norms.epsilon);
        let bias = self.weight(role, &format!("{module}.{bias}"), &[input.width], Vec::new());
        self.add_bias(bias, normalized)
    }
}
