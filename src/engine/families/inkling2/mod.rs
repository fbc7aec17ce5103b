//! Inkling 2: attention with a learned bias for each distance, short convolutions, attention residuals
//! in place of one residual stream, and experts in every layer. Names are those of the releases.

mod attention;
pub mod gguf;
pub mod residuals;
pub mod tower;

use self::attention::RelativeAttention;
use self::residuals::Residuals;
use super::prelude::*;
use crate::engine::math::Qkv;
use crate::engine::spec::{Operand, Router, Scoring, Site};
use crate::engine::tensor::Transform;

pub const FAMILY: Family = Family {
    model_type: "inkling2_text",
    wrappers: &[Wrapper { model_type: "inkling2", ties_head: false, towers: Some(tower::convert) }],
    defaults,
    build,
    gguf: GgufPort { read: None, ..GgufPort::new(&["inkling2"], gguf::describe) },
    mlx: None,
    serving: ServingPort {
        refusal: Some(
            "vLLM reads Inkling 2 only in the layouts of its releases, and transformers has other names for its layers",
        ),
        ..ServingPort::USUAL
    },
};

pub fn defaults() -> serde_json::Value {
    json!({
        "conv_kernel_size": 4,
        "d_rel": 16,
        "eos_token_id": 200_006,
        "final_logit_softcapping": 30.0,
        "head_dim": 128,
        "log_scaling_alpha": 0.1,
        "log_scaling_n_floor": 128_000,
        "max_position_embeddings": 1 << 20,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
        "n_layers_per_attn_res_block": 6,
        "qk_l2_clip_threshold": 512f64.sqrt(),
        "rel_extent": 1024,
        "rel_l2_clip_threshold": 8.0,
        "route_scale": 8.0,
        "sliding_window_size": 1024,
        "unpadded_vocab_size": 200_058,
    })
}

/// These settings of the authors' code have to keep their released values.
const FIXED: [(&str, bool); 8] = [
    ("attn_res_normalize_values", true),
    ("final_norm_pre_affine", false),
    ("loop_share_cache", false),
    ("o_bias", false),
    ("pre_norm_pre_affine", false),
    ("q_bias", false),
    ("use_gate_bias", true),
    ("use_value_norm_no_gamma", true),
];

/// One stack has the gate's rows and the up projection's in turn. Both have a soft cap.
struct CappedExperts {
    experts: RoutedExperts,
    gate_cap: f64,
    up_cap: f64,
}

impl CappedExperts {
    fn read(config: &Config) -> Result<Self> {
        config.require("n_shared_experts", 0)?;
        config.require("scoring_func", "sigmoid")?;
        let width_key = config.spelling(&["moe_intermediate_size", "intermediate_size"]);
        let experts = RoutedExperts::read(config, "mlp", width_key)?;
        let factor = config.number(config.spelling(&["routed_scaling_factor", "route_scale"]))?;
        let router = Router { scoring: Scoring::Sigmoid, factor: factor as f32, ..experts.router };
        Ok(Self {
            experts: RoutedExperts { router, ..experts },
            gate_cap: config.number("mlp_gate_softcap")?,
            up_cap: config.number("mlp_up_softcap")?,
        })
    }

    fn project(&self, model: &mut Builder, role: Role, expert: usize, input: Value) -> Value {
        let both = 2 * self.experts.mlp.width;
        let (stack, outputs, name) = match role {
            Role::Gate => ("w13_weight", both, "gate_proj"),
            Role::Up => ("w13_weight", both, "up_proj"),
            _ => ("w2_weight", model.hidden(), "down_proj"),
        };
        let mut steps = vec![Transform::Index(expert as u64)];
        if role != Role::Down {
            let range = u64::from(role == Role::Up)..both as u64;
            steps.push(Transform::Slice { axis: 0, range, step: 2 });
        }
        let shape = [self.experts.count, outputs, input.width];
        let weight = model.weight(role, &format!("mlp.experts.{stack}"), &shape, steps);
        model.rename(weight, &format!("mlp.experts.{expert}.{name}.weight"));
        model.apply(weight, input)
    }
}

impl Block for CappedExperts {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let selection_bias = Some("mlp.gate.bias".into());
        let routing = Mixture { selection_bias, ..Mixture::new("mlp", self.experts.clone()) }
            .route(model, input);
        model.experts(routing, input, |model, expert, rows| {
            let gates = self.project(model, Role::Gate, expert, rows);
            let values = self.project(model, Role::Up, expert, rows);
            let capped = model.soft_cap(gates, Some(self.gate_cap));
            let gates = model.gate(Unary::Sigmoid, gates, capped);
            let values = model.soft_cap(values, Some(self.up_cap));
            let inner = model.multiply(gates, values);
            self.project(model, Role::Down, expert, inner)
        })
    }
}

/// Changes what a block reads of the residuals, before its norm.
pub type Adjust<'a> = &'a dyn Fn(&mut Builder, Operand, Value) -> Value;

pub struct Layers {
    sliding: RelativeAttention,
    full: RelativeAttention,
    slides: Vec<bool>,
    experts: CappedExperts,
    pub layers_per_block: usize,
}

impl Layers {
    pub fn read(config: &Config) -> Result<Self> {
        FIXED.into_iter().try_for_each(|(key, value)| config.require(key, value))?;
        let listed = config.list("local_layer_ids", |layer| Some(layer.as_u64()? as usize))?;
        let usual = |layer| listed.as_ref().map_or((layer + 1) % 6 != 0, |it| it.contains(&layer));
        let kinds = [("hybrid_sliding", true), ("hybrid", false)];
        Ok(Self {
            sliding: RelativeAttention::read_sliding(config)?,
            full: RelativeAttention::read_full(config)?,
            slides: blocks::layer_types(config, &kinds, usual)?,
            experts: CappedExperts::read(config)?,
            layers_per_block: config.size("n_layers_per_attn_res_block")?,
        })
    }

    /// Returns the inputs of the queries, the keys and the values.
    fn attention_inputs(
        &self,
        model: &mut Builder,
        layer: usize,
        residuals: &Residuals,
        adjust: Option<Adjust>,
    ) -> Qkv<Value> {
        let slides = self.slides[layer];
        let mut mixes = match layer.checked_sub(1) {
            None => vec![residuals.partial],
            Some(earlier) => {
                let name = format!("attn_res.attn_queries.{earlier}");
                residuals.read(model, (Site::Mixer, &name), if slides { 1 } else { 3 })
            }
        };
        mixes.resize(3, mixes[0]);
        let gains = slides.then(|| model.gains(Role::MixerNorm, "attn_norm", model.hidden()));
        let mut input = |operand, mix: Value, own_norm: &str| {
            let mix = adjust.map_or(mix, |adjust| adjust(model, operand, mix));
            match gains {
                Some(_) => model.rms_norm(mix, mix.width, gains, model.norms.epsilon),
                None => model.norm(Role::OperandNorm(operand), own_norm, mix),
            }
        };
        let queries = input(Operand::Query, mixes[0], "q_input_norm");
        if slides && adjust.is_none() {
            return Qkv { queries, keys: queries, values: queries };
        }
        let keys = input(Operand::Key, mixes[1], "k_input_norm");
        Qkv { queries, keys, values: input(Operand::Value, mixes[2], "v_input_norm") }
    }

    pub fn build(
        &self,
        model: &mut Builder,
        layer: usize,
        residuals: Residuals,
        adjust: Option<Adjust>,
    ) -> Residuals {
        let attention = if self.slides[layer] { &self.sliding } else { &self.full };
        let inputs = self.attention_inputs(model, layer, &residuals, adjust);
        let output = attention.build(model, inputs);
        let output = attention.smooth(model, Role::OutputTaps(Site::Mixer), "attn_sconv", output);
        let residuals = match layer.is_multiple_of(self.layers_per_block) {
            true => residuals.begin_block(model, output),
            false => residuals.add(model, output),
        };
        let name = format!("attn_res.mlp_queries.{layer}");
        let mix = residuals.read(model, (Site::FeedForward, &name), 1)[0];
        let mix = adjust.map_or(mix, |adjust| adjust(model, Operand::FeedForward, mix));
        let input = model.norm(Role::FeedForwardNorm, "mlp_norm", mix);
        let output = self.experts.build(model, input);
        let output =
            attention.smooth(model, Role::OutputTaps(Site::FeedForward), "mlp_sconv", output);
        residuals.add(model, output)
    }
}

/// Builds all that is around the layers, which `layers` builds, and returns the logits.
pub fn decoder(
    config: &Config,
    model: &mut Builder,
    layers: impl FnOnce(&mut Builder, Residuals) -> Residuals,
) -> Result<Value> {
    model.norms = blocks::plain_norms(config)?;
    model.limit_vocabulary(config.size_up_to("unpadded_vocab_size", config.size("vocab_size")?)?);
    // Past this position, full attention scales its queries, which the graph leaves out.
    model.limit_length(config.size_up_to("log_scaling_n_floor", u32::MAX as usize)?);
    let embedded = model.embed("embed");
    let partial = model.norm(Role::EmbeddingNorm, "embed_norm", embedded);
    let residuals = layers(model, Residuals { blocks: None, partial });
    let mix = residuals.read(model, (Site::Head, "attn_res.output_query"), 1)[0];
    let logits = blocks::norm_and_head(model, "norm", mix);
    Ok(model.soft_cap(logits, Some(config.number("final_logit_softcapping")?)))
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    config.require("loop_config", serde_json::Value::Null)?;
    let (layers, count) = (Layers::read(config)?, config.layer_count()?);
    decoder(config, model, |model, first| {
        model.layers(count, first, |model, layer, residuals| {
            layers.build(model, layer, residuals, None)
        })
    })
}
