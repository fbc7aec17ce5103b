//! Convolutions in integers, as pairs of `QuantizeLinear` and `DequantizeLinear` with fixed scales (QDQ).
//!
//! ONNX Runtime fuses a node with the pairs around it. A convolution thus needs a pair on its input,
//! and one on its output, after any ReLU. The sums and pools between two convolutions get theirs
//! that way too, so a whole network stays in integers.

use std::collections::{BTreeSet, HashMap};

use safetensors::Dtype;

use super::network::{Network, Site};
use crate::engine::containers::onnx::{Builder, Constant, MICROSOFT, Node};
use crate::engine::io::Piece;

/// Before this version, only ONNX Runtime's own `DequantizeLinear` has a scale for each channel.
const PER_CHANNEL_OPSET: u64 = 13;
/// A bias is stored in 32 bits, in units of the product of the two scales. It takes at most so many.
const MAX_BIAS_UNITS: f32 = (1 << 30) as f32;
const MIN_SCALE: f32 = 1e-18;

/// Maps a value to the least and the greatest number that its codes have to hold.
pub type Ranges = HashMap<String, [f32; 2]>;

/// Returns the node's output, or that of the activation which the runtime fuses with it.
fn activated_output<'a>(network: &'a Network, node: &'a Node) -> &'a str {
    let reader = network.sole_reader(&node.outputs[0]);
    let activation = reader.filter(|reader| matches!(reader.standard_op(), "Relu" | "Clip"));
    &activation.unwrap_or(node).outputs[0]
}

/// A graph's outputs are never rounded: boxes and scores may share one. A convolution that is
/// followed by a batch norm is faster in floats, where the runtime fuses the two.
pub fn can_round_around(network: &Network, site: &Site) -> bool {
    let reader = network.sole_reader(&site.node.outputs[0]).map(Node::standard_op);
    !site.is_nested
        && reader != Some("BatchNormalization")
        && !network.returns(activated_output(network, &site.node))
}

/// Lists the values that need a range if these convolutions, or any part of them, compute in integers.
pub fn rounded_values(network: &Network, convolutions: &[&Node]) -> BTreeSet<String> {
    let around =
        |node: &&Node| [&node.inputs[0], activated_output(network, node)].map(str::to_owned);
    convolutions.iter().flat_map(around).collect()
}

/// Finds the values that are rounded for all their readers, each with the value whose range it takes.
pub fn rounded_in_place(network: &Network, convolutions: &[&Node]) -> HashMap<String, String> {
    let own = |value: &str| (value.to_owned(), value.to_owned());
    let outputs = convolutions.iter().map(|node| activated_output(network, node));
    let mut rounded: HashMap<_, _> = outputs.map(own).collect();
    let inputs = BTreeSet::from_iter(convolutions.iter().map(|node| node.inputs[0].as_str()));
    for node in network.model.graph.nodes.iter().filter(|it| it.outputs.len() == 1) {
        let Some(first) = node.input(0).and_then(|input| rounded.get(input)) else { continue };
        let (output, range) = match node.standard_op() {
            _ if !node.inputs.iter().all(|input| rounded.contains_key(input)) => continue,
            "Add" => own(activated_output(network, node)),
            "AveragePool" | "Concat" => own(&node.outputs[0]),
            // With one scale on both sides, a maximum is taken of the codes themselves.
            "MaxPool" => (node.outputs[0].clone(), first.clone()),
            _ => continue,
        };
        if inputs.contains(output.as_str()) && !network.returns(&output) {
            rounded.insert(output, range);
        }
    }
    rounded
}

/// Returns the scale and the zero point of unsigned bytes. Before a job has measured the range, any
/// will do, since a plan needs only the size.
fn scale_and_zero_point(range: Option<&[f32; 2]>) -> (f32, u8) {
    let [low, high] = range.map_or([0.0, 1.0], |[low, high]| [low.min(0.0), high.max(0.0)]);
    // A `Clip` is fused only if the codes stay within it, which a scale that rounds up would miss.
    let scale = ((high - low) / 255.0).next_down().max(MIN_SCALE);
    (scale, (-low / scale).round() as u8)
}

/// Adds a constant that no other node shares, so that the file's size does not depend on its value.
fn own_scalar(builder: &mut Builder, dtype: Dtype, bytes: &[u8]) -> String {
    let name = builder.names.next();
    builder.graph.constants.push(Constant::new(
        name.clone(),
        dtype,
        &[],
        Piece::literal(bytes.to_vec()),
    ));
    name
}

/// A value that has passed through a pair.
#[derive(Clone)]
pub struct Rounded {
    pub value: String,
    scale: String,
}

pub fn round(builder: &mut Builder, value: &str, range: Option<&[f32; 2]>) -> Rounded {
    let (scale, zero_point) = scale_and_zero_point(range);
    let scale = own_scalar(builder, Dtype::F32, &scale.to_le_bytes());
    let zero_point = own_scalar(builder, Dtype::U8, &[zero_point]);
    let codes = builder.op("QuantizeLinear", &[value, &scale, &zero_point]);
    Rounded { value: builder.op("DequantizeLinear", &[&codes, &scale, &zero_point]), scale }
}

pub struct Kernel<'a> {
    pub codes: &'a str,
    pub scales: &'a str,
    pub channels: u64,
    pub bias: Option<&'a str>,
}

impl Kernel<'_> {
    /// Returns a convolution's inputs. The runtime folds all that leads up to the `DequantizeLinear`s.
    pub fn inputs(&self, builder: &mut Builder, input: &Rounded, opset: u64) -> Vec<String> {
        let domain = if opset < PER_CHANNEL_OPSET { MICROSOFT } else { "" };
        let decode = |builder: &mut Builder, inputs: &[&str]| {
            builder.add(Node::new("DequantizeLinear", inputs).in_domain(domain).with_int("axis", 0))
        };
        let zeros = builder.constant(Dtype::I8, &[self.channels], vec![0; self.channels as usize]);
        let Some(bias) = self.bias else {
            return vec![input.value.clone(), decode(builder, &[self.codes, self.scales, &zeros])];
        };
        // A channel that training has switched off has next to no scale, and its bias would overflow.
        let [units, floor] = [MAX_BIAS_UNITS, MIN_SCALE].map(|value| builder.float(value));
        let magnitudes = builder.op("Abs", &[bias]);
        let reach = builder.op("Mul", &[&input.scale, &units]);
        let least = builder.op("Div", &[&magnitudes, &reach]);
        let scales = builder.op("Max", &[self.scales, &least, &floor]);
        let steps = builder.op("Mul", &[&input.scale, &scales]);
        let exact = builder.op("Div", &[bias, &steps]);
        let nearest = builder.op("Round", &[&exact]);
        let bias_codes = builder.cast(&nearest, Dtype::I32);
        let weights = decode(builder, &[self.codes, &scales, &zeros]);
        vec![input.value.clone(), weights, decode(builder, &[&bias_codes, &steps])]
    }
}
