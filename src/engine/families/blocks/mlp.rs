//! The dense feed-forward network.

use super::{Bias, Block};
use crate::engine::base::error::Result;
use crate::engine::math::Unary;
use crate::engine::spec::{Builder, Config, Role, Value};

#[derive(Clone)]
pub struct Mlp {
    pub module: String,
    pub width: usize,
    pub activation: Unary,
    pub gating: Gating,
    pub projections: Projections,
    pub bias: Bias,
    /// Whether this is the shared expert, which every token passes.
    pub is_shared: bool,
}

/// Says how the gate's and the up projection's outputs are combined.
#[derive(Clone, Copy)]
pub enum Gating {
    Plain,
    /// The gates are cut off above `limit`, and the values on both sides.
    Clamped {
        limit: f32,
    },
    /// After that clamping, gpt-oss's form is `gates * sigmoid(alpha * gates) * (values + 1)`.
    Shifted {
        limit: f32,
        alpha: f32,
    },
}

impl Gating {
    pub fn read_shifted(config: &Config) -> Result<Self> {
        Ok(Self::Shifted {
            limit: config.number("swiglu_limit")? as f32,
            alpha: config.number("swiglu_alpha")? as f32,
        })
    }
}

/// The names of the matrices.
#[derive(Clone, Copy)]
pub enum Projections {
    Gated {
        gate: &'static str,
        up: &'static str,
        down: &'static str,
    },
    /// One matrix has the gate's rows, and then the up projection's.
    Fused {
        gate_up: &'static str,
        down: &'static str,
    },
    Ungated {
        up: &'static str,
        down: &'static str,
    },
}

impl Projections {
    pub const LLAMA: Self = Self::Gated { gate: "gate_proj", up: "up_proj", down: "down_proj" };
    pub const NUMBERED: Self = Self::Gated { gate: "w1", up: "w3", down: "w2" };
}

pub fn activation(config: &Config, key: &str) -> Result<Unary> {
    let known = [
        ("silu", Unary::Silu),
        ("swish", Unary::Silu),
        ("gelu_pytorch_tanh", Unary::Gelu),
        ("gelu_new", Unary::Gelu),
        ("relu2", Unary::ReluSquared),
    ];
    config.with_default(key, "silu").choice(key, &known)
}

impl Mlp {
    pub fn new(module: &str, width: usize, activation: Unary) -> Self {
        Self {
            module: module.into(),
            width,
            activation,
            gating: Gating::Plain,
            projections: Projections::LLAMA,
            bias: Bias::None,
            is_shared: false,
        }
    }

    pub fn shared(module: &str, width: usize, activation: Unary) -> Self {
        Self { is_shared: true, ..Self::new(module, width, activation) }
    }

    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self::new("mlp", config.size("intermediate_size")?, activation(config, "hidden_act")?))
    }

    /// Returns the down projection's input.
    pub fn gate(&self, model: &mut Builder, gates: Value, values: Value) -> Value {
        let clamp_values = |model: &mut Builder, limit: f32| {
            let values = model.map(values, Unary::AtMost(limit));
            model.map(values, Unary::AtLeast(-limit))
        };
        match self.gating {
            Gating::Plain => model.gate(self.activation, gates, values),
            Gating::Clamped { limit } => {
                let gates = model.map(gates, Unary::AtMost(limit));
                let values = clamp_values(model, limit);
                model.gate(self.activation, gates, values)
            }
            Gating::Shifted { limit, alpha } => {
                let gates = model.map(gates, Unary::AtMost(limit));
                let steep = model.map(gates, Unary::Scale(alpha));
                let gates = model.gate(Unary::Sigmoid, steep, gates);
                let values = clamp_values(model, limit);
                model.gate(Unary::Shift(1.0), values, gates)
            }
        }
    }

    fn project(
        &self,
        model: &mut Builder,
        role: Role,
        name: &str,
        input: Value,
        outputs: usize,
    ) -> Value {
        self.bias.project(model, role, &format!("{}.{name}", self.module), input, outputs)
    }
}

impl Block for Mlp {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let [gate_role, up_role, down_role] = if self.is_shared {
            [Role::SharedGate, Role::SharedUp, Role::SharedDown]
        } else {
            [Role::Gate, Role::Up, Role::Down]
        };
        let (inner, down) = match self.projections {
            Projections::Gated { gate, up, down } => {
                let gates = self.project(model, gate_role, gate, input, self.width);
                let values = self.project(model, up_role, up, input, self.width);
                (self.gate(model, gates, values), down)
            }
            Projections::Fused { gate_up, down } => {
                let module = format!("{}.{gate_up}", self.module);
                let halves = (1, &[self.width; 2][..]);
                let gates = model.linear_part(gate_role, &module, input, halves, 0);
                let values = model.linear_part(up_role, &module, input, halves, 1);
                (self.gate(model, gates, values), down)
            }
            Projections::Ungated { up, down } => {
                let values = self.project(model, up_role, up, input, self.width);
                (model.map(values, self.activation), down)
            }
        };
        self.project(model, down_role, down, inner, input.width)
    }
}
