//! Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without position
//! embeddings, a dense network, or experts.

use super::blocks::DraftNames;
use super::prelude::*;
use super::{llama, mamba2};
use crate::engine::ports::gguf::OllamaRenderer;
use crate::engine::spec::MAX_LAYERS;

pub const FAMILY: Family = Family {
    model_type: "nemotron_h",
    wrappers: &[],
    defaults,
    build,
    gguf: GgufPort {
        read: Some(read_gguf),
        ollama_renderers: &[RENDERER_3, RENDERER_3_5],
        draft: Some(DraftPort { describe: describe_draft, ..DraftPort::new(build_draft) }),
        ..GgufPort::new(&["nemotron_h", "nemotron_h_moe"], describe_gguf)
    },
    mlx: Some(MlxPort {
        stem: "backbone.",
        head: Head::Separate,
        activations: &[("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")],
        expert_count: "n_routed_experts",
        projections: ["", "fc1", "fc2"],
        describe: describe_mlx,
        ..MlxPort::new("nemotron_h")
    }),
    serving: ServingPort::USUAL,
};

/// This is Nemotron 3's format. The earlier models have another.
const RENDERER_3: OllamaRenderer = OllamaRenderer {
    name: "nemotron-3-nano",
    parser: "nemotron-3-nano",
    question: "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n<think></think>",
    thinking_chats: &[
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n<think></think>A<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n<think>\n",
    ],
    thought: "T\n</think>\nA",
    // Earlier ones add blank lines.
    requires: Some("0.33"),
};
const RENDERER_3_5: OllamaRenderer = OllamaRenderer {
    name: "nemotron-3.5-nano",
    parser: "nemotron-3.5-nano",
    thought: "T</think>A",
    ..RENDERER_3
};

fn defaults() -> serde_json::Value {
    json!({
        "conv_kernel": 4,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "n_group": 1,
        "n_groups": 8,
        "norm_topk_prob": true,
        "routed_scaling_factor": 1.0,
        "ssm_state_size": 128,
        "topk_group": 1,
        "use_conv_bias": true,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum LayerKind {
    Mamba,
    Attention,
    Dense,
    Experts,
}

const UNGATED: Projections = Projections::Ungated { up: "up_proj", down: "down_proj" };

fn kinds_key(config: &Config) -> &'static str {
    config.spelling(&["layers_block_type", "layer_types", "hybrid_override_pattern"])
}

/// The layers are listed by words, or by a letter each. The list decides how many there are.
fn kinds(config: &Config) -> Result<Vec<LayerKind>> {
    let kind = |word: &str| match word {
        "M" | "mamba" | "linear_attention" => Some(LayerKind::Mamba),
        "*" | "attention" | "full_attention" => Some(LayerKind::Attention),
        "-" | "mlp" => Some(LayerKind::Dense),
        "E" | "moe" => Some(LayerKind::Experts),
        _ => None,
    };
    let key = kinds_key(config);
    let kinds = match config.get(key).as_str() {
        Some(letters) => letters.split_inclusive(|_| true).map(kind).collect(),
        None => config.list(key, |word| kind(word.as_str()?))?,
    };
    kinds
        .filter(|kinds: &Vec<_>| (1..=MAX_LAYERS).contains(&kinds.len()))
        .ok_or_else(|| config.refuse(key))
}

fn mamba(config: &Config) -> Result<Mamba2> {
    let heads = config.size("mamba_num_heads")?;
    Ok(Mamba2 {
        module: "mixer",
        heads,
        head_dim: config.head_size("mamba_head_dim")?,
        groups: config.divisor_of(config.spelling(&["mamba_n_groups", "n_groups"]), heads)?,
        state_size: config.head_size("ssm_state_size")?,
        taps: config.size_up_to(config.spelling(&["mamba_d_conv", "conv_kernel"]), MAX_TAPS)?,
        activation: blocks::activation(config, "mamba_hidden_act")?,
        has_bias: config.flag("use_bias")?,
        has_convolution_bias: config
            .flag(config.spelling(&["mamba_conv_bias", "use_conv_bias"]))?,
        step_limits: Mamba2::read_step_limits(
            config,
            config.spelling(&["mamba_dt_limit", "time_step_limit"]),
        )?,
    })
}

fn attention(config: &Config) -> Result<Attention> {
    config.require("sliding_window", serde_json::Value::Null)?;
    let mut attention = Attention::read_without_rope(config)?;
    attention.names.module = "mixer";
    Ok(attention)
}

fn mlp(config: &Config, module: &str, width_key: &str) -> Result<Mlp> {
    let plain =
        Mlp::new(module, config.size(width_key)?, blocks::activation(config, "mlp_hidden_act")?);
    Ok(Mlp { projections: UNGATED, bias: Bias::if_set(config, "mlp_bias", Bias::All)?, ..plain })
}

/// The routed experts may work in a narrower space than the residual stream.
struct LatentMixture {
    mixture: Mixture,
    latent_width: Option<usize>,
    has_bias: bool,
}

impl LatentMixture {
    fn read(config: &Config) -> Result<Self> {
        let each =
            Mlp { bias: Bias::None, ..mlp(config, "mixer.experts", "moe_intermediate_size")? };
        let count_key = config.spelling(&["num_local_experts", "n_routed_experts"]);
        let experts = RoutedExperts::new(config, each, count_key, "num_experts_per_tok")?
            .with_grouped_router(config)?;
        let shared = mlp(config, "mixer.shared_experts", "moe_shared_expert_intermediate_size")?;
        let mixture = Mixture {
            selection_bias: Some("mixer.gate.e_score_correction_bias".into()),
            shared: Some(Mlp { is_shared: true, ..shared }),
            ..Mixture::new("mixer", experts)
        };
        Ok(Self {
            mixture,
            latent_width: config.optional_size("moe_latent_size")?,
            has_bias: config.flag("mlp_bias")?,
        })
    }
}

impl Block for LatentMixture {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let &Self { ref mixture, latent_width, has_bias } = self;
        let Some(width) = latent_width else { return mixture.build(model, input) };
        let routing = mixture.route(model, input);
        let latent =
            model.affine(Role::LatentDown, "mixer.fc1_latent_proj", input, width, has_bias);
        let routed = mixture.experts.mix(model, routing, latent);
        let routed =
            model.affine(Role::LatentUp, "mixer.fc2_latent_proj", routed, input.width, has_bias);
        mixture.add_shared(model, routed, input)
    }
}

fn norms(config: &Config) -> Result<Norms> {
    Ok(Norms { epsilon: config.number("layer_norm_epsilon")? as f32, adds_one: false })
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = norms(config)?;
    let kinds = kinds(config)?;
    let config = &config.with("num_hidden_layers", kinds.len());
    let block = |kind: &LayerKind| -> Result<Box<dyn Block>> {
        Ok(match kind {
            LayerKind::Mamba => Box::new(mamba(config)?),
            LayerKind::Attention => Box::new(attention(config)?),
            LayerKind::Dense => Box::new(mlp(config, "mixer", "intermediate_size")?),
            LayerKind::Experts => Box::new(LatentMixture::read(config)?),
        })
    };
    let layers = kinds.iter().map(block).collect::<Result<Vec<_>>>()?;
    let stream = model.embed("embeddings");
    let stream = model.layers(layers.len(), stream, |model, layer, stream| {
        blocks::pre_norm(model, (Role::MixerNorm, "norm"), &*layers[layer], stream)
    });
    Ok(blocks::norm_and_head(model, "norm_f", stream))
}

/// The draft is stored as two layers, of attention and of experts, which llama.cpp takes for one.
fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    const NAMES: DraftNames = DraftNames {
        embedding: "embeddings",
        embedding_norm: "0.enorm",
        state_norm: "0.hnorm",
        projection: "0.eh_proj",
        layer: "0.",
        final_norm: "1.final_layernorm",
    };
    model.norms = norms(config)?;
    let count = kinds(config)?.len();
    let config = &config.with("num_hidden_layers", count);
    let (attention, mixture) = (attention(config)?, LatentMixture::read(config)?);
    Ok(NAMES.build(model, ("mtp.layers.", count), |model, stream| {
        let stream = blocks::pre_norm(model, (Role::MixerNorm, "norm"), &attention, stream);
        model.under("mtp.layers.1.", |model| {
            blocks::pre_norm(model, (Role::FeedForwardNorm, "norm"), &mixture, stream)
        })
    }))
}

fn describe_draft(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let kinds = kinds(config)?;
    GgufSpec::ensure(kinds.contains(&LayerKind::Experts), "num_nextn_predict_layers")?;
    let layers_with = |wanted| kinds.iter().map(move |&kind| kind == wanted).chain([true]);
    let attends = Vec::from_iter(layers_with(LayerKind::Attention));
    gguf::describe_attending_layers(&attention(config)?, &attends, spec);
    let width = config.size("moe_intermediate_size")?;
    let widths =
        layers_with(LayerKind::Experts).map(|has_experts| if has_experts { width } else { 0 });
    spec.sizes("feed_forward_length", widths);
    spec.names.push((Role::FeedForwardNorm, "post_attention_norm"));
    Ok(())
}

/// Returns the width of a layer's network, or of each of its experts.
fn describe_feed_forward(config: &Config, has_experts: bool, spec: &mut GgufSpec) -> Result<usize> {
    let mlp = if has_experts {
        let LatentMixture { mixture, latent_width, has_bias } = LatentMixture::read(config)?;
        GgufSpec::ensure(!has_bias, "mlp_bias")?;
        gguf::describe_router(&mixture, spec)?;
        spec.size("expert_shared_count", 1);
        let shared_width = config.size("moe_shared_expert_intermediate_size")?;
        spec.size("expert_shared_feed_forward_length", shared_width);
        if let Some(width) = latent_width {
            spec.size("moe_latent_size", width);
        }
        mixture.experts.mlp
    } else {
        mlp(config, "mixer", "intermediate_size")?
    };
    gguf::assume_activation(&mlp, "mlp_hidden_act", Unary::ReluSquared)?;
    Ok(mlp.width)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let kinds = kinds(config)?;
    let config = &config.with("num_hidden_layers", kinds.len());
    let has_experts = kinds.contains(&LayerKind::Experts);
    GgufSpec::ensure(!has_experts || !kinds.contains(&LayerKind::Dense), kinds_key(config))?;
    spec.restart_as(if has_experts { "nemotron_h_moe" } else { "nemotron_h" });
    spec.number("attention.layer_norm_epsilon", config.number("layer_norm_epsilon")?);
    spec.set("rope.scaling.finetuned", false);
    let attention = attention(config)?;
    llama::describe_heads(config, &attention, spec)?;
    let attends = Vec::from_iter(kinds.iter().map(|&kind| kind == LayerKind::Attention));
    gguf::describe_attending_layers(&attention, &attends, spec);
    let width = describe_feed_forward(config, has_experts, spec)?;
    let width_of = |kind: &LayerKind| {
        if matches!(kind, LayerKind::Dense | LayerKind::Experts) { width } else { 0 }
    };
    spec.sizes("feed_forward_length", kinds.iter().map(width_of));
    let keys = gguf::Mamba2Keys {
        activation: "mamba_hidden_act",
        bias: "use_bias",
        convolution_bias: "use_conv_bias",
    };
    gguf::describe_mamba2(&mamba(config)?, &keys, spec)
}

fn read_gguf(header: &GgufHeader) -> Result<serde_json::Value> {
    let network = if header.expert_count() > 0 { 'E' } else { '-' };
    let kind = |(width, key_heads)| match (width, key_heads) {
        (0, 0) => 'M',
        (0, _) => '*',
        _ => network,
    };
    let widths = header.by_layer("feed_forward_length").into_iter();
    let kinds = widths.zip(header.by_layer("attention.head_count_kv")).map(kind);
    let mamba = mamba2::read_gguf(header)?;
    let own = json!({
        "hybrid_override_pattern": String::from_iter(kinds),
        "head_dim": header.head_dim,
        "mamba_num_heads": mamba["num_heads"],
        "mamba_head_dim": mamba["head_dim"],
        "ssm_state_size": mamba["state_size"],
    });
    Ok(merged(merged(gguf::read_router(header), mamba), own))
}

fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    let config = settings.config;
    let mut pattern = vec!['-'; settings.spec.layer_count];
    for weight in &settings.spec.weights {
        match (weight.layer, weight.role) {
            (Some(layer), Role::MixerInput) => pattern[layer] = 'M',
            (Some(layer), Role::Query) => pattern[layer] = '*',
            (Some(layer), Role::Router) => pattern[layer] = 'E',
            _ => {}
        }
    }
    settings.file["hybrid_override_pattern"] = json!(String::from_iter(pattern));
    settings.file["num_hidden_layers"] = json!(settings.spec.layer_count);
    settings.remove(&["layers_block_type"]);
    let spellings = [
        ["mamba_n_groups", "n_groups"],
        ["mamba_d_conv", "conv_kernel"],
        ["mamba_conv_bias", "use_conv_bias"],
    ];
    for keys @ [_, own] in spellings {
        settings.file[own] = config.get(config.spelling(&keys)).clone();
    }
    settings.file["mamba_proj_bias"] = json!(config.flag("use_bias")?);
    settings.file["moe_latent_size"] = json!(config.optional_size("moe_latent_size")?);
    settings.fill(json!({"intermediate_size": 0, "n_shared_experts": 1, "use_bias": false}));
    mlx::fill_without_attention(settings);
    mlx::describe_step_limits(settings);
    mlx::check_grouped_router(settings)
}
