//! The operations that blocks are composed of.

use super::{Builder, Ngrams, Op, Role, Rope, Value, WeightId};
use crate::engine::math::{AttentionSettings, Binary, Qkv, Runs, ScoreTerms, Unary};
use crate::engine::tensor::{Function, Transform};

impl Builder<'_> {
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

    pub fn bias(&mut self, role: Role, module: &str, input: Value) -> Value {
        let bias = self.weight(role, &format!("{module}.bias"), &[input.width], Vec::new());
        self.add_bias(bias, input)
    }

    /// Adds a linear layer that is one part of a fused matrix. The fused rows form `runs` groups,
    /// such as heads, and each group is cut into parts of these `heights`.
    pub fn linear_part(
        &mut self,
        role: Role,
        module: &str,
        input: Value,
        (runs, heights): (usize, &[usize]),
        part: usize,
    ) -> Value {
        let run: usize = heights.iter().sum();
        let first = heights[..part].iter().sum::<usize>() as u64;
        let [count, height, width] = [runs, heights[part], input.width].map(|size| size as u64);
        let steps = vec![
            Transform::Reshape(vec![count, run as u64, width]),
            Transform::Slice { axis: 1, range: first..first + height, step: 1 },
            Transform::Reshape(vec![count * height, width]),
        ];
        let weight =
            self.weight(role, &format!("{module}.weight"), &[runs * run, input.width], steps);
        self.apply(weight, input)
    }

    pub fn affine(
        &mut self,
        role: Role,
        module: &str,
        input: Value,
        outputs: usize,
        has_bias: bool,
    ) -> Value {
        let output = self.linear(role, module, input, outputs);
        if has_bias { self.bias(role, module, output) } else { output }
    }

    pub fn declare_gains(&mut self, role: Role, module: &str, width: usize) -> WeightId {
        let steps =
            Vec::from_iter(self.norms.adds_one.then_some(Transform::Map(Function::Add(1.0))));
        self.weight(role, &format!("{module}.weight"), &[width], steps)
    }

    pub fn gains(&mut self, role: Role, module: &str, width: usize) -> Value {
        let weight = self.declare_gains(role, module, width);
        self.load(weight)
    }

    /// Normalizes each group of `run` adjacent columns by itself.
    pub fn rms_norm(
        &mut self,
        input: Value,
        run: usize,
        gains: Option<Value>,
        epsilon: f32,
    ) -> Value {
        self.push(Op::RmsNorm { input, run, gains, epsilon }, input.width)
    }

    /// Applies the family's usual norm to each group of `run` columns. All groups share the gains.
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

    pub fn multiply(&mut self, input: Value, factor: Value) -> Value {
        self.gate(Unary::Identity, input, factor)
    }

    /// Computes `function(gates) * values`.
    pub fn gate(&mut self, function: Unary, gates: Value, values: Value) -> Value {
        self.elementwise(gates, function, Some((Binary::Multiply, values)))
    }

    /// Computes `cap * tanh(input / cap)`, if there is a cap.
    pub fn soft_cap(&mut self, input: Value, cap: Option<f64>) -> Value {
        let Some(cap) = cap else { return input };
        let relative = self.scale(input, cap.recip());
        let bounded = self.map(relative, Unary::Tanh);
        self.scale(bounded, cap)
    }

    pub fn softmax(&mut self, input: Value, run: usize) -> Value {
        self.push(Op::Softmax { input, run }, input.width)
    }

    /// Applies the functions one after the other.
    pub fn chain(&mut self, input: Value, functions: impl IntoIterator<Item = Unary>) -> Value {
        functions.into_iter().fold(input, |value, function| self.map(value, function))
    }

    /// Adds up the columns of each run.
    pub fn totals(&mut self, input: Value, run: usize) -> Value {
        self.rearrange(input, Runs::Sum { run: 1, times: run })
    }

    /// Adds up streams that lie side by side, each times its column of `weights`.
    pub fn weighted_sum(&mut self, streams: Value, weights: Value) -> Value {
        let weighted = self.multiply(streams, weights);
        let times = weights.width;
        self.rearrange(weighted, Runs::Sum { run: streams.width / times, times })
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

    pub fn join(&mut self, parts: [Value; 2], runs: usize) -> Value {
        self.push(Op::Join { parts, runs }, parts[0].width + parts[1].width)
    }

    /// Puts `times` copies of each row side by side.
    pub fn tile(&mut self, input: Value, times: usize) -> Value {
        self.rearrange(input, Runs::Repeat { run: input.width, times })
    }

    /// Looks up rows of the declared `parts`: one for each token, or with `ngrams` for each head.
    pub fn read_rows(
        &mut self,
        parts: Vec<WeightId>,
        ngrams: Option<Ngrams>,
        width: usize,
    ) -> Value {
        self.push(Op::ReadRows { parts, ngrams }, width)
    }

    /// Applies a causal depthwise `Conv1d`, without its bias.
    pub fn convolve(
        &mut self,
        role: Role,
        module: &str,
        input: Value,
        taps: usize,
        dilation: usize,
    ) -> Value {
        let matrix = Transform::Reshape(vec![input.width as u64, taps as u64]);
        let weight =
            self.weight(role, &format!("{module}.weight"), &[input.width, 1, taps], vec![matrix]);
        self.convolve_with(weight, input, dilation)
    }

    /// The declared weight has a row of taps for each of the input's columns.
    pub fn convolve_with(&mut self, weight: WeightId, input: Value, dilation: usize) -> Value {
        let taps = self.load(weight);
        self.push(Op::Convolve { input, taps, dilation }, input.width)
    }

    pub fn delay(&mut self, input: Value, positions: usize) -> Value {
        if positions == 0 { input } else { self.push(Op::Delay { input, positions }, input.width) }
    }

    pub fn scan(
        &mut self,
        inputs: Qkv<Value>,
        key_dim: usize,
        decays: Value,
        rates: Option<Value>,
    ) -> Value {
        self.push(Op::Scan { inputs, decays, rates, key_dim }, inputs.values.width)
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
        terms: ScoreTerms<Value>,
        attention: AttentionSettings,
    ) -> Value {
        let width = inputs.values.width * (inputs.queries.width / inputs.keys.width);
        self.push(Op::Attend { inputs, terms, attention }, width)
    }
}
