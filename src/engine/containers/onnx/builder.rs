//! Adds nodes and small constants to a graph, under names that no other value has.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use safetensors::Dtype;

use super::fields::data_type_of;
use super::model::{Constant, Graph, Node};
use crate::engine::io::Piece;

/// All the graphs of a model draw from one supply, since a nested graph sees the names around it.
pub struct Names {
    prefix: &'static str,
    count: Cell<usize>,
}

impl Names {
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, count: Cell::new(0) }
    }

    pub fn next(&self) -> String {
        format!("{}{}", self.prefix, self.count.replace(self.count.get() + 1))
    }
}

pub struct Builder<'a> {
    pub graph: &'a mut Graph,
    pub names: &'a Names,
    /// The small constants so far, by their type, shape and bytes.
    known: HashMap<(u64, Vec<u64>, Vec<u8>), String>,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &'a mut Graph, names: &'a Names) -> Self {
        Self { graph, names, known: HashMap::new() }
    }

    /// Adds a node with so many new outputs, and returns their names.
    pub fn add_with_outputs<const COUNT: usize>(&mut self, node: Node) -> [String; COUNT] {
        let outputs = [(); COUNT].map(|()| self.names.next());
        let name = outputs[0].clone();
        self.graph.nodes.push(Arc::new(Node { name, outputs: outputs.to_vec(), ..node }));
        outputs
    }

    pub fn add(&mut self, node: Node) -> String {
        let [output] = self.add_with_outputs(node);
        output
    }

    pub fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.add(Node::new(op, inputs))
    }

    pub fn cast(&mut self, input: &str, dtype: Dtype) -> String {
        self.add(Node::new("Cast", &[input]).with_int("to", data_type_of(dtype) as i64))
    }

    /// Makes the last node compute `output` in place of its own, and returns the node.
    pub fn finish_as(&mut self, output: &str) -> &mut Node {
        let last = Arc::make_mut(self.graph.nodes.last_mut().expect("a node has been added"));
        last.outputs[0] = output.to_owned();
        last
    }

    pub fn constant(&mut self, dtype: Dtype, shape: &[u64], bytes: Vec<u8>) -> String {
        let key = (data_type_of(dtype), shape.to_vec(), bytes.clone());
        let add = || {
            let name = self.names.next();
            self.graph.constants.push(Constant::new(
                name.clone(),
                dtype,
                shape,
                Piece::literal(bytes),
            ));
            name
        };
        self.known.entry(key).or_insert_with(add).clone()
    }

    pub fn float(&mut self, value: f32) -> String {
        self.constant(Dtype::F32, &[], value.to_le_bytes().to_vec())
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.constant(Dtype::I64, &[values.len() as u64], bytes)
    }

    /// Finds the largest magnitude in each row. It is never zero, so that it can divide the row.
    pub fn row_peaks(&mut self, input: &str, opset: u64) -> String {
        const AXES_AS_INPUT: u64 = 18;
        let magnitudes = self.op("Abs", &[input]);
        let reduce = match opset {
            AXES_AS_INPUT.. => Node::new("ReduceMax", &[&magnitudes, &self.integers(&[-1])]),
            _ => Node::new("ReduceMax", &[&magnitudes]).with_ints("axes", &[-1]),
        };
        let (peaks, tiny) = (self.add(reduce), self.float(1e-30));
        self.op("Add", &[&peaks, &tiny])
    }
}
