//! Granite's mixture of experts, with a dense network beside them that every token passes.

use super::blocks::{self, Mlp, Projections};
use super::{Family, Tested, granitemoe};
use crate::engine::base::error::Result;
use crate::engine::ports::gguf::GgufPort;
use crate::engine::spec::Config;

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
    tested: Tested::STACKED_EXPERTS,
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

/// A width of 0 means that there is none.
fn shared(config: &Config) -> Result<Option<Mlp>> {
    config.optional_size("shared_intermediate_size")?.map(|_| shared_mlp(config)).transpose()
}
