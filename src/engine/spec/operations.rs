//! The operations that blocks are composed of.

use super::{Builder, Op, Role, Rope, Value, WeightId};
use crate::engine::math::{Attention, Binary, Qkv, Runs, Unary};
use crate::engine::tensor::{Function, Transform};

impl Builder<'_> {
    /// A declared weight as a value.
    pub fn load(&mut self, weight: WeightId) -> Value {
        self.push(Op::Load(weight), self.spec.weights[weight].columns())
    }

    pub fn vector(&mut self, role: Role, name: &str, width: usize) -> Value {
        let weight = self.weight(role, name, &[width], Vec::new());
        self.load(weight)
    }

    pub fn linear(&mut self, role: Role, module: &str, input: Value, outputs: usize) -> Value {
        let shape = [outputs, input.width];
        let weight = self.weight(role, &format!("{module}.weight"), &shape, Vec::new());
        self.apply(weight, input)
    }

    /// Adds a declared weight, which is the bias of the layer that has its role.
    pub fn add_bias(&mut self, weight: WeightId, input: Value) -> Value {
        self.spec.weights[weight].is_bias = true;
        let bias = self.load(weight);
        self.add(input, bias)
    }

    /// A linear layer that may have a bias.
    pub fn affine(
        &mut self,
        role: Role,
        module: &str,
        input: Value,
        outputs: usize,
        has_bias: bool,
    ) -> Value {
        let output = self.linear(role, module, input, outputs);
        if !has_bias {
            return output;
        }
        let bias = self.weight(role, &format!("{module}.bias"), &[outputs], Vec::new());
        self.add_bias(bias, output)
    }

    pub fn gains(&mut self, role: Role, module: &str, width: usize) -> Value {
        let steps =
            Vec::from_iter(self.norms.adds_one.then_some(Transform::Map(Function::Add(1.0))));
        let weight = self.weight(role, &format!("{module}.weight"), &[width], steps);
        self.load(weight)
    }

    /// Of each run of columns.
    pub fn rms_norm(
        &mut self,
        input: Value,
        run: usize,
        gains: Option<Value>,
        epsilon: f32,
    ) -> Value {
        self.push(Op::RmsNorm { input, run, gains, epsilon }, input.width)
    }

    /// The family's usual norm, of each run of columns. All runs have the same gains.
    pub fn norm_runs(&mut self, role: Role, module: &str, input: Value, run: usize) -> Value {
        let gains = self.gains(role, module, run);
        self.rms_norm(input, run, Some(gains), self.norms.epsilon)
    }

    pub fn norm(&mut self, role: Role, module: &str, input: Value) -> Value {
        self.norm_runs(role, module, input, input.width)
    }

    fn elementwise(
        &mut self,
        input: Value,
        function: Unary,
        other: Option<(Binary, Value)>,
    ) -> Value {
        self.push(Op::Elementwise { input, function, other }, input.width)
    }

    pub fn map(&mut self, input: Value, function: Unary) -> Value {
        self.elementwise(input, function, None)
    }

    pub fn scale(&mut self, input: Value, factor: f64) -> Value {
        if factor == 1.0 { input } else { self.map(input, Unary::Scale(factor as f32)) }
    }

    pub fn add(&mut self, input: Value, term: Value) -> Value {
        self.elementwise(input, Unary::Identity, Some((Binary::Add, term)))
    }

    /// `function(gates) * values`.
    pub fn gate(&mut self, function: Unary, gates: Value, values: Value) -> Value {
        self.elementwise(gates, function, Some((Binary::Multiply, values)))
    }

    /// `cap * tanh(input / cap)`, if there is a cap.
    pub fn soft_cap(&mut self, input: Value, cap: Option<f64>) -> Value {
        let Some(cap) = cap else { return input };
        let relative = self.scale(input, cap.recip());
        let bounded = self.map(relative, Unary::Tanh);
        self.scale(bounded, cap)
    }

    pub fn rearrange(&mut self, input: Value, runs: Runs) -> Value {
        self.push(Op::Rearrange { input, runs }, runs.width_after(input.width))
    }

    /// Cuts each run of columns into parts of these widths. A run is as wide as they are together.
    pub fn split<const N: usize>(&mut self, input: Value, widths: [usize; N]) -> [Value; N] {
        let run = widths.iter().sum();
        let mut end = 0;
        widths.map(|count| {
            end += count;
            self.rearrange(input, Runs::Slice { run, first: end - count, count })
        })
    }

    pub fn rope(&mut self, input: Value, head_dim: usize, rope: &Rope) -> Value {
        let ropes = &mut self.spec.ropes;
        let table = ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            ropes.push(rope.clone());
            ropes.len() - 1
        });
        self.push(Op::Rope { input, head_dim, table }, input.width)
    }

    pub fn attend(
        &mut self,
        inputs: Qkv<Value>,
        sinks: Option<Value>,
        attention: Attention,
    ) -> Value {
        let width = inputs.values.width * (inputs.queries.width / inputs.keys.width);
        self.push(Op::Attend { inputs, sinks, attention }, width)
    }
}
