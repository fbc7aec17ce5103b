//! gpt-oss: attention sinks, biases throughout, and experts with a clamped SwiGLU.

use super::blocks::Gating;
use super::prelude::*;
use crate::engine::tensor::Transform;

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort { read: Some(read_gguf), ..GgufPort::new(&["gpt-oss"], describe_gguf) },
    mlx: Some(MlxPort {
        head: Head::Separate,
        windows: Windows::Alternating,
        attention_bias: Some(true),
        activations: &[],
        expert_count: "num_local_experts",
        stack: "experts",
        describe: describe_mlx,
        ..MlxPort::new("gpt_oss")
    }),
    serving: ServingPort {
        experts: ExpertLayout::Interleaved,
        adapters: AdapterPort {
            interleaves_gate_and_up: true,
            has_transposed_experts: true,
            ..AdapterPort::USUAL
        },
        ..ServingPort::USUAL
    },
};

fn defaults() -> serde_json::Value {
    json!({
        "attention_bias": true,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    })
}

/// The stacks are `[experts, inputs, outputs]`, and the gate's outputs alternate with the up
/// projection's.
struct ClampedExperts {
    experts: RoutedExperts,
}

impl ClampedExperts {
    fn project(&self, model: &mut Builder, role: Role, expert: usize, input: Value) -> Value {
        let (stack, outputs, name) = match role {
            Role::Down => (&self.experts.stacks[1], model.hidden(), "down_proj"),
            Role::Gate => (&self.experts.stacks[0], 2 * self.experts.mlp.width, "gate_proj"),
            _ => (&self.experts.stacks[0], 2 * self.experts.mlp.width, "up_proj"),
        };
        let range = u64::from(role == Role::Up)..outputs as u64;
        let every_other =
            (role != Role::Down).then_some(Transform::Slice { axis: 0, range, step: 2 });
        let index = Transform::Index(expert as u64);
        let count = self.experts.count;
        let steps = [index.clone(), Transform::Transpose].into_iter().chain(every_other.clone());
        let weight = model.weight(role, stack, &[count, input.width, outputs], steps.collect());
        let steps = [index].into_iter().chain(every_other);
        let bias = model.weight(role, &format!("{stack}_bias"), &[count, outputs], steps.collect());
        model.rename(weight, &format!("mlp.experts.{expert}.{name}.weight"));
        model.rename(bias, &format!("mlp.experts.{expert}.{name}.bias"));
        let output = model.apply(weight, input);
        model.add_bias(bias, output)
    }

    fn expert(&self, model: &mut Builder, expert: usize, input: Value) -> Value {
        let gates = self.project(model, Role::Gate, expert, input);
        let values = self.project(model, Role::Up, expert, input);
        let inner = self.experts.mlp.gate(model, gates, values);
        self.project(model, Role::Down, expert, inner)
    }
}

impl Block for ClampedExperts {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let logits = model.affine(Role::Router, "mlp.router", input, self.experts.count, true);
        model.experts(self.experts.routing(logits), input, |model, expert, rows| {
            self.expert(model, expert, rows)
        })
    }
}

fn with_usual_rope(config: &Config) -> Config {
    let usual = json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
    if config.has("rope_parameters") {
        config.clone()
    } else {
        config.with("rope_parameters", usual)
    }
}

fn attention(config: &Config) -> Result<Attention> {
    let config = &with_usual_rope(config);
    Ok(Attention {
        bias: Bias::if_set(config, "attention_bias", Bias::All)?,
        ..Attention::read(config)?
    })
}

fn sliding_layers(config: &Config) -> Result<Vec<bool>> {
    blocks::sliding_layers(config, |layer| layer.is_multiple_of(2))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    let attention = attention(config)?;
    let window = config.positions("sliding_window")?;
    let slides = sliding_layers(config)?;
    let mut experts = RoutedExperts::read(config, "mlp", "intermediate_size")?;
    experts.mlp.gating = Gating::read_shifted(config)?;
    let experts = ClampedExperts { experts };
    blocks::decoder(config, model, |model, layer, stream| {
        let attention = attention.with_window(window.filter(|_| slides[layer]));
        let mixer = |model: &mut Builder, input| {
            let (inputs, _) = attention.inputs(model, input);
            let sinks = model.vector(Role::Sinks, "self_attn.sinks", attention.heads);
            let attended = attention.attend(model, inputs, Some(sinks));
            attention.output(model, attended)
        };
        blocks::llama_layer(model, &mixer, &experts, stream)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    GgufSpec::ensure(config.flag("attention_bias")?, "attention_bias")?;
    GgufSpec::assume(config, "swiglu_alpha", 1.702)?;
    GgufSpec::assume(config, "swiglu_limit", 7.0)?;
    let attention = attention(config)?;
    let experts = RoutedExperts::read(config, "mlp", "intermediate_size")?;
    spec.needs_head = true;
    spec.names.push((Role::FeedForwardNorm, "post_attention_norm"));
    spec.size("feed_forward_length", experts.mlp.width);
    gguf::describe_experts(&experts, spec)?;
    gguf::describe_attention(config, &attention, spec)?;
    gguf::describe_window(config, &sliding_layers(config)?, Some(2), spec)?;
    if let Some(Rope { scaling: Scaling::Yarn { truncates: false, .. }, .. }) = attention.rope {
        spec.set("rope.scaling.yarn_truncate", false);
        spec.warn_of_difference(
            "llama.cpp rounds the ends of YaRN's ramp to whole pairs although `truncate` is false, and no GGUF \
             file can prevent that; model_quality does not include the difference, which grows with the context",
        );
    }
    let settings = with_usual_rope(config).rope_settings().with("truncate", true);
    gguf::describe_rope(&settings, &attention, spec)
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    Ok(json!({"rope_parameters": header.rope_with(json!({"truncate": false}))}))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    settings.assume("swiglu_alpha", 1.702)?;
    settings.assume("swiglu_limit", 7.0)
}
