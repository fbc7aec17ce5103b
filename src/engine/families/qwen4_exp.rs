//! Qwen4: Qwen3.5 with experts, several residual streams, hashed n-grams and sparse attention.
//!
//! The indexer of sparse attention keeps every token until a text outgrows its budget. So it is not
//! run, and sequences stay within that budget.

use super::prelude::*;
use super::{qwen3_5, qwen3_5_moe, qwen3_moe};
use crate::engine::math::Runs;
use crate::engine::spec::{Ngrams, Op, Site, StreamsPart};
use crate::engine::tensor::Transform;

pub const FAMILY: Family = Family {
    model_type: "qwen4_exp_text",
    wrappers: &[Wrapper { model_type: "qwen4_exp", ties_head: false, towers: None }],
    defaults,
    build,
    gguf: GgufPort {
        read: None,
        draft: Some(DraftPort {
            build: build_draft,
            describe: describe_draft,
            joined: Some(["mtp.fc_embedding.weight", "mtp.fc_hidden.weight"]),
        }),
        ..GgufPort::new(&["qwen4exp"], describe_gguf)
    },
    mlx: None,
    serving: ServingPort {
        fused: Some((".ple", &["key_proj", "value_proj"])),
        respelled_setting,
        loads_cache_scales: false,
        joined_floats: Some("ngram_embedding.shard_"),
        ..ServingPort::USUAL
    },
};

pub fn defaults() -> serde_json::Value {
    let own = json!({
        "hc_count": 4,
        "hc_lowrank": 320,
        "heads_per_ngram": 8,
        "ngram_size": 3,
        "ple_conv_kernel_size": 4,
        "split_ngram_parts": 512,
        "partial_rotary_factor": null,
    });
    merged(qwen3_5::defaults(), own)
}

const MAX_NGRAM_SIZE: usize = 16;
const MAX_NGRAM_PARTS: usize = 4096;
const MAX_GGUF_NGRAM_SIZE: usize = 8;
const MAX_GGUF_NGRAM_HEADS: usize = 64;

/// Parallel residual streams. Each block reads a gated mean of them, and adds to each its own share.
struct Streams {
    count: usize,
    rank: usize,
}

impl Streams {
    fn new(config: &Config) -> Result<Self> {
        Ok(Self { count: config.size_up_to("hc_count", 64)?, rank: config.size("hc_lowrank")? })
    }

    fn layer(
        &self,
        model: &mut Builder,
        mixer: &dyn Block,
        feed_forward: &dyn Block,
        streams: Value,
    ) -> Value {
        let streams = self.around(model, (Site::Mixer, "attn_hyper_connection"), mixer, streams);
        self.around(model, (Site::FeedForward, "mlp_hyper_connection"), feed_forward, streams)
    }

    /// Normalizes each stream by itself, with gains of its own.
    fn norm(model: &mut Builder, role: Role, module: &str, streams: Value) -> Value {
        let gains = model.gains(role, module, streams.width);
        model.rms_norm(streams, model.hidden(), Some(gains), model.norms.epsilon)
    }

    /// Returns the mean, and the normalized streams.
    fn read(
        &self,
        model: &mut Builder,
        (site, module): (Site, &str),
        streams: Value,
    ) -> (Value, Value) {
        let role = |part| Role::Streams(site, part);
        let share = (self.count as f64).recip();
        let normed =
            Self::norm(model, role(StreamsPart::Norm), &format!("{module}.hc_norm"), streams);
        let low = model.linear(
            role(StreamsPart::Down),
            &format!("{module}.input_mix_weight_down"),
            normed,
            self.rank,
        );
        let low = model.scale(low, share);
        let low = model.map(low, Unary::Silu);
        let gates = model.linear(
            role(StreamsPart::Up),
            &format!("{module}.input_mix_weight_up"),
            low,
            streams.width,
        );
        let gated = model.gate(Unary::Sigmoid, gates, normed);
        let sum = model.rearrange(gated, Runs::Sum { run: model.hidden(), times: self.count });
        (model.scale(sum, share), normed)
    }

    fn around(
        &self,
        model: &mut Builder,
        (site, module): (Site, &str),
        block: &dyn Block,
        streams: Value,
    ) -> Value {
        let (input, normed) = self.read(model, (site, module), streams);
        let role = Role::Streams(site, StreamsPart::Inject);
        let shares =
            model.linear(role, &format!("{module}.block_inject_weight"), normed, self.count);
        let functions =
            [Unary::Scale((self.count as f32).recip()), Unary::Sigmoid, Unary::Scale(2.0)];
        let shares =
            functions.into_iter().fold(shares, |shares, function| model.map(shares, function));
        let output = block.build(model, input);
        let copies = model.tile(output, self.count);
        let injected = model.multiply(copies, shares);
        model.add(injected, streams)
    }
}

/// Adds to each stream what a table holds for the latest tokens, as far as its key suits the stream.
struct NgramEmbedding {
    /// These layer numbers count from 1.
    layers: Vec<usize>,
    longest: usize,
    heads: usize,
    width: usize,
    parts: usize,
    taps: usize,
    end_of_text: u32,
}

impl NgramEmbedding {
    fn read(config: &Config) -> Result<Option<Self>> {
        let layers = config.list("ple_layer_ids", |layer| Some(layer.as_u64()? as usize))?;
        let Some(layers) = layers.filter(|layers| !layers.is_empty()) else { return Ok(None) };
        let config = config.with_default("ple_embed_dim", config.size("hidden_size")?);
        let longest = config.size_up_to("ngram_size", MAX_NGRAM_SIZE)?;
        let heads = (longest - 1) * config.size("heads_per_ngram")?;
        let width = config.size("ple_embed_dim")?;
        if !width.is_multiple_of(heads) {
            return Err(config.refuse("ple_embed_dim"));
        }
        let ends = config.get("eos_token_id");
        let end_of_text =
            ends.as_u64().or(ends[0].as_u64()).ok_or_else(|| config.refuse("eos_token_id"))? as u32;
        let parts = config
            .size_up_to("split_ngram_parts", MAX_NGRAM_PARTS / layers.len().min(MAX_NGRAM_PARTS))?;
        let taps = config.size_up_to("ple_conv_kernel_size", MAX_TAPS)?;
        Ok(Some(Self { layers, longest, heads, width, parts, taps, end_of_text }))
    }

    fn look_up(&self, model: &mut Builder) -> Value {
        let mut integers = |name, count| {
            model.weight(
                Role::NgramHash,
                &format!("ple.ple_embedding.{name}"),
                &[count],
                Vec::new(),
            )
        };
        let ngrams = Ngrams {
            longest: self.longest,
            multipliers: integers("layer_multipliers", self.longest),
            sizes: integers("ngram_heads_vocab_sizes", self.heads),
            offsets: integers("ngram_heads_offsets", self.heads),
            end_of_text: self.end_of_text,
        };
        let table = "ple.ple_embedding.ngram_embedding";
        let mut names = vec![format!("{table}.weight")];
        if model.stored_shape(&names[0]).is_none() {
            names = (0..self.parts).map(|part| format!("{table}.shard_{part}.weight")).collect();
        }
        // The stored sizes and offsets say which rows there have to be.
        let declare = |name: &String| {
            let rows =
                model.stored_shape(name).and_then(<[u64]>::first).map_or(1, |&rows| rows as usize);
            model.weight(Role::NgramEmbedding, name, &[rows, self.width / self.heads], Vec::new())
        };
        let parts = names.iter().map(declare).collect();
        model.read_rows(parts, Some(ngrams), self.width)
    }

    fn add_to(&self, model: &mut Builder, streams: Value) -> Value {
        let hidden = model.hidden();
        let embedded = self.look_up(model);
        let keys = model.linear(Role::NgramKey, "ple.key_proj", embedded, streams.width);
        let values = model.linear(Role::NgramValue, "ple.value_proj", embedded, hidden);
        let keys = Streams::norm(model, Role::NgramKeyNorm, "ple.norm_key", keys);
        let queries = Streams::norm(model, Role::NgramQueryNorm, "ple.norm_query", streams);
        let products = model.multiply(keys, queries);
        let scores = model.rearrange(products, Runs::Sum { run: 1, times: hidden });
        let functions =
            [Unary::Scale((hidden as f32).sqrt().recip()), Unary::SignedSqrt, Unary::Sigmoid];
        let shares =
            functions.into_iter().fold(scores, |scores, function| model.map(scores, function));
        let copies = model.tile(values, shares.width);
        let gated = model.multiply(copies, shares);
        let normed = Streams::norm(model, Role::NgramConvolutionNorm, "ple.norm_conv", gated);
        let mixed =
            model.convolve(Role::NgramConvolution, "ple.conv1d", normed, self.taps, self.longest);
        let mixed = model.map(mixed, Unary::Silu);
        let output = model.add(mixed, gated);
        model.add(output, streams)
    }

    fn describe(&self, attends: &[bool], spec: &mut GgufSpec) -> Result<()> {
        // llama.cpp has room for one such embedding, in a layer with a delta net.
        let layer = self.layers[0].wrapping_sub(1);
        GgufSpec::ensure(
            self.layers.len() == 1 && attends.get(layer) == Some(&false),
            "ple_layer_ids",
        )?;
        GgufSpec::ensure(self.width == spec.model.hidden, "ple_embed_dim")?;
        GgufSpec::ensure(self.longest <= MAX_GGUF_NGRAM_SIZE, "ngram_size")?;
        GgufSpec::ensure(self.heads <= MAX_GGUF_NGRAM_HEADS, "heads_per_ngram")?;
        spec.sizes("ple.layers", [layer]);
        spec.size("ple.ngram_size", self.longest);
        spec.size("ple.heads_per_ngram", self.heads / (self.longest - 1));
        spec.size("ple.conv_kernel", self.taps);
        spec.set("ple.eos_token_id", self.end_of_text);
        if let Some(id) = spec.file["image_token_id"].as_u64() {
            spec.set("ple.image_token_id", id as u32);
        }
        spec.size("embedding_length_per_layer_input", self.width / self.heads);
        for ngrams in spec.model.steps().filter_map(|step| match &step.op {
            Op::ReadRows { ngrams, .. } => ngrams.as_ref(),
            _ => None,
        }) {
            spec.listed.extend([
                (ngrams.multipliers, "ple.layer_multipliers"),
                (ngrams.offsets, "ple.head_offsets"),
                (ngrams.sizes, "ple.head_vocab_sizes"),
            ]);
        }
        Ok(())
    }
}

struct Indexer {
    heads: usize,
    key_heads: usize,
    head_dim: usize,
}

impl Indexer {
    fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            heads: config.size("indexer_n_heads")?,
            key_heads: config.size("indexer_kv_heads")?,
            head_dim: config.head_size("indexer_head_dim")?,
        })
    }

    /// One matrix has the queries' rows, and then the keys'.
    fn declare(&self, model: &mut Builder) {
        let queries = self.heads * self.head_dim;
        let all = queries + self.key_heads * self.head_dim;
        for (role, rows) in [(Role::IndexerQuery, 0..queries), (Role::IndexerKey, queries..all)] {
            let part = Transform::rows(rows.start as u64..rows.end as u64);
            model.weight(
                role,
                "self_attn.indexer.index_qk_proj.weight",
                &[all, model.hidden()],
                vec![part],
            );
        }
        model.declare_gains(Role::IndexerQueryNorm, "self_attn.indexer.q_layernorm", self.head_dim);
        model.declare_gains(Role::IndexerKeyNorm, "self_attn.indexer.k_layernorm", self.head_dim);
    }

    fn describe(&self, config: &Config, attends: &[bool], spec: &mut GgufSpec) -> Result<()> {
        const RATIO: &str = "indexer_compress_ratio";
        let budget = config.size("indexer_budget")?;
        let ratio = config.divisor_of(RATIO, budget)?;
        GgufSpec::ensure(ratio > 1, RATIO)?;
        GgufSpec::ensure(self.key_heads == 1, "indexer_kv_heads")?;
        spec.size("attention.indexer.head_count", self.heads);
        spec.size("attention.indexer.key_length", self.head_dim);
        spec.size("attention.indexer.top_k", budget);
        spec.sizes(
            "attention.compress_ratios",
            attends.iter().map(|&attends| if attends { ratio } else { 0 }),
        );
        Ok(())
    }
}

/// transformers falls back on `hidden_act` for the delta net's gate, and vLLM raises an error.
fn respelled_setting(config: &Config) -> Option<(&'static str, serde_json::Value)> {
    const KEY: &str = "output_gate_type";
    (!config.has(KEY))
        .then(|| (KEY, config.with_default("hidden_act", "silu").get("hidden_act").clone()))
}

fn mixers(config: &Config) -> Result<qwen3_5::Mixers> {
    let mut mixers = qwen3_5::Mixers::read(config)?;
    mixers.delta_net.output_gate = match config.get("output_gate_type").as_str() {
        Some("sigmoid") => Unary::Sigmoid,
        _ => blocks::activation(config, config.spelling(&["output_gate_type", "hidden_act"]))?,
    };
    Ok(mixers)
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    build_with(config, model, &qwen3_5_moe::mixture(config)?)
}

pub fn build_with(config: &Config, model: &mut Builder, feed_forward: &dyn Block) -> Result<Value> {
    model.norms = Norms { adds_one: true, ..blocks::plain_norms(config)? };
    let mixers = mixers(config)?;
    let streams = Streams::new(config)?;
    let ngrams = NgramEmbedding::read(config)?;
    let indexer = Indexer::read(config)?;
    model.limit_length(config.size("indexer_budget")?);
    let embedded = model.embed("embed_tokens");
    let copies = model.tile(embedded, streams.count);
    let last = model.layers(config.layer_count()?, copies, |model, layer, mut all| {
        if let Some(ngrams) = ngrams.as_ref().filter(|ngrams| ngrams.layers.contains(&(layer + 1)))
        {
            all = ngrams.add_to(model, all);
        }
        if mixers.attends[layer] {
            indexer.declare(model);
        }
        streams.layer(model, mixers.of_layer(layer), feed_forward, all)
    });
    model.feed_draft(last);
    let (mean, _) = streams.read(model, (Site::Head, "hyper_connection_mixer"), last);
    Ok(model.head(mean))
}

/// The draft reads all streams, and merges each of them with the token's embedding.
fn build_draft(config: &Config, model: &mut Builder) -> Result<Value> {
    model.norms = Norms { adds_one: true, ..blocks::plain_norms(config)? };
    let attention = mixers(config)?.attention;
    let mixture = qwen3_5_moe::mixture(config)?;
    let streams = Streams::new(config)?;
    let indexer = Indexer::read(config)?;
    let hidden = model.hidden();
    let [embedded, states] =
        model.begin_draft(config.layer_count()?, "mtp.", "embed_tokens", streams.count * hidden);
    let embedded = model.norm(Role::DraftEmbeddingNorm, "pre_fc_norm_embedding", embedded);
    let states = Streams::norm(model, Role::DraftStateNorm, "pre_fc_norm_hidden", states);
    let shape = [hidden, 2 * hidden];
    let projection =
        model.weight(Role::DraftStreamProjection, "fc_embedding.weight", &shape, Vec::new());
    let merge = |model: &mut Builder, number: usize| {
        let own = Runs::Slice { run: states.width, first: number * hidden, count: hidden };
        let state = model.rearrange(states, own);
        let both = model.join([embedded, state], 1);
        model.apply(projection, both)
    };
    let all = (1..streams.count).fold(merge(model, 0), |earlier, number| {
        let next = merge(model, number);
        model.join([earlier, next], 1)
    });
    let last = model.under("mtp.layers.0.", |model| {
        indexer.declare(model);
        streams.layer(model, &attention, &mixture, all)
    });
    let (mean, _) = streams.read(model, (Site::Head, "hyper_connection_mixer"), last);
    Ok(model.draft_head("shared_head.head", mean))
}

fn describe_draft(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    qwen3_5::describe_draft(config, spec)?;
    Indexer::read(config)?.describe(config, &[mixers(config)?.attends, vec![true]].concat(), spec)
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let mixers = mixers(config)?;
    GgufSpec::ensure(mixers.delta_net.output_gate == Unary::Sigmoid, "output_gate_type")?;
    GgufSpec::ensure(config.size("hc_count")? > 1, "hc_count")?;
    spec.size("hyper_connection.count", config.size("hc_count")?);
    spec.size("hyper_connection.low_rank", config.size("hc_lowrank")?);
    mixers.describe(config, spec)?;
    qwen3_moe::describe_mixture(config, &qwen3_5_moe::mixture(config)?, spec)?;
    Indexer::read(config)?.describe(config, &mixers.attends, spec)?;
    NgramEmbedding::read(config)?.map_or(Ok(()), |ngrams| ngrams.describe(&mixers.attends, spec))
}
