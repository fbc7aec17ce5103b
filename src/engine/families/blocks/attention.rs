//! Multi-head and grouped-query attention.

use super::Block;
use crate::engine::base::error::Result;
use crate::engine::math::{self, Qkv, Unary};
use crate::engine::spec::{Builder, Config, Role, Rope, Value};

#[derive(Clone)]
pub struct Attention {
    pub names: Names,
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// This is `None` in a layer without position embeddings (NoPE).
    pub rope: Option<Rope>,
    pub sliding_window: Option<usize>,
    pub bias: Bias,
    pub qk_norm: QkNorm,
    pub gate: Gate,
    /// Whether one matrix, `qkv_proj`, makes the queries, the keys and the values.
    pub is_fused: bool,
}

#[derive(Clone, Copy)]
pub struct Names {
    pub module: &'static str,
    pub output: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
}

/// Which projections have a bias.
#[derive(Clone, Copy, PartialEq)]
pub enum Bias {
    None,
    /// Every projection but the output has a bias.
    Inputs,
    All,
    /// A projection has a bias if the checkpoint stores one.
    AsStored,
}

/// The RMSNorm of the queries and the keys.
#[derive(Clone, Copy)]
pub enum QkNorm {
    None,
    EachHead,
    /// One norm spans all heads.
    Whole,
    /// Each head is normalized by itself, without gains.
    Weightless,
}

/// Says which matrix makes the gates, whose sigmoid multiplies the output of attention.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    None,
    /// `q_proj` has each head's query, and then its gate.
    InQuery,
    /// The gates come from `gate_proj`.
    Separate,
}

impl Bias {
    pub fn if_set(config: &Config, key: &str, bias: Self) -> Result<Self> {
        Ok(if config.flag(key)? { bias } else { Self::None })
    }

    pub(super) fn project(
        self,
        model: &mut Builder,
        role: Role,
        module: &str,
        input: Value,
        outputs: usize,
    ) -> Value {
        let has_bias = match self {
            Self::None => false,
            Self::Inputs => role != Role::AttentionOutput,
            Self::All => true,
            Self::AsStored => model.stored_shape(&format!("{module}.bias")).is_some(),
        };
        model.affine(role, module, input, outputs, has_bias)
    }
}

impl Attention {
    /// Reads attention as Llama has it, but without position embeddings.
    pub fn read_without_rope(config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        let config = config
            .with_default("num_key_value_heads", heads)
            .with_default("head_dim", config.size("hidden_size")? / heads);
        let head_dim = config.head_size("head_dim")?;
        Ok(Self {
            names: Names {
                module: "self_attn",
                output: "o_proj",
                query_norm: "q_norm",
                key_norm: "k_norm",
            },
            heads,
            key_heads: config.divisor_of("num_key_value_heads", heads)?,
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            rope: None,
            sliding_window: None,
            bias: Bias::None,
            qk_norm: QkNorm::None,
            gate: Gate::None,
            is_fused: false,
        })
    }

    pub fn read(config: &Config) -> Result<Self> {
        let attention = Self::read_without_rope(config)?;
        Ok(Self {
            rope: Some(Rope::read(&config.rope_settings(), attention.head_dim)?),
            ..attention
        })
    }

    /// Also accepts a `partial_rotary_factor`, with which RoPE rotates only a part of each head.
    pub fn read_partial(config: &Config) -> Result<Self> {
        let attention = Self::read_without_rope(config)?;
        let rope = Rope::read_partial(&config.rope_settings(), attention.head_dim)?;
        Ok(Self { rope: Some(rope), ..attention })
    }

    pub fn with_window(&self, sliding_window: Option<usize>) -> Self {
        Self { sliding_window, ..self.clone() }
    }

    pub fn project(
        &self,
        model: &mut Builder,
        role: Role,
        name: &str,
        input: Value,
        outputs: usize,
    ) -> Value {
        self.bias.project(model, role, &format!("{}.{name}", self.names.module), input, outputs)
    }

    pub fn norm_and_rope(&self, model: &mut Builder, role: Role, heads: Value) -> Value {
        let name =
            if role == Role::QueryNorm { self.names.query_norm } else { self.names.key_norm };
        let module = format!("{}.{name}", self.names.module);
        let heads = match self.qk_norm {
            QkNorm::None => heads,
            QkNorm::EachHead => model.norm_runs(role, &module, heads, self.head_dim),
            QkNorm::Whole => model.norm(role, &module, heads),
            QkNorm::Weightless => model.rms_norm(heads, self.head_dim, None, model.norms.epsilon),
        };
        self.rope.iter().fold(heads, |heads, rope| model.rope(heads, self.head_dim, rope))
    }

    pub fn attend(&self, model: &mut Builder, inputs: Qkv<Value>, sinks: Option<Value>) -> Value {
        let Self { head_dim, scale, sliding_window, .. } = *self;
        let settings =
            math::AttentionSettings { head_dim, scale, sliding_window, weight_format: None };
        model.attend(inputs, math::ScoreTerms { sinks, by_distance: None }, settings)
    }

    pub fn output(&self, model: &mut Builder, attended: Value) -> Value {
        self.project(model, Role::AttentionOutput, self.names.output, attended, model.hidden())
    }

    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_dim
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Returns the queries, keys and values, ready to attend, and the gates if there are any.
    pub fn inputs(&self, model: &mut Builder, input: Value) -> (Qkv<Value>, Option<Value>) {
        let query_width = self.query_width() * if self.gate == Gate::InQuery { 2 } else { 1 };
        let widths = [query_width, self.key_width(), self.key_width()];
        let [queries, keys, values] = if self.is_fused {
            let all =
                self.project(model, Role::QueryKeyValue, "qkv_proj", input, widths.iter().sum());
            model.split(all, widths)
        } else {
            [
                self.project(model, Role::Query, "q_proj", input, query_width),
                self.project(model, Role::Key, "k_proj", input, self.key_width()),
                self.project(model, Role::Value, "v_proj", input, self.key_width()),
            ]
        };
        let (queries, gates) = match self.gate {
            Gate::None => (queries, None),
            Gate::InQuery => {
                let [queries, gates] = model.split(queries, [self.head_dim; 2]);
                (queries, Some(gates))
            }
            Gate::Separate => {
                let module = format!("{}.gate_proj", self.names.module);
                (queries, Some(model.linear(Role::AttentionGate, &module, input, query_width)))
            }
        };
        let queries = self.norm_and_rope(model, Role::QueryNorm, queries);
        (Qkv { queries, keys: self.norm_and_rope(model, Role::KeyNorm, keys), values }, gates)
    }
}

impl Block for Attention {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let (inputs, gates) = self.inputs(model, input);
        let attended = self.attend(model, inputs, None);
        let gated = gates.map_or(attended, |gates| model.gate(Unary::Sigmoid, gates, attended));
        self.output(model, gated)
    }
}
