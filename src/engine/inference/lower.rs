//! Spells the operators that quantd writes, and the embedded runtime lacks, in ones that it has.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use safetensors::Dtype;

use crate::engine::base::error::Result;
use crate::engine::containers::onnx::manifest::{self, PREFIX};
use crate::engine::containers::onnx::{Builder, Constant, Model, Names, Node};
use crate::engine::io::Piece;

const BYTE_REACH: f32 = 127.0;

/// The constants of the `model` have their data.
pub fn lower(model: &mut Model) -> Result<()> {
    let (names, opset) = (Names::new("lowered:"), model.opset());
    // A nested graph may read the constants of the graphs around it, which are met first.
    let (mut added, mut kernels) = (HashMap::new(), HashMap::new());
    model.graph.change_each(&mut |graph| {
        let own = graph.constants.iter().filter(|it| it.name.starts_with(PREFIX));
        added.extend(own.map(|it| (it.name.clone(), it.clone())));
        let shaped = graph.constants.iter().filter(|it| it.shape.len() > 2);
        kernels.extend(shaped.map(|it| (it.name.clone(), it.shape[2..].to_vec())));
        let nodes = std::mem::take(&mut graph.nodes);
        let builder = &mut Builder::new(graph, &names);
        for node in nodes {
            let node = with_kernel_shape(node, &mut kernels);
            match node.op.as_str() {
                "MatMulNBits" => {
                    let weights = decoded(builder, &node, &added, 1)?;
                    let columns = builder.op("Transpose", &[&weights]);
                    let input = rounded_in_groups(builder, &node, opset);
                    builder.op("MatMul", &[&input, &columns]);
                }
                "GatherBlockQuantized" => {
                    let weights = decoded(builder, &node, &added, 0)?;
                    builder.op("Gather", &[&weights, &node.inputs[1]]);
                }
                "DequantizeLinear" => _ = builder.add(Node::clone(&node).in_domain("")),
                _ => {
                    builder.graph.nodes.push(node);
                    continue;
                }
            }
            builder.finish_as(&node.outputs[0]);
        }
        Ok(())
    })
}

/// The runtime counts a convolution's axes by its `kernel_shape`, which ONNX lets it leave out.
/// `kernels` has the sizes of the weights, and follows each through the nodes that decode it.
fn with_kernel_shape(node: Arc<Node>, kernels: &mut HashMap<String, Vec<u64>>) -> Arc<Node> {
    let kernel = |slot| kernels.get(node.input(slot)?).cloned();
    match (node.op.as_str(), kernel(0), kernel(1)) {
        ("Cast" | "DequantizeLinear" | "Identity" | "Mul", Some(sizes), _) => {
            kernels.extend(node.outputs.first().map(|output| (output.clone(), sizes)));
        }
        ("Conv" | "ConvTranspose", _, Some(sizes)) if node.attribute("kernel_shape").is_none() => {
            let sizes = Vec::from_iter(sizes.into_iter().map(|size| size as i64));
            return Arc::new(Node::clone(&node).with_ints("kernel_shape", &sizes));
        }
        _ => {}
    }
    node
}

/// Adds the floats that a node's codes stand for. Both operators take their scales third.
fn decoded(
    builder: &mut Builder,
    node: &Node,
    added: &HashMap<String, Constant>,
    codes_slot: usize,
) -> Result<String> {
    let decode = || {
        let (codes, scales) = (added.get(node.input(codes_slot)?)?, added.get(node.input(2)?)?);
        let (&[rows, groups], group_size) = (&scales.shape[..], node.int("block_size")? as u64)
        else {
            return None;
        };
        let layout =
            manifest::layout([rows, groups * group_size], Some(group_size), scales.dtype()?);
        manifest::coded_matrix(layout, codes, scales)
    };
    let matrix =
        decode().ok_or_else(|| io::Error::other("a node's codes are not as quantd writes them"))?;
    let (name, values) = (builder.names.next(), Piece::copy_of(matrix.values()?.0.source));
    builder.graph.constants.push(Constant::new(name.clone(), Dtype::F32, &matrix.shape, values));
    Ok(name)
}

/// `MatMulNBits` rounds each group of its input to 8 bits.
fn rounded_in_groups(builder: &mut Builder, node: &Node, opset: u64) -> String {
    let input = &node.inputs[0];
    let (grouped_shape, reach) =
        (builder.integers(&[-1, node.int("block_size").unwrap_or(1)]), builder.float(BYTE_REACH));
    let groups = builder.op("Reshape", &[input, &grouped_shape]);
    let peaks = builder.row_peaks(&groups, opset);
    let steps = builder.op("Div", &[&peaks, &reach]);
    let exact = builder.op("Div", &[&groups, &steps]);
    let levels = builder.op("Round", &[&exact]);
    let rounded = builder.op("Mul", &[&levels, &steps]);
    let shape = builder.op("Shape", &[input]);
    builder.op("Reshape", &[&rounded, &shape])
}
