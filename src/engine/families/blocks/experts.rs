//! A mixture of experts, in each of the layouts that checkpoints store it in.

use super::{Block, Gating, Mlp, Projections, activation};
use crate::engine::base::error::Result;
use crate::engine::math::Unary;
use crate::engine::spec::{Builder, Config, Role, Router, Routing, Scoring, Value, unsupported};
use crate::engine::tensor::Transform;

/// The limit is for all layers together. The largest released models have half as many.
const MAX_EXPERTS: usize = 1 << 16;

#[derive(Clone)]
pub struct RoutedExperts {
    pub count: usize,
    pub router: Router,
    /// Every expert has this form. The module is their common parent, such as `mlp.experts`.
    pub mlp: Mlp,
    /// Stacked experts have their gate and up projections in one tensor, and down in the other.
    pub stacks: [String; 2],
}

impl RoutedExperts {
    /// The router uses softmax, and normalizes the chosen experts' weights to add up to 1.
    pub fn new(config: &Config, mlp: Mlp, count_key: &str, top_k_key: &str) -> Result<Self> {
        let count = config.size(count_key)?;
        if count * config.layer_count()? > MAX_EXPERTS {
            return Err(unsupported(format!(
                "the layers may have {MAX_EXPERTS} experts together, at most"
            )));
        }
        let top_k = config.size_up_to(top_k_key, count)?;
        let router = Router {
            scoring: Scoring::Softmax,
            top_k,
            groups: 1,
            top_groups: 1,
            normalizes: true,
            factor: 1.0,
        };
        let stacks = ["gate_up_proj", "down_proj"].map(|stack| format!("{}.{stack}", mlp.module));
        Ok(Self { count, router, mlp, stacks })
    }

    /// Calls [`Self::new`] with the usual names for the settings.
    pub fn read(config: &Config, module: &str, width_key: &str) -> Result<Self> {
        let mlp = Mlp::new(
            &format!("{module}.experts"),
            config.size(width_key)?,
            activation(config, "hidden_act")?,
        );
        let count_key = config.spelling(&["n_routed_experts", "num_local_experts", "num_experts"]);
        Self::new(config, mlp, count_key, "num_experts_per_tok")
    }

    /// Switches to DeepSeek-V3's router, which has sigmoid scores and picks from the best groups.
    pub fn with_grouped_router(mut self, config: &Config) -> Result<Self> {
        config.require("scoring_func", "sigmoid")?;
        config.require("topk_method", "noaux_tc")?;
        let groups = config.divisor_of("n_group", self.count)?;
        let top_groups = config.size_up_to("topk_group", groups)?;
        if self.count / groups * top_groups < self.router.top_k {
            return Err(unsupported("`topk_group` leaves fewer experts than each token goes to"));
        }
        self.router = Router {
            scoring: Scoring::Sigmoid,
            groups,
            top_groups,
            normalizes: config.flag("norm_topk_prob")?,
            factor: config.number("routed_scaling_factor")? as f32,
            ..self.router
        };
        Ok(self)
    }

    pub fn routing(&self, logits: Value) -> Routing {
        Routing { router: self.router, logits, selection_bias: None, scales: None }
    }

    pub fn mix(&self, model: &mut Builder, routing: Routing, input: Value) -> Value {
        let is_stacked = model.stacks_experts
            || self.stacks.iter().any(|stack| model.stored_shape(stack).is_some());
        model.experts(routing, input, |model, expert, rows| match self.mlp.projections {
            Projections::Gated { gate, up, down } if is_stacked => {
                self.stacked_expert(model, [gate, up, down], expert, rows)
            }
            _ => Mlp { module: format!("{}.{expert}", self.mlp.module), ..self.mlp.clone() }
                .build(model, rows),
        })
    }

    /// Qwen3-VL's release has each matrix transposed, which only the shapes tell.
    fn is_transposed(&self, model: &Builder, hidden: usize) -> bool {
        let last = |stack: &str| model.stored_shape(stack).and_then(<[u64]>::last).copied();
        let [gate_up, down] = &self.stacks;
        if hidden == self.mlp.width {
            last(gate_up) == Some(2 * hidden as u64)
        } else {
            last(down) == Some(hidden as u64)
        }
    }

    fn stacked_expert(
        &self,
        model: &mut Builder,
        [gate, up, down]: [&str; 3],
        expert: usize,
        input: Value,
    ) -> Value {
        let width = self.mlp.width;
        let is_transposed = self.is_transposed(model, input.width);
        let project = |model: &mut Builder, role, name, rows: Value| {
            let (stack, outputs) = match role {
                Role::Down => (&self.stacks[1], input.width),
                _ => (&self.stacks[0], 2 * width),
            };
            let mut shape = [self.count, outputs, rows.width];
            let mut steps = vec![Transform::Index(expert as u64)];
            if is_transposed {
                shape.swap(1, 2);
                steps.push(Transform::Transpose);
            }
            if role != Role::Down {
                let first = if role == Role::Gate { 0 } else { width as u64 };
                steps.push(Transform::rows(first..first + width as u64));
            }
            let weight = model.weight(role, stack, &shape, steps);
            model.rename(weight, &format!("{}.{expert}.{name}.weight", self.mlp.module));
            model.apply(weight, rows)
        };
        let gates = project(model, Role::Gate, gate, input);
        let values = project(model, Role::Up, up, input);
        let inner = self.mlp.gate(model, gates, values);
        project(model, Role::Down, down, inner)
    }
}

/// Experts with their router, and with a shared expert if there is one.
#[derive(Clone)]
pub struct Mixture {
    pub experts: RoutedExperts,
    pub router: String,
    pub selection_bias: Option<String>,
    pub shared: Option<Mlp>,
    /// The sigmoid of this module's output multiplies the shared expert's output.
    pub shared_gate: Option<String>,
}

impl Mixture {
    /// The router is `MODULE.gate`, and there is no shared expert.
    pub fn new(module: &str, experts: RoutedExperts) -> Self {
        Self {
            experts,
            router: format!("{module}.gate"),
            selection_bias: None,
            shared: None,
            shared_gate: None,
        }
    }

    /// Reads DeepSeek-V3's mixture, which several families took over.
    pub fn with_shared_experts(config: &Config) -> Result<Self> {
        let experts = RoutedExperts::read(config, "mlp", "moe_intermediate_size")?
            .with_grouped_router(config)?;
        let Mlp { width, activation, .. } = experts.mlp;
        let shared = config.optional_size("n_shared_experts")?;
        Ok(Self {
            selection_bias: Some("mlp.gate.e_score_correction_bias".into()),
            shared: shared
                .map(|count| Mlp::shared("mlp.shared_experts", count * width, activation)),
            ..Self::new("mlp", experts)
        })
    }

    /// Gives the routed experts and the shared one another gating.
    pub fn with_gating(mut self, gating: Gating) -> Self {
        self.experts.mlp.gating = gating;
        self.shared.iter_mut().for_each(|shared| shared.gating = gating);
        self
    }

    pub fn route(&self, model: &mut Builder, input: Value) -> Routing {
        let count = self.experts.count;
        let logits = model.linear(Role::Router, &self.router, input, count);
        let selection_bias =
            self.selection_bias.as_ref().map(|name| model.vector(Role::SelectionBias, name, count));
        Routing { selection_bias, ..self.experts.routing(logits) }
    }

    /// Adds the shared expert's output, if there is one, to `routed`.
    pub fn add_shared(&self, model: &mut Builder, routed: Value, input: Value) -> Value {
        let Some(shared) = &self.shared else { return routed };
        let mut output = shared.build(model, input);
        if let Some(module) = &self.shared_gate {
            let gate = model.linear(Role::SharedExpertGate, module, input, 1);
            let share = model.map(gate, Unary::Sigmoid);
            output = model.multiply(output, share);
        }
        model.add(routed, output)
    }
}

impl Block for Mixture {
    fn build(&self, model: &mut Builder, input: Value) -> Value {
        let routing = self.route(model, input);
        let routed = self.experts.mix(model, routing, input);
        self.add_shared(model, routed, input)
    }
}
