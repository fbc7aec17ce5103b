//! Puts a weight's codes and scales in a graph, and adds the nodes that compute with them.
//!
//! A node whose inputs are all constants costs no time, since the runtime folds it as it loads.

use safetensors::Dtype;

use super::forms::Form;
use super::network::{Use, Weight};
use crate::engine::containers::onnx::manifest::{CodedWeight, part_name};
use crate::engine::containers::onnx::{Builder, Constant, MICROSOFT, Node};
use crate::engine::io::{Content, Part, Piece};
use crate::engine::scheme::Layout;

/// This lets `MatMulNBits` round each group of its input to 8 bits, which is its fastest kernel.
const INTEGER_ACCURACY: i64 = 4;

pub struct StoredWeight {
    pub form: Form,
    pub described: CodedWeight,
    pub codes: String,
    pub scales: String,
    /// The codes with a column for each output, if a product takes them so.
    transposed_codes: String,
    /// The scales as a column, if a lookup takes them so.
    scale_column: String,
    matrix: [u64; 2],
}

/// The input of a product in integers. Each row is divided by its own peak before all are rounded
/// with one scale: a few huge tokens would otherwise leave the others only a few levels.
#[derive(Clone)]
pub struct RoundedRows {
    codes: String,
    scale: String,
    zero_point: String,
    peaks: String,
}

impl RoundedRows {
    pub fn new(builder: &mut Builder, input: &str, opset: u64) -> Self {
        let peaks = builder.row_peaks(input, opset);
        let even = builder.op("Div", &[input, &peaks]);
        let [codes, scale, zero_point] =
            builder.add_with_outputs(Node::new("DynamicQuantizeLinear", &[&even]));
        Self { codes, scale, zero_point, peaks }
    }
}

impl StoredWeight {
    /// Adds the codes and the scales of the plan's tensor `index`, in place of the float `constant`.
    pub fn add(
        builder: &mut Builder,
        constant: &Constant,
        (index, weight): (usize, &Weight),
        (form, layout): (Form, &Layout),
    ) -> Self {
        let matrix @ [rows, cols] = weight.matrix();
        let group_size = (form == Form::Nibbles).then(|| layout.block_columns());
        let (dtype, code_shape, scale_shape) = match group_size {
            None if weight.is_transposed() => (Dtype::I8, matrix.to_vec(), vec![rows]),
            None => (Dtype::I8, constant.shape.clone(), vec![rows]),
            Some(size) if weight.has(Use::Lookup) => {
                (Dtype::U8, vec![rows, cols / 2], vec![rows, cols / size])
            }
            Some(size) => (Dtype::U8, vec![rows, cols / size, size / 2], vec![rows, cols / size]),
        };
        let part = |part, dtype, shape: &[u64], bytes| {
            let piece = Piece { bytes, content: Content::Tensor(index, part) };
            Constant::new(part_name(&weight.tensor.name, part), dtype, shape, piece)
        };
        let codes = part(Part::Data, dtype, &code_shape, layout.code_bytes());
        let codes = Constant { rest: constant.rest.clone(), ..codes };
        let scales = part(Part::Scales, layout.scale.dtype(), &scale_shape, layout.scale_bytes());
        let mut stored = Self {
            form,
            described: CodedWeight {
                name: constant.name.clone(),
                dtype: weight.tensor.dtype,
                shape: constant.shape.clone(),
                is_transposed: weight.is_transposed(),
                rows,
                group_size,
            },
            codes: codes.name.clone(),
            scales: scales.name.clone(),
            transposed_codes: String::new(),
            scale_column: String::new(),
            matrix,
        };
        builder.graph.constants.extend([codes, scales]);
        if form == Form::Integers && weight.has(Use::Product) {
            stored.transposed_codes = builder.op("Transpose", &[&stored.codes]);
        }
        if form != Form::Nibbles && weight.has(Use::Lookup) {
            stored.scale_column = stored.scales_in_shape(builder, &[rows, 1]);
        }
        stored
    }

    fn scales_in_shape(&self, builder: &mut Builder, shape: &[u64]) -> String {
        let shape = builder.integers(&Vec::from_iter(shape.iter().map(|&size| size as i64)));
        builder.op("Reshape", &[&self.scales, &shape])
    }

    /// Multiplies bytes by their scales, and gives the result the weight's type.
    fn decode_bytes(&self, builder: &mut Builder, codes: &str, scales: &str) -> String {
        let levels = builder.cast(codes, Dtype::F32);
        let values = builder.op("Mul", &[&levels, scales]);
        match self.described.dtype {
            Dtype::F32 => values,
            dtype => builder.cast(&values, dtype),
        }
    }

    /// Computes the float weight, under its own name.
    pub fn decode(&self, builder: &mut Builder, weight: &Weight) {
        let CodedWeight { name, shape, is_transposed, rows, .. } = &self.described;
        let mut column = if *is_transposed { vec![*rows, 1] } else { shape.clone() };
        column[weight.row_axes()..].fill(1);
        let scales = self.scales_in_shape(builder, &column);
        let values = self.decode_bytes(builder, &self.codes, &scales);
        if *is_transposed {
            builder.op("Transpose", &[&values]);
        }
        builder.finish_as(name);
    }

    fn with_nibbles(&self, node: Node) -> Node {
        let group_size = self.described.group_size.unwrap_or_default();
        node.in_domain(MICROSOFT).with_int("bits", 4).with_int("block_size", group_size as i64)
    }

    pub fn look_up(&self, builder: &mut Builder, indices: &str) {
        if self.form == Form::Nibbles {
            let node = Node::new("GatherBlockQuantized", &[&self.codes, indices, &self.scales]);
            builder.add(
                self.with_nibbles(node).with_int("gather_axis", 0).with_int("quantize_axis", 1),
            );
        } else {
            let [codes, scales] =
                [&self.codes, &self.scale_column].map(|it| builder.op("Gather", &[it, indices]));
            self.decode_bytes(builder, &codes, &scales);
        }
    }

    pub fn multiply_nibbles(&self, builder: &mut Builder, input: &str) {
        let [outputs, inputs] = self.matrix.map(|size| size as i64);
        let node = self.with_nibbles(Node::new("MatMulNBits", &[input, &self.codes, &self.scales]));
        builder.add(
            node.with_int("K", inputs)
                .with_int("N", outputs)
                .with_int("accuracy_level", INTEGER_ACCURACY),
        );
    }

    /// ONNX Runtime fuses all but the last of these nodes into one.
    pub fn multiply_integers(&self, builder: &mut Builder, input: &RoundedRows) {
        let sums =
            builder.op("MatMulInteger", &[&input.codes, &self.transposed_codes, &input.zero_point]);
        let levels = builder.cast(&sums, Dtype::F32);
        let scales = builder.op("Mul", &[&input.scale, &self.scales]);
        let even = builder.op("Mul", &[&levels, &scales]);
        builder.op("Mul", &[&even, &input.peaks]);
    }
}
