//! Granite's mixture of experts, with a dense network beside them that every token passes.

use super::prelude::*;
use super::{granite, granitemoe};

pub const FAMILY: Family = Family {
    model_type: "granitemoeshared",
    wrappers: &[],
    defaults: granitemoe::defaults,
    build: |config, model| granitemoe::build_with(config, model, shared(config)?),
    gguf: GgufPort {
        read: None,
        ..GgufPort::new(&["granitemoe"], |config, spec| {
            granitemoe::describe_with(config, spec, shared(config)?)
        })
    },
    mlx: Some(MlxPort {
        model_type: "granitemoehybrid",
        scales_rope: false,
        expert_count: "num_local_experts",
        describe: describe_mlx,
        ..granite::MLX
    }),
    serving: granitemoe::SERVING,
};

pub fn shared_mlp(config: &Config) -> Result<Mlp> {
    let plain = Mlp::new(
        "shared_mlp",
        config.size("shared_intermediate_size")?,
        blocks::activation(config, "hidden_act")?,
    );
    Ok(Mlp {
        projections: Projections::Fused { gate_up: "input_linear", down: "output_linear" },
        ..plain
    })
}

/// A width of 0 means that there is no shared expert.
fn shared(config: &Config) -> Result<Option<Mlp>> {
    config.optional_size("shared_intermediate_size")?.map(|_| shared_mlp(config)).transpose()
}

/// mlx-lm has no such model, but its hybrid is one if every layer attends.
fn describe_mlx(settings: &mut MlxConfig) -> Result<()> {
    if mlx::outputs(settings, Role::SharedDown).is_some() {
        settings.file["layer_types"] = json!(settings.by_layer(|_| "attention"));
        settings.file["position_embedding_type"] = json!("rope");
    } else {
        settings.file["model_type"] = json!("granitemoe");
    }
    granite::describe_mlx(settings)
}
