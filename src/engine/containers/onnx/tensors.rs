//! Presents a model's initializers as a checkpoint's tensors.

use std::collections::HashSet;
use std::sync::Arc;

use super::manifest::{Manifest, PREFIX};
use super::model::{Constant, Model};
use super::read::{self, Resolver};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::containers::Weights;
use crate::engine::io::Source;
use crate::engine::tensor::Tensor;

/// An operator with one of these in its name works on codes.
const QUANTIZED_WORDS: [&str; 6] =
    ["QLinear", "Integer", "NBits", "Quantize", "Dequantize", "Bnb4"];
const QUANTIZED_OPS: [&str; 3] = ["QAttention", "QGemm", "QMoE"];

/// A result of quantd's is read as its float graph, with weights that decode as they are read.
pub fn read(source: &Arc<dyn Source>, resolve: Resolver) -> Result<Weights> {
    let stored = read::read(source, resolve)?;
    let restored = Manifest::of(&stored).map(|it| it.restore(&stored)).transpose()?.flatten();
    let (mut model, mut tensors) = restored.unwrap_or((stored, Vec::new()));
    let mut labels = HashSet::from_iter(tensors.iter().map(|tensor| tensor.name.clone()));
    model.graph.change_each(&mut |graph| {
        tensors.extend(graph.constants.iter_mut().filter_map(|it| label(it, &mut labels)));
        Ok(())
    })?;
    let undecodable = quantizing_node(&model);
    Ok(Weights { tensors, undecodable, onnx: Some(Arc::new(model)), ..Weights::default() })
}

/// Scalars, and numbers that are stored as varints, count as part of the graph.
fn label(constant: &mut Constant, taken: &mut HashSet<String>) -> Option<Tensor> {
    let (dtype, source) = (constant.dtype()?, constant.source()?.clone());
    if constant.shape.is_empty() || source.size() == 0 {
        return None;
    }
    // The two branches of an `If` may give one name to different tensors.
    let mut name = constant.name.clone();
    while !taken.insert(name.clone()) {
        name = format!("{name}#{}", taken.len());
    }
    constant.label = Some(name.clone());
    Some(Tensor::plain(name, constant.shape.clone(), dtype, &source, 0))
}

fn quantizing_node(model: &Model) -> Option<String> {
    let graphs = model.graph.with_nested();
    let found = graphs.iter().flat_map(|graph| &graph.nodes).find(|node| {
        QUANTIZED_WORDS.iter().any(|word| node.op.contains(word))
            || QUANTIZED_OPS.contains(&node.op.as_str())
            || node.outputs.iter().any(|output| output.starts_with(PREFIX))
    })?;
    Some(format!("ONNX with the node `{}` of type {}", excerpt(&found.name), excerpt(&found.op)))
}
