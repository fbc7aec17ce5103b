//! A model in memory. Each part has the fields that quantd uses, and keeps all others in `rest`.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::encoding::decode_varint;
use safetensors::Dtype;

use super::fields::{self, FIRST, SECOND, attribute, dtype_of};
use crate::engine::base::error::Result;
use crate::engine::io::{Content, Piece, Source};

#[derive(Clone)]
pub enum Value {
    Varint(u64),
    Fixed32([u8; 4]),
    Fixed64([u8; 8]),
    /// Text, packed numbers, or a message that holds no tensor and is not looked into.
    Bytes(Arc<[u8]>),
    /// A tensor's values, while the tensor is being read.
    Data(Arc<dyn Source>),
    Message(Message),
    Graph(Box<Graph>),
    Tensor(Box<Constant>),
}

/// The fields of a message, each with its number.
#[derive(Clone, Default)]
pub struct Message(pub Vec<(u32, Value)>);

#[derive(Clone, Default)]
pub struct Model {
    pub ir_version: u64,
    pub graph: Graph,
    pub rest: Message,
}

/// The nodes are in an order in which they can run.
#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Arc<Node>>,
    pub constants: Vec<Constant>,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    pub rest: Message,
}

#[derive(Clone, Default)]
pub struct Node {
    /// The nodes of a file are numbered from 1, through all its graphs. One that quantd adds has 0.
    pub number: usize,
    pub name: String,
    pub op: String,
    /// This is empty for ONNX's own operators.
    pub domain: String,
    /// An optional input that is left out has an empty name.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<Message>,
    pub rest: Message,
}

#[derive(Clone, Default)]
pub struct Constant {
    pub name: String,
    /// The name of the checkpoint's tensor that this is, if any. Unlike `name`, it is unique
    /// through all graphs.
    pub label: Option<String>,
    pub data_type: u64,
    pub shape: Vec<u64>,
    /// The values in row-major order. This is `None` if they are in `rest`, as varints or text.
    pub data: Option<Piece>,
    pub rest: Message,
}

/// An input or an output of a graph.
#[derive(Clone, Default)]
pub struct ValueInfo {
    pub name: String,
    pub rest: Message,
}

/// This is `None` for a size that is chosen as the graph runs.
pub type Dimension = Option<u64>;

impl Value {
    pub fn text(text: &str) -> Self {
        Self::Bytes(text.as_bytes().into())
    }
}

impl Message {
    pub fn all(&self, number: u32) -> impl DoubleEndedIterator<Item = &Value> {
        self.0.iter().filter(move |field| field.0 == number).map(|field| &field.1)
    }

    pub fn take(&mut self, number: u32) -> Vec<Value> {
        self.0.extract_if(.., |field| field.0 == number).map(|field| field.1).collect()
    }

    pub fn number(&self, number: u32) -> Option<u64> {
        self.numbers(number).pop()
    }

    /// Numbers are stored one to a field, or packed together.
    pub fn numbers(&self, number: u32) -> Vec<u64> {
        let mut found = Vec::new();
        for value in self.all(number) {
            match value {
                Value::Varint(one) => found.push(*one),
                Value::Bytes(packed) => {
                    let mut packed = &packed[..];
                    found.extend(std::iter::from_fn(|| decode_varint(&mut packed).ok()));
                }
                _ => {}
            }
        }
        found
    }

    pub fn text(&self, number: u32) -> Option<&str> {
        let Value::Bytes(bytes) = self.all(number).next_back()? else { return None };
        str::from_utf8(bytes).ok()
    }

    pub fn messages(&self, number: u32) -> impl Iterator<Item = &Self> {
        self.all(number).filter_map(|value| match value {
            Value::Message(message) => Some(message),
            _ => None,
        })
    }

    /// Finds a key among the entries of the map that has this field number.
    pub fn entry(&self, number: u32, key: &str) -> Option<&Self> {
        self.messages(number).find(|entry| entry.text(FIRST).unwrap_or_default() == key)
    }

    pub fn add_entry(&mut self, number: u32, key: &str, value: Value) {
        let entry = Self(vec![(FIRST, Value::text(key)), (SECOND, value)]);
        self.0.push((number, Value::Message(entry)));
    }

    pub fn remove_entry(&mut self, number: u32, key: &str) {
        self.0.retain(|field| match field {
            (found, Value::Message(entry)) => *found != number || entry.text(FIRST) != Some(key),
            _ => true,
        });
    }
}

impl Model {
    /// Returns the version of ONNX's own operators.
    pub fn opset(&self) -> u64 {
        let import = |domain| self.rest.entry(fields::model::OPSET_IMPORT, domain);
        import("").or(import("ai.onnx")).and_then(|it| it.number(SECOND)).unwrap_or(0)
    }

    /// A constant that is listed as an input too is only a default, which a caller may leave out.
    pub fn required_inputs(&self) -> impl Iterator<Item = &ValueInfo> {
        let constants = BTreeSet::from_iter(self.graph.constants.iter().map(|it| &it.name));
        self.graph.inputs.iter().filter(move |input| !constants.contains(&input.name))
    }
}

impl Graph {
    /// Lists this graph and all that are nested in it, each before those that it holds.
    pub fn with_nested(&self) -> Vec<&Self> {
        let nested = self.nodes.iter().flat_map(|node| node.graphs()).flat_map(Self::with_nested);
        [self].into_iter().chain(nested).collect()
    }

    /// Changes this graph, and then each graph that is nested in what it has become.
    pub fn change_each(&mut self, change: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        change(self)?;
        let nesting = self.nodes.iter_mut().filter(|node| node.graphs().next().is_some());
        nesting
            .flat_map(|node| Arc::make_mut(node).graphs_mut())
            .try_for_each(|graph| graph.change_each(change))
    }

    /// Lists the values that this graph takes from the graphs around it.
    fn captures(&self) -> BTreeSet<&str> {
        let read = self.nodes.iter().flat_map(|node| node.reads());
        let mut names = BTreeSet::from_iter(read.chain(self.outputs.iter().map(|it| &*it.name)));
        let computed = self.nodes.iter().flat_map(|node| &node.outputs);
        let given = self.inputs.iter().map(|it| &it.name);
        for name in computed.chain(given).chain(self.constants.iter().map(|it| &it.name)) {
            names.remove(name.as_str());
        }
        names
    }
}

impl Node {
    pub fn new(op: &str, inputs: &[&str]) -> Self {
        let inputs = inputs.iter().map(|&name| name.to_owned()).collect();
        Self { op: op.to_owned(), inputs, ..Self::default() }
    }

    pub fn in_domain(self, domain: &str) -> Self {
        Self { domain: domain.to_owned(), ..self }
    }

    pub fn with_int(self, name: &str, value: i64) -> Self {
        self.with_attribute(name, attribute::OF_INT, attribute::INT, &[value])
    }

    pub fn with_ints(self, name: &str, values: &[i64]) -> Self {
        self.with_attribute(name, attribute::OF_INTS, attribute::INTS, values)
    }

    fn with_attribute(mut self, name: &str, kind: u64, field: u32, values: &[i64]) -> Self {
        let mut fields = vec![(attribute::NAME, Value::text(name))];
        fields.extend(values.iter().map(|&value| (field, Value::Varint(value as u64))));
        fields.push((attribute::TYPE, Value::Varint(kind)));
        self.attributes.push(Message(fields));
        self
    }

    /// Returns the operator's name if it is one of ONNX's own, and otherwise an empty text.
    pub fn standard_op(&self) -> &str {
        if self.domain.is_empty() { &self.op } else { "" }
    }

    pub fn input(&self, position: usize) -> Option<&str> {
        self.inputs.get(position).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&Message> {
        self.attributes.iter().find(|it| it.text(attribute::NAME) == Some(name))
    }

    /// Some writers leave out a value of zero.
    pub fn int(&self, name: &str) -> Option<i64> {
        Some(self.attribute(name)?.number(attribute::INT).unwrap_or(0) as i64)
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        let numbers = self.attribute(name)?.numbers(attribute::INTS);
        Some(numbers.into_iter().map(|number| number as i64).collect())
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        Some(match self.attribute(name)?.all(attribute::FLOAT).next_back() {
            Some(Value::Fixed32(bytes)) => f32::from_le_bytes(*bytes),
            _ => 0.0,
        })
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.attribute(name)?.text(attribute::TEXT)
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().flat_map(|it| &it.0).filter_map(|field| match &field.1 {
            Value::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    pub fn graphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.iter_mut().flat_map(|it| &mut it.0).filter_map(|field| match &mut field.1 {
            Value::Graph(graph) => Some(&mut **graph),
            _ => None,
        })
    }

    /// Lists the node's inputs, and the values that its graphs take from outside.
    pub fn reads(&self) -> Vec<&str> {
        let own = self.inputs.iter().map(String::as_str).filter(|name| !name.is_empty());
        own.chain(self.graphs().flat_map(Graph::captures)).collect()
    }
}

impl Constant {
    pub fn new(name: String, dtype: Dtype, shape: &[u64], data: Piece) -> Self {
        let (data_type, shape) = (fields::data_type_of(dtype), shape.to_vec());
        Self { name, data_type, shape, data: Some(data), ..Self::default() }
    }

    pub fn dtype(&self) -> Option<Dtype> {
        dtype_of(self.data_type)
    }

    /// Returns `None` unless the values are bytes that exist already.
    pub fn source(&self) -> Option<&Arc<dyn Source>> {
        let Content::Fixed(source) = &self.data.as_ref()?.content else { return None };
        Some(source)
    }
}

impl ValueInfo {
    pub fn untyped(name: &str) -> Self {
        Self { name: name.to_owned(), rest: Message::default() }
    }

    fn tensor_type(&self) -> Option<&Message> {
        self.rest.messages(SECOND).next()?.messages(FIRST).next()
    }

    /// Returns `None` for a value that is no tensor of numbers.
    pub fn dtype(&self) -> Option<Dtype> {
        dtype_of(self.tensor_type()?.number(FIRST)?)
    }

    /// Returns `None` if not even the number of axes is stated. Some exporters write a free size as -1.
    pub fn shape(&self) -> Option<Vec<Dimension>> {
        let dimensions = self.tensor_type()?.messages(SECOND).next()?.messages(FIRST);
        Some(dimensions.map(|it| it.number(FIRST).filter(|&size| size as i64 > 0)).collect())
    }
}
