//! What a quantized model says of itself, so that its weights can be decoded and its float graph restored.
//! `docs/onnx.md` is the specification.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::fields::{SECOND, model::METADATA};
use super::model::{Constant, Graph, Model, Node, Value};
use crate::engine::base::error::Result;
use crate::engine::io::{Axis, BandCache, Part, View};
use crate::engine::scheme::{FloatType, GlobalScale, Layout, Packing, ScaleType, ValueType};
use crate::engine::tensor::{Quantized, Storage, Tensor, check_name_and_shape};

const KEY: &str = "quantd";
const VERSION: u32 = 1;
/// The name of each node and each value that quantd adds starts with this.
pub const PREFIX: &str = "quantd:";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub weights: BTreeMap<String, CodedWeight>,
    /// These nodes give a value of the float graph. Each has the steps that would compute it there.
    /// Any other node that was added has no place in that graph.
    pub nodes: BTreeMap<String, Vec<Step>>,
    /// The original nodes read or write these added values in place of the float graph's.
    pub values: BTreeMap<String, String>,
}

/// An operator without attributes, its inputs, and its output.
pub type Step = (String, Vec<String>, String);

#[derive(Clone, Serialize, Deserialize)]
pub struct CodedWeight {
    /// This is the value's name in the float graph.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// The codes have a row for each output. If the float matrix has a column instead, this is true.
    pub is_transposed: bool,
    pub rows: u64,
    /// This is present for codes of 4 bits. Those of 8 bits have a scale for each row.
    pub group_size: Option<u64>,
}

impl Default for Manifest {
    fn default() -> Self {
        let (weights, nodes, values) = Default::default();
        Self { version: VERSION, weights, nodes, values }
    }
}

pub fn part_name(label: &str, part: Part) -> String {
    format!("{PREFIX}{label}:{}", if part == Part::Data { "codes" } else { "scales" })
}

/// Codes of 4 bits are laid out as `MatMulNBits` takes them: plus 8, and the low half of a byte first.
pub fn layout(matrix: [u64; 2], group_size: Option<u64>, dtype: Dtype) -> Layout {
    let nibbles = Packing { offset_binary: true, ..Packing::dense(4, 1) };
    let is_half = group_size.is_some() && dtype == Dtype::F16;
    Layout {
        value: group_size.map_or(ValueType::Q8S, |_| ValueType::Q4F),
        shape: matrix.to_vec(),
        block: vec![1, group_size.unwrap_or(matrix[1])],
        scale: if is_half { ScaleType::F16 } else { ScaleType::F32 },
        global: GlobalScale::None,
        zero_point: false,
        minimum: false,
        packing: group_size.map_or(Packing::BYTES, |_| nibbles),
    }
}

/// Joins codes with their scales, as a matrix. Returns `None` if they do not suit the layout.
pub fn coded_matrix(layout: Layout, codes: &Constant, scales: &Constant) -> Option<Tensor> {
    layout.check().ok()?;
    let (codes, scales) = (codes.source()?, scales.source()?);
    if (codes.size(), scales.size()) != (layout.code_bytes(), layout.scale_bytes()) {
        return None;
    }
    let (shape, bytes) = (layout.shape.clone(), codes.size() + scales.size());
    let view =
        |source: &Arc<_>, bits, axes| View { source: Arc::clone(source), offset: 0, bits, axes };
    let quantized = Quantized {
        scheme: format!("int{}", layout.value.bits()),
        codes: view(codes, 8, Axis::row_major(&layout.stored_shape())),
        scales: view(scales, layout.scale.bits(), layout.scale_axes_by_line()),
        zero_points: None,
        minimums: None,
        global: None,
        layout,
    };
    Some(Tensor::new(
        String::new(),
        shape,
        Dtype::F32,
        Storage::Quantized(Arc::new(quantized)),
        bytes,
    ))
}

impl CodedWeight {
    fn tensor(&self, label: &str, parts: [&Constant; 2], bands: &Arc<BandCache>) -> Option<Tensor> {
        let elements = check_name_and_shape(label, &self.shape).ok()?;
        let matrix = [self.rows, elements.checked_div(self.rows)?];
        let is_float =
            FloatType::for_reading(self.dtype).is_some_and(|it| it.dtype() == self.dtype);
        (is_float && matrix[0] * matrix[1] == elements).then_some(())?;
        let mut tensor =
            coded_matrix(layout(matrix, self.group_size, self.dtype), parts[0], parts[1])?;
        if self.is_transposed {
            tensor.decoded_from = tensor.scheme().map(Into::into);
            tensor.storage = Storage::Decoded(bands.transpose(tensor.values().ok()?.0, matrix));
        }
        Some(Tensor {
            name: label.to_owned(),
            shape: self.shape.clone(),
            dtype: self.dtype,
            ..tensor
        })
    }
}

impl Manifest {
    /// Returns `None` for a model that has none, or one of another version.
    pub fn of(model: &Model) -> Option<Self> {
        let text = model.rest.entry(METADATA, KEY)?.text(SECOND)?;
        serde_json::from_str(text).ok().filter(|found: &Self| found.version == VERSION)
    }

    pub fn add_to(&self, model: &mut Model) {
        let text = serde_json::to_string(self).expect("its keys are text");
        model.rest.add_entry(METADATA, KEY, Value::text(&text));
    }

    /// Returns the float graph, in which the quantized weights have labels and no data, and those
    /// weights. Returns `None` if the graph has been edited so that it no longer suits the manifest.
    pub fn restore(&self, quantized: &Model) -> Result<Option<(Model, Vec<Tensor>)>> {
        let mut model = quantized.clone();
        model.rest.remove_entry(METADATA, KEY);
        let (mut tensors, mut restored_nodes) = (Vec::new(), 0);
        let bands = Arc::default();
        model.graph.change_each(&mut |graph| {
            tensors.extend(self.restore_weights(graph, &bands));
            restored_nodes += self.restore_nodes(graph);
            Ok(())
        })?;
        let is_whole = tensors.len() == self.weights.len() && restored_nodes == self.nodes.len();
        Ok(is_whole.then_some((model, tensors)))
    }

    fn restore_weights(&self, graph: &mut Graph, bands: &Arc<BandCache>) -> Vec<Tensor> {
        let stored = std::mem::take(&mut graph.constants);
        let by_name: HashMap<_, _> = stored.iter().map(|it| (&it.name, it)).collect();
        let mut tensors = Vec::new();
        let mut restore = |codes: &Constant, name: &str| {
            let label = name.strip_suffix(":codes")?;
            let weight = self.weights.get(label)?;
            let scales = by_name.get(&part_name(label, Part::Scales))?;
            tensors.push(weight.tensor(label, [codes, scales], bands)?);
            Some(Constant {
                name: weight.name.clone(),
                label: Some(label.to_owned()),
                data_type: super::fields::data_type_of(weight.dtype),
                shape: weight.shape.clone(),
                data: None,
                rest: codes.rest.clone(),
            })
        };
        graph.constants.extend(stored.iter().filter_map(|it| match it.name.strip_prefix(PREFIX) {
            Some(name) => restore(it, name),
            None => Some(it.clone()),
        }));
        tensors
    }

    /// Returns how many of the manifest's nodes were in this graph.
    fn restore_nodes(&self, graph: &mut Graph) -> usize {
        let mut count = 0;
        for mut node in std::mem::take(&mut graph.nodes) {
            if !node.name.starts_with(PREFIX) {
                let Node { inputs, outputs, .. } = Arc::make_mut(&mut node);
                for name in inputs.iter_mut().chain(outputs) {
                    *name = self.values.get(name).unwrap_or(name).clone();
                }
                graph.nodes.push(node);
            } else if let Some(steps) = self.nodes.get(&node.name) {
                count += 1;
                graph.nodes.extend(steps.iter().map(|(op, inputs, output)| {
                    let (op, inputs, outputs) = (op.clone(), inputs.clone(), vec![output.clone()]);
                    Arc::new(Node {
                        op,
                        inputs,
                        outputs,
                        rest: node.rest.clone(),
                        ..Node::default()
                    })
                }));
            }
        }
        count
    }
}
