//! A tiny ONNX model and samples for it, written from the formats' own descriptions.
//!
//! The library's mutation test includes this file too, so it uses no other helper.

use std::io::{Cursor, Write};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, Normal};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

const INPUTS: u64 = 64;
const HIDDEN: u64 = 96;
const OUTPUTS: u64 = 48;
const FLOAT: u64 = 1;

fn varint(value: u64) -> Vec<u8> {
    match value {
        ..128 => vec![value as u8],
        _ => [vec![value as u8 | 128], varint(value >> 7)].concat(),
    }
}

fn number(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

fn bytes(field: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    let content = content.as_ref();
    [varint(field << 3 | 2), varint(content.len() as u64), content.to_vec()].concat()
}

fn floats(seed: u64, count: u64) -> Vec<u8> {
    let draws = Normal::new(0.0f32, 0.5).unwrap().sample_iter(SmallRng::seed_from_u64(seed));
    draws.take(count as usize).flat_map(f32::to_le_bytes).collect()
}

fn node(operator: &str, inputs: &[&str], output: &str) -> Vec<u8> {
    let inputs = Vec::from_iter(inputs.iter().flat_map(|input| bytes(1, input)));
    bytes(1, [inputs, bytes(2, output), bytes(4, operator)].concat())
}

/// Describes a batch of any size, with rows of this `width`.
fn rows(name: &str, width: u64) -> Vec<u8> {
    let shape = [bytes(1, bytes(2, "batch")), bytes(1, number(1, width))].concat();
    [bytes(1, name), bytes(2, bytes(1, [number(1, FLOAT), bytes(2, shape)].concat()))].concat()
}

/// Returns a model that computes `scores = relu(x · first) · second`. With a `location`, it names that file
/// for its weights, and the file's bytes come second.
pub fn perceptron(location: Option<&str>) -> (Vec<u8>, Vec<u8>) {
    let mut graph = [
        node("MatMul", &["x", "first"], "sums"),
        node("Relu", &["sums"], "hidden"),
        node("MatMul", &["hidden", "second"], "scores"),
        bytes(2, "perceptron"),
    ]
    .concat();
    let mut data = Vec::new();
    for (name, [rows, cols]) in [("first", [INPUTS, HIDDEN]), ("second", [HIDDEN, OUTPUTS])] {
        let values = floats(rows, rows * cols);
        let entry = |key, value: &str| bytes(13, [bytes(1, key), bytes(2, value)].concat());
        let place = location.map_or(bytes(9, &values), |location| {
            let (offset, length) = (data.len().to_string(), values.len().to_string());
            [
                entry("location", location),
                entry("offset", &offset),
                entry("length", &length),
                number(14, 1),
            ]
            .concat()
        });
        data.extend(values);
        let tensor = [number(1, rows), number(1, cols), number(2, FLOAT), bytes(8, name), place];
        graph.extend(bytes(5, tensor.concat()));
    }
    graph.extend([bytes(11, rows("x", INPUTS)), bytes(12, rows("scores", OUTPUTS))].concat());
    ([number(1, 8), bytes(7, graph), bytes(8, number(2, 17))].concat(), data)
}

/// Returns 256 inputs of the perceptron, as `numpy.savez` stores them. An odd `seed` compresses them.
pub fn samples(seed: u64) -> Vec<u8> {
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': (256, {INPUTS}), }}");
    let header = format!("{header:<117}\n");
    let method =
        if seed % 2 == 1 { CompressionMethod::Deflated } else { CompressionMethod::Stored };
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("x.npy", SimpleFileOptions::default().compression_method(method)).unwrap();
    for part in [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &floats(seed, 256 * INPUTS)] {
        zip.write_all(part).unwrap();
    }
    zip.finish().unwrap().into_inner()
}
