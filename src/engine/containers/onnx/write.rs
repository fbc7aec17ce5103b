//! Lays a model out as pieces. Every length is known beforehand, so the file can be streamed.

use prost::encoding::encode_varint;

use super::fields::{self, FIRST, graph, node, tensor};
use super::model::{Constant, Graph, Message, Model, Node, Value, ValueInfo};
use crate::engine::io::Piece;

/// Protocol Buffers are read with 32-bit lengths.
pub const MAX_FILE_BYTES: u64 = i32::MAX as u64;
/// Smaller tensors stay with the graph, since shapes are inferred from them before any data is read.
pub const EXTERNAL_BYTES: u64 = 1024;
/// A tensor that starts on a page can be mapped, which is worth the padding for a large one.
const PAGE_BYTES: u64 = 4096;
const MAPPED_BYTES: u64 = 1 << 20;
const VECTOR_BYTES: u64 = 64;

pub struct Assembled {
    pub model: Vec<Piece>,
    /// This is empty if no tensor is external.
    pub data: Vec<Piece>,
}

/// The tensors that the function picks go to the file of this path.
pub type External<'a> = (&'a str, &'a dyn Fn(&Piece) -> bool);

pub fn assemble(model: &Model, external: Option<External>) -> Assembled {
    let mut writer = Writer { external, data: Output::default() };
    let mut output = Output::default();
    output.number(fields::model::IR_VERSION, model.ir_version);
    output.nested(fields::model::GRAPH, writer.graph(&model.graph));
    writer.fields(&model.rest, &mut output);
    Assembled { model: output.into_pieces(), data: writer.data.into_pieces() }
}

#[derive(Default)]
struct Output {
    /// Each piece follows some literal bytes.
    pieces: Vec<(Vec<u8>, Piece)>,
    tail: Vec<u8>,
    /// This is the size of all but the tail.
    settled_bytes: u64,
}

impl Output {
    fn bytes(&self) -> u64 {
        self.settled_bytes + self.tail.len() as u64
    }

    fn push(&mut self, piece: Piece) {
        self.settled_bytes = self.bytes() + piece.bytes;
        self.pieces.push((std::mem::take(&mut self.tail), piece));
    }

    fn tag(&mut self, number: u32, wire_type: u32) {
        encode_varint((number << 3 | wire_type).into(), &mut self.tail);
    }

    fn number(&mut self, number: u32, value: u64) {
        self.tag(number, 0);
        encode_varint(value, &mut self.tail);
    }

    fn length(&mut self, number: u32, bytes: u64) {
        self.tag(number, 2);
        encode_varint(bytes, &mut self.tail);
    }

    fn literal(&mut self, number: u32, bytes: &[u8]) {
        self.length(number, bytes.len() as u64);
        self.tail.extend_from_slice(bytes);
    }

    fn text_if_any(&mut self, number: u32, text: &str) {
        if !text.is_empty() {
            self.literal(number, text.as_bytes());
        }
    }

    fn data(&mut self, number: u32, piece: Piece) {
        self.length(number, piece.bytes);
        self.push(piece);
    }

    fn nested(&mut self, number: u32, inner: Self) {
        self.length(number, inner.bytes());
        for (before, piece) in inner.pieces {
            self.tail.extend(before);
            self.push(piece);
        }
        self.tail.extend(inner.tail);
    }

    fn into_pieces(self) -> Vec<Piece> {
        let pieces =
            self.pieces.into_iter().flat_map(|(before, piece)| [Piece::literal(before), piece]);
        pieces.chain([Piece::literal(self.tail)]).filter(|piece| piece.bytes > 0).collect()
    }
}

struct Writer<'a> {
    external: Option<External<'a>>,
    data: Output,
}

impl Writer<'_> {
    fn fields(&mut self, message: &Message, output: &mut Output) {
        for &(number, ref value) in &message.0 {
            match value {
                Value::Varint(value) => output.number(number, *value),
                Value::Fixed32(bytes) => {
                    output.tag(number, 5);
                    output.tail.extend(bytes);
                }
                Value::Fixed64(bytes) => {
                    output.tag(number, 1);
                    output.tail.extend(bytes);
                }
                Value::Bytes(bytes) => output.literal(number, bytes),
                Value::Data(source) => output.data(number, Piece::copy_of(source.clone())),
                Value::Message(inner) => output.nested(number, self.message(inner)),
                Value::Graph(graph) => output.nested(number, self.graph(graph)),
                Value::Tensor(constant) => output.nested(number, self.constant(constant)),
            }
        }
    }

    fn message(&mut self, message: &Message) -> Output {
        let mut output = Output::default();
        self.fields(message, &mut output);
        output
    }

    fn graph(&mut self, Graph { nodes, constants, inputs, outputs, rest }: &Graph) -> Output {
        let mut output = Output::default();
        nodes.iter().for_each(|node| output.nested(graph::NODE, self.node(node)));
        constants.iter().for_each(|it| output.nested(graph::INITIALIZER, self.constant(it)));
        for (number, values) in [(graph::INPUT, inputs), (graph::OUTPUT, outputs)] {
            for ValueInfo { name, rest } in values {
                let mut value = Output::default();
                value.text_if_any(FIRST, name);
                self.fields(rest, &mut value);
                output.nested(number, value);
            }
        }
        self.fields(rest, &mut output);
        output
    }

    fn node(&mut self, node: &Node) -> Output {
        let mut output = Output::default();
        node.inputs.iter().for_each(|name| output.literal(node::INPUT, name.as_bytes()));
        node.outputs.iter().for_each(|name| output.literal(node::OUTPUT, name.as_bytes()));
        output.text_if_any(node::NAME, &node.name);
        output.text_if_any(node::OP_TYPE, &node.op);
        node.attributes.iter().for_each(|it| output.nested(node::ATTRIBUTE, self.message(it)));
        output.text_if_any(node::DOMAIN, &node.domain);
        self.fields(&node.rest, &mut output);
        output
    }

    fn constant(&mut self, constant: &Constant) -> Output {
        let mut output = Output::default();
        constant.shape.iter().for_each(|&size| output.number(tensor::DIMS, size));
        output.number(tensor::DATA_TYPE, constant.data_type);
        output.text_if_any(tensor::NAME, &constant.name);
        self.fields(&constant.rest, &mut output);
        let Some(piece) = constant.data.clone() else { return output };
        match self.external.filter(|(_, is_external)| is_external(&piece)) {
            None => output.data(tensor::RAW_DATA, piece),
            Some((path, _)) => {
                let place = self.place_outside(path, piece);
                self.fields(&place, &mut output);
            }
        }
        output
    }

    /// Adds the piece to the external data, and returns the fields that say where it is.
    fn place_outside(&mut self, path: &str, piece: Piece) -> Message {
        let alignment = if piece.bytes < MAPPED_BYTES { VECTOR_BYTES } else { PAGE_BYTES };
        let offset = self.data.bytes().next_multiple_of(alignment);
        self.data.tail.resize((offset - self.data.settled_bytes) as usize, 0);
        let mut place = Message(vec![(tensor::DATA_LOCATION, Value::Varint(tensor::EXTERNAL))]);
        let (offset, length) = (offset.to_string(), piece.bytes.to_string());
        for (key, text) in [("location", path), ("offset", &offset), ("length", &length)] {
            place.add_entry(tensor::EXTERNAL_DATA, key, Value::text(text));
        }
        self.data.push(piece);
        place
    }
}
