//! Qwen3.5 to Qwen3.8: a gated delta net in three layers of four, and gated attention in the rest.

use super::blocks::{DeltaNet, DraftNames, Gate};
use super::prelude::*;
use super::{qwen3_moe, qwen3_vl};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    wrappers: &[Wrapper {
        model_type: "qwen3_5",
        ties_head: false,
        towers: Some(qwen3_vl::tower::convert),
    }],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(gguf::read_delta_net),
        draft: Some(draft_port(build_draft)),
        ..GgufPort::new(&["qwen35"], describe_gguf)
    },
    mlx: Some(MLX),
    serving: ServingPort::USUAL,
};

pub const MLX: MlxPort = MlxPort {
    is_wrapped: true,
    stem: "language_model.model.",
    has_whole_gains: true,
    describe: describe_mlx,
    ..MlxPort::new("qwen3_5")
};

pub const fn draft_port(build: fn(&Config, &mut Builder) -> Result<Value>) -> DraftPort {
    DraftPort { describe: describe_draft, ..DraftPort::new(build) }
}

/// The related families share these defaults.
pub fn defaults() -> serde_json::Value {
    json!({
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": true,
    })
}

pub struct Mixers {
    pub attention: Attention,
    pub delta_net: DeltaNet,
    /// Each layer has attention if its entry is true, and else the delta net.
    pub attends: Vec<bool>,
}

impl Mixers {
    pub fn read(config: &Config) -> Result<Self> {
        config.require("attn_output_gate", true)?;
        let interval = config.size("full_attention_interval")?;
        let kinds =
            [("linear_attention", false), ("full_attention", true), ("indexed_attention", true)];
        Ok(Self {
            attention: Attention {
                bias: Bias::if_set(config, "attention_bias", Bias::All)?,
                qk_norm: QkNorm::EachHead,
                gate: Gate::InQuery,
                ..Attention::read_partial(config)?
            },
            delta_net: DeltaNet::read(config)?,
            attends: blocks::layer_types(config, &kinds, |layer| (layer + 1) % interval == 0)?,
        })
    }

    pub fn of_layer(&self, layer: usize) -> &dyn Block {
        if self.attends[layer] { &self.attention } else { &self.delta_net }
    }

    /// `feed_forward` returns the network of the layer with that number.
    pub fn build_model<'a>(
        &self,
        config: &Config,
        model: &mut Builder,
        feed_forward: impl Fn(usize) -> &'a dyn Block,
    ) -> Result<Value> {
        if !config.is_usual("output_gate_type", "swish") {
            config.require("output_gate_type", "silu")?;
        }
        model.norms = Norms { adds_one: true, ..blocks::plain_norms(config)? };
        blocks::decoder(config, model, |model, layer, stream| {
            blocks::llama_layer(model, self.of_layer(layer), feed_forward(layer), stream)
        })
    }

    /// The draft layer always has attention.
    pub fn build_draft(
        &self,
        config: &Config,
        model: &mut Builder,
        feed_forward: &dyn Block,
    ) -> Result<Value> {
        model.norms = Norms { adds_one: true, ..blocks::plain_norms(config)? };
        Ok(DraftNames::QWEN.build(model, ("mtp.", self.attends.len()), |model, stream| {
            blocks::llama_layer(model, &self.attention, feed_forward, stream)
        }))
    }

    pub fn describe(&self, config: &Config, spec: &mut GgufSpec) -> Result<()> {
        GgufSpec::assume(config, "attention_bias", false)?;
        // Older builds of llama.cpp read only the interval.
        let interval = self.attends.iter().take_while(|&&attends| !attends).count() + 1;
        let is_periodic =
            (1..).zip(&self.attends).all(|(layer, &attends)| attends == (layer % interval == 0));
        GgufSpec::ensure(is_periodic, "layer_types")?;
        spec.size("full_attention_interval", interval);
        let is_recurrent = Vec::from_iter(self.attends.iter().map(|attends| !attends));
        spec.set("attention.recurrent_layers", is_recurrent);
        spec.names.push((Role::FeedForwardNorm, "post_attention_norm"));
        let settings = config.rope_settings();
        gguf::describe_attention(config, &self.attention, spec)?;
        gguf::describe_partial_rope(&settings, &self.attention, spec)?;
        gguf::describe_delta_net(&self.delta_net, spec)?;
        // Qwen3-Next sees no images, and llama.cpp takes its heads as they are stored.
        if self.delta_net.is_fused {
            spec.names.push((Role::DeltaRate, "ssm_ba"));
            return Ok(());
        }
        gguf::tile_value_heads(&self.delta_net, spec);
        let sections = gguf::Sections::Interleaved([11, 11, 10]);
        gguf::describe_sections(&settings, &self.attention, sections, spec)
    }
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let mlp = Mlp::read(config)?;
    Mixers::read(config)?.build_model(config, model, |_| &mlp)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    gguf::describe_mlp(&Mlp::read(config)?, spec)?;
    Mixers::read(config)?.describe(config, spec)
}

fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    Mixers::read(config)?.build_draft(config, model, &Mlp::read(config)?)
}

pub fn describe_draft(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let attends = Mixers::read(config)?.attends.into_iter().chain([true]);
    spec.set("attention.recurrent_layers", Vec::from_iter(attends.map(|attends| !attends)));
    Ok(())
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let interval = mlx::period(&settings.by_layer(|layer| layer.is_some()));
    MlxConfig::ensure(interval.is_some(), "layer_types")?;
    settings.file["full_attention_interval"] = json!(interval);
    settings.file["rope_parameters"] = settings.rope_parameters(false)?;
    if settings.port.is_wrapped {
        // mlx-vlm requires the sections, although text has the same position in all three.
        let sections = settings.config.rope_settings().get("mrope_section").clone();
        settings.file["rope_parameters"]["mrope_section"] =
            if sections.is_array() { sections } else { json!([11, 11, 10]) };
        let is_read = |rope: &Rope| matches!(rope.scaling, Scaling::None | Scaling::Yarn { .. });
        if !settings.spec.ropes.iter().all(is_read) {
            settings.exclude_mlx_vlm("would ignore this model's RoPE scaling");
        }
    }
    qwen3_moe::describe_mlx(settings)
}
