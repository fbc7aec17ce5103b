//! Reads a model. Only the messages that quantd uses, or that can hold a tensor, are looked into.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::fields::{self, FIRST, SECOND, attribute, function, graph, node, tensor};
use super::model::{Constant, Graph, Message, Model, Node, Value, ValueInfo};
use super::order;
use super::wire::{Field, WireReader, damaged};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::containers::truncated;
use crate::engine::io::{Piece, Source, window};
use crate::engine::tensor::check_name_and_shape;

/// Protocol Buffers allow this too. A graph within a node takes three levels.
const MAX_DEPTH: usize = 100;
/// A tensor of up to this size is read with the graph.
const INLINE_BYTES: u64 = 1024;
/// From this version on, an initializer need not be listed as an input.
const FREE_INITIALIZERS: u64 = 4;

/// Finds a file of external data by its path from the model's folder.
pub type Resolver<'a> = &'a mut dyn FnMut(&str) -> Option<Arc<dyn Source>>;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    TrainingInfo,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// A message that holds no other.
    Flat,
}

impl Kind {
    fn of_field(self, number: u32) -> Option<Self> {
        use fields::model;
        Some(match (self, number) {
            (Self::Model, model::GRAPH)
            | (Self::TrainingInfo, FIRST | SECOND)
            | (Self::Attribute, attribute::GRAPH | attribute::GRAPHS) => Self::Graph,
            (Self::Model, model::TRAINING_INFO) => Self::TrainingInfo,
            (Self::Model, model::FUNCTIONS) => Self::Function,
            (Self::Graph, graph::NODE) | (Self::Function, function::NODE) => Self::Node,
            (Self::Node, node::ATTRIBUTE) | (Self::Function, function::ATTRIBUTE) => {
                Self::Attribute
            }
            (Self::Graph, graph::INITIALIZER)
            | (Self::Attribute, attribute::TENSOR | attribute::TENSORS)
            | (Self::SparseTensor, FIRST | SECOND) => Self::Tensor,
            (Self::Graph, graph::SPARSE_INITIALIZER)
            | (Self::Attribute, attribute::SPARSE_TENSOR | attribute::SPARSE_TENSORS) => {
                Self::SparseTensor
            }
            (Self::Graph, graph::INPUT | graph::OUTPUT) => Self::ValueInfo,
            (Self::ValueInfo, SECOND) => Self::Type,
            (Self::Type, FIRST) => Self::TensorType,
            (Self::TensorType, SECOND) => Self::Shape,
            (Self::Shape, FIRST)
            | (Self::Model, model::OPSET_IMPORT | model::METADATA)
            | (Self::Tensor, tensor::EXTERNAL_DATA) => Self::Flat,
            _ => return None,
        })
    }
}

/// A model starts with its version, and goes on with another of its own fields.
pub fn is_onnx(start: &[u8]) -> bool {
    matches!(start, [0x08, 1..=31, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..])
}

pub fn read(source: &Arc<dyn Source>, resolve: Resolver) -> Result<Model> {
    let mut reader = Reader { wire: WireReader::new(source), resolve, nodes: 0 };
    let mut rest = reader.message(0..source.size(), Kind::Model, 0)?;
    let ir_version = take_number(&mut rest, fields::model::IR_VERSION);
    let Ok([Value::Graph(graph)]) = <[Value; 1]>::try_from(rest.take(fields::model::GRAPH)) else {
        return Err(damaged("it does not have exactly one graph"));
    };
    let mut model = Model { ir_version: ir_version.max(FREE_INITIALIZERS), graph: *graph, rest };
    if model.opset() == 0 {
        return Err(damaged("it names no version of ONNX's operators, so it may be cut short"));
    }
    if ir_version < FREE_INITIALIZERS {
        // In the later version, these inputs would let a caller replace the weights.
        model.graph.change_each(&mut |Graph { inputs, constants, .. }| {
            let names = BTreeSet::from_iter(constants.iter().map(|it| &it.name));
            inputs.retain(|input| !names.contains(&input.name));
            Ok(())
        })?;
    }
    Ok(model)
}

/// Lists the files of external data that a model names, by their paths from its folder.
pub fn external_paths(source: &Arc<dyn Source>) -> Result<BTreeSet<String>> {
    struct Unread;
    impl Source for Unread {
        fn size(&self) -> u64 {
            u64::MAX
        }

        fn read_at(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }
    let mut paths = BTreeSet::new();
    read(source, &mut |path| {
        paths.insert(path.to_owned());
        Some(Arc::new(Unread))
    })?;
    Ok(paths)
}

struct Reader<'a, 'r> {
    wire: WireReader<'a>,
    resolve: Resolver<'r>,
    nodes: usize,
}

fn take_number(message: &mut Message, number: u32) -> u64 {
    let found = message.number(number).unwrap_or(0);
    message.take(number);
    found
}

fn take_texts(message: &mut Message, number: u32) -> Result<Vec<String>> {
    let text = |value| match value {
        Value::Bytes(bytes) => String::from_utf8(bytes.to_vec()).ok(),
        _ => None,
    };
    let texts: Option<_> = message.take(number).into_iter().map(text).collect();
    texts.ok_or_else(|| damaged("a name is not text in UTF-8"))
}

fn take_text(message: &mut Message, number: u32) -> Result<String> {
    Ok(take_texts(message, number)?.pop().unwrap_or_default())
}

fn take_messages(message: &mut Message, number: u32) -> impl Iterator<Item = Message> + use<> {
    message.take(number).into_iter().filter_map(|value| match value {
        Value::Message(inner) => Some(inner),
        _ => None,
    })
}

impl Reader<'_, '_> {
    fn message(&mut self, mut rest: Range<u64>, kind: Kind, depth: usize) -> Result<Message> {
        if depth > MAX_DEPTH {
            let message = format!("its messages are nested more than {MAX_DEPTH} deep");
            return Err(Fault::LimitExceeded.because(message));
        }
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let (number, field) = self.wire.field(&mut rest)?;
            let value = match (field, kind.of_field(number)) {
                (Field::Delimited(range), Some(inner)) => self.nested(range, inner, depth + 1)?,
                (_, Some(_)) => {
                    return Err(damaged(format!(
                        "the field before byte {} is no message",
                        rest.start
                    )));
                }
                (Field::Delimited(range), None) => self.delimited(range, kind, number)?,
                (Field::Varint(number), None) => Value::Varint(number),
                (Field::Fixed32(bytes), None) => Value::Fixed32(bytes),
                (Field::Fixed64(bytes), None) => Value::Fixed64(bytes),
            };
            fields.push((number, value));
        }
        Ok(Message(fields))
    }

    fn nested(&mut self, range: Range<u64>, kind: Kind, depth: usize) -> Result<Value> {
        let message = self.message(range, kind, depth)?;
        Ok(match kind {
            Kind::Graph => Value::Graph(Box::new(self.graph(message)?)),
            Kind::Tensor => Value::Tensor(Box::new(self.constant(message)?)),
            _ => Value::Message(message),
        })
    }

    /// Packed floats are the same bytes as raw ones.
    fn delimited(&mut self, range: Range<u64>, kind: Kind, number: u32) -> Result<Value> {
        let is_data =
            kind == Kind::Tensor && [tensor::RAW_DATA, tensor::FLOAT_DATA].contains(&number);
        Ok(match (is_data, range.end - range.start) {
            (false, _) => Value::Bytes(self.wire.bytes(range)?.into()),
            (true, ..=INLINE_BYTES) => Value::Data(Arc::new(self.wire.bytes(range)?.to_vec())),
            (true, _) => Value::Data(window(self.wire.source, range)),
        })
    }

    fn graph(&mut self, mut rest: Message) -> Result<Graph> {
        let mut constants = Vec::new();
        for value in rest.take(graph::INITIALIZER) {
            constants.extend(if let Value::Tensor(constant) = value {
                Some(*constant)
            } else {
                None
            });
        }
        let mut nodes = Vec::new();
        for message in take_messages(&mut rest, graph::NODE) {
            let node = self.node(message)?;
            match matrix_in(&node) {
                Some(matrix) => constants.push(matrix),
                None => nodes.push(Arc::new(node)),
            }
        }
        let mut values = |number| {
            let value = |mut rest| Ok(ValueInfo { name: take_text(&mut rest, FIRST)?, rest });
            take_messages(&mut rest, number).map(value).collect::<Result<Vec<_>>>()
        };
        let (inputs, outputs) = (values(graph::INPUT)?, values(graph::OUTPUT)?);
        Ok(Graph { nodes: order::sorted(nodes)?, constants, inputs, outputs, rest })
    }

    fn node(&mut self, mut rest: Message) -> Result<Node> {
        self.nodes += 1;
        let domain = take_text(&mut rest, node::DOMAIN)?;
        Ok(Node {
            number: self.nodes,
            name: take_text(&mut rest, node::NAME)?,
            op: take_text(&mut rest, node::OP_TYPE)?,
            domain: if domain == "ai.onnx" { String::new() } else { domain },
            inputs: take_texts(&mut rest, node::INPUT)?,
            outputs: take_texts(&mut rest, node::OUTPUT)?,
            attributes: take_messages(&mut rest, node::ATTRIBUTE).collect(),
            rest,
        })
    }

    fn constant(&mut self, mut rest: Message) -> Result<Constant> {
        let name = take_text(&mut rest, tensor::NAME)?;
        let data_type = take_number(&mut rest, tensor::DATA_TYPE);
        let shape = rest.numbers(tensor::DIMS);
        rest.take(tensor::DIMS);
        let elements = check_name_and_shape(&name, &shape)?;
        let dtype = fields::dtype_of(data_type);
        let bytes = dtype.map(|dtype| elements * dtype.bitsize() as u64 / 8);
        let own = self.own_data(&mut rest, dtype)?;
        let is_external = take_number(&mut rest, tensor::DATA_LOCATION) == tensor::EXTERNAL;
        let data = if is_external { Some(self.external(&name, &rest, bytes)?) } else { own };
        rest.take(tensor::EXTERNAL_DATA);
        let is_weights = matches!(dtype, Some(Dtype::F32 | Dtype::F16 | Dtype::BF16));
        let found = data.as_ref().map(|data| data.size()).or(is_weights.then_some(0));
        if let Some(((found, bytes), dtype)) = found.zip(bytes).zip(dtype)
            && found != bytes
        {
            return Err(Fault::InvalidOffsets.because(format!(
                "tensor `{}` has {found} bytes, but {dtype} {shape:?} takes {bytes}",
                excerpt(&name)
            )));
        }
        Ok(Constant { name, label: None, data_type, shape, data: data.map(Piece::copy_of), rest })
    }

    /// Takes the values out of a tensor's fields, if they are raw or are floats.
    fn own_data(
        &mut self,
        rest: &mut Message,
        dtype: Option<Dtype>,
    ) -> Result<Option<Arc<dyn Source>>> {
        let floats = rest.take(tensor::FLOAT_DATA);
        let raw = rest.take(tensor::RAW_DATA).pop();
        let mut bytes = Vec::new();
        match (raw, &floats[..]) {
            (Some(Value::Data(data)), _) => return Ok(Some(data)),
            (_, [Value::Data(data)]) => return Ok(Some(data.clone())),
            (_, []) if matches!(dtype, Some(Dtype::F16 | Dtype::BF16)) => {
                let halves = rest.numbers(tensor::INT32_DATA);
                rest.take(tensor::INT32_DATA);
                bytes.extend(halves.into_iter().flat_map(|bits| (bits as u16).to_le_bytes()));
            }
            (_, unpacked) => {
                for value in unpacked {
                    let Value::Fixed32(float) = value else {
                        return Err(damaged("a tensor's floats are in several pieces"));
                    };
                    bytes.extend(float);
                }
            }
        }
        self.wire.hold(bytes.len() as u64)?;
        Ok((!bytes.is_empty()).then(|| Arc::new(bytes) as Arc<dyn Source>))
    }

    /// `bytes` is the size that the tensor's type and shape give, if its type is known.
    fn external(
        &mut self,
        name: &str,
        fields: &Message,
        bytes: Option<u64>,
    ) -> Result<Arc<dyn Source>> {
        let name = excerpt(name);
        let text = |key| fields.entry(tensor::EXTERNAL_DATA, key)?.text(SECOND);
        let number = |key| {
            let parsed = text(key).map(|text| text.trim().parse::<u64>()).transpose();
            parsed.map_err(|_| damaged(format!("the {key} of tensor `{name}` is not a number")))
        };
        let location = text("location").unwrap_or_default();
        let shown = excerpt(location);
        let path = within_folder(location).ok_or_else(|| {
            damaged(format!(
                "tensor `{name}` is at `{shown}`, which is not a path within the model's folder"
            ))
        })?;
        let file = (self.resolve)(&path).ok_or_else(|| {
            Fault::MissingShards.because(format!(
                "tensor `{name}` is in `{shown}`, which is missing; send that file with the model"
            ))
        })?;
        let start = number("offset")?.unwrap_or(0);
        let length = number("length")?.filter(|&length| length > 0).or(bytes);
        let end = length.map_or(file.size().max(start), |length| start.saturating_add(length));
        if end > file.size() {
            return Err(truncated(file.size(), end).in_file(&path));
        }
        Ok(window(&file, start..end))
    }
}

/// Returns `None` for a path that is absolute, or that goes through a parent.
fn within_folder(location: &str) -> Option<String> {
    let parts = Vec::from_iter(location.split(['/', '\\']).filter(|part| *part != "."));
    let is_inside = |part: &&str| !["", ".."].contains(part) && !part.ends_with(':');
    (!parts.is_empty() && parts.iter().all(is_inside)).then(|| parts.join("/"))
}

/// Some exporters put weights in `Constant` nodes. They are read as the initializers that they amount to.
fn matrix_in(node: &Node) -> Option<Constant> {
    let ([output], "Constant") = (&node.outputs[..], node.standard_op()) else { return None };
    let Value::Tensor(constant) = node.attribute("value")?.all(attribute::TENSOR).next()? else {
        return None;
    };
    let is_float = matches!(constant.dtype()?, Dtype::F32 | Dtype::F16 | Dtype::BF16);
    (is_float && constant.shape.len() > 1)
        .then(|| Constant { name: output.clone(), ..(**constant).clone() })
}
