//! Inkling 2 Mini, whose middle layers run several times. Each later pass starts again from the state
//! before them, and takes gated messages from the blocks that the previous pass made.

use super::inkling2::residuals::{self, Residuals};
use super::inkling2::{self, Layers};
use super::prelude::*;
use crate::engine::math::Runs;
use crate::engine::spec::{MessagePart, Operand, RepeatedLayers, WeightId, unsupported};
use crate::engine::tensor::Transform;

pub const FAMILY: Family = Family {
    model_type: "inkling2_loop_text",
    wrappers: &[Wrapper {
        model_type: "inkling2_loop",
        ties_head: false,
        towers: Some(inkling2::tower::convert),
    }],
    defaults,
    build,
    gguf: GgufPort { read: None, ..GgufPort::new(&["inkling2_loop"], describe_gguf) },
    ..inkling2::FAMILY
};

const MAX_PASSES: usize = 8;

fn defaults() -> serde_json::Value {
    let own = json!({
        "log_scaling_n_floor": 8192,
        "loop_gate_rank": 64,
        "loop_layer_index_end": 18,
        "loop_layer_index_start": 6,
        "loop_num_passes": 3,
    });
    merged(inkling2::defaults(), own)
}

struct Loop {
    repeated: RepeatedLayers,
    gate_rank: usize,
}

impl Loop {
    /// The releases have these settings in `loop_config`, and transformers saves them beside it too.
    fn read(config: &Config, layers: &Layers) -> Result<Self> {
        let size = |own: &str, key: &str, limit| match &config.get("loop_config")[own] {
            serde_json::Value::Null => config.size_up_to(key, limit),
            value => config.with(own, value.clone()).size_up_to(own, limit),
        };
        let end = size("core_end", "loop_layer_index_end", config.layer_count()?)?;
        let start = size("core_start", "loop_layer_index_start", end)?;
        let passes = size("num_passes", "loop_num_passes", MAX_PASSES)?;
        let is_whole = |layer: usize| layer.is_multiple_of(layers.layers_per_block);
        if start == end || passes == 1 || !is_whole(start) || !is_whole(end) {
            return Err(unsupported(
                "`loop_config` needs a `num_passes` of 2 or more, and whole blocks of `n_layers_per_attn_res_block` \
                 layers from `core_start` to `core_end`",
            ));
        }
        let gate_rank = size("gate_rank", "loop_gate_rank", config.size("hidden_size")?)?;
        Ok(Self { repeated: RepeatedLayers { numbers: start..end, passes }, gate_rank })
    }

    /// Two tensors hold the queries for the messages, each with two rows for every repeated layer.
    fn declare_query(&self, model: &mut Builder, layer: usize, operand: Operand) -> WeightId {
        let (name, second) = match operand {
            Operand::Query => ("queries", 0),
            Operand::Key => ("kv_queries", 0),
            Operand::Value => ("kv_queries", 1),
            Operand::FeedForward => ("queries", 1),
        };
        let numbers = &self.repeated.numbers;
        let row = 2 * (layer - numbers.start) as u64 + second;
        let name = format!("middle_cycle_cross_pass_{name}");
        let shape = [2 * numbers.len(), model.hidden()];
        model.under(&model.stem(), |model| {
            model.weight(Role::MessageQuery, &name, &shape, vec![Transform::rows(row..row + 1)])
        })
    }

    /// Computes `(1 - forget) * state + gain * message`, where both gates depend on both.
    fn receive(
        &self,
        model: &mut Builder,
        operand: Operand,
        state: Value,
        message: Value,
    ) -> Value {
        let module = match operand {
            Operand::Query => "attn",
            Operand::Key => "k",
            Operand::Value => "v",
            Operand::FeedForward => "mlp",
        };
        let project = |model: &mut Builder, part, name: &str, input: Value, outputs| {
            let name = format!("controllers.{module}.{name}_weight");
            let shape = [outputs, input.width];
            let weight = model.weight(Role::Message(operand, part), &name, &shape, Vec::new());
            model.apply(weight, input)
        };
        let both = model.join([state, message], 1);
        let normed = model.rms_norm(both, state.width, None, model.norms.epsilon);
        let low = project(model, MessagePart::Down, "down", normed, self.gate_rank);
        let forget = project(model, MessagePart::Forget, "forget", low, state.width);
        let gain = project(model, MessagePart::Gain, "gain", low, state.width);
        let share = model.chain(forget, [Unary::Tanh, Unary::Scale(-1.0), Unary::Shift(1.0)]);
        let kept = model.multiply(share, state);
        let received = model.gate(Unary::Tanh, gain, message);
        model.add(kept, received)
    }
}

fn build(config: &Config, model: &mut Builder) -> Result<Value> {
    let (layers, count) = (Layers::read(config)?, config.layer_count()?);
    let looped = Loop::read(config, &layers)?;
    let numbers = &looped.repeated.numbers;
    let mut before = None;
    let mut previous_pass = None;
    let layer = |model: &mut Builder, layer, pass, mut residuals: Residuals| {
        if layer == numbers.start {
            if pass > 0 {
                let all = residuals.sources(model);
                let count = numbers.len() / layers.layers_per_block * model.hidden();
                let own = Runs::Slice { run: all.width, first: all.width - count, count };
                previous_pass = Some(model.rearrange(all, own));
            }
            residuals = *before.get_or_insert(residuals);
        }
        let receive = |model: &mut Builder, operand, state| {
            let Some(sources) = previous_pass else { return state };
            let query = looped.declare_query(model, layer, operand);
            let query = model.load(query);
            let message = residuals::mix(model, sources, query);
            looped.receive(model, operand, state, message)
        };
        layers.build(model, layer, residuals, numbers.contains(&layer).then_some(&receive))
    };
    inkling2::decoder(config, model, |model, first| {
        model.layers_in_passes(count, looped.repeated.clone(), first, layer)
    })
}

fn describe_gguf(config: &Config, spec: &mut GgufSpec) -> Result<()> {
    let Loop { repeated, gate_rank } = Loop::read(config, &Layers::read(config)?)?;
    spec.size("loop.start", repeated.numbers.start);
    spec.size("loop.end", repeated.numbers.end);
    spec.size("loop.count", repeated.passes);
    spec.size("loop.gate_rank", gate_rank);
    spec.set("loop.varying", config.get("loop_config")["is_varloop"] == true);
    inkling2::gguf::describe(config, spec)
}
