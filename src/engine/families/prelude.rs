//! The names that most families' files need.

pub(super) use serde_json::json;

pub(super) use super::blocks::{
    self, Attention, Bias, Block, MAX_TAPS, Mamba2, Mixture, Mlp, Projections, QkNorm,
    RoutedExperts, Sandwich, gguf, mlx,
};
pub(super) use super::{Family, Wrapper};
pub(super) use crate::engine::base::error::Result;
pub(super) use crate::engine::checkpoint::AdapterPort;
pub(super) use crate::engine::math::Unary;
pub(super) use crate::engine::ports::gguf::{
    DraftPort, GgufHeader, GgufPort, GgufSpec, merged, rope_by_layer_type,
};
pub(super) use crate::engine::ports::mlx::{Head, MlxConfig, MlxPort, Windows};
pub(super) use crate::engine::ports::serving::{ExpertLayout, ServingPort};
pub(super) use crate::engine::spec::{Builder, Config, Norms, Role, Rope, Scaling, Value};
