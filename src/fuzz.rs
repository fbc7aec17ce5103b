//! Feeds arbitrary bytes to the parsers, for the targets in `fuzz/`. Any error is fine, except one
//! that the service would answer with a 500.

use std::sync::Arc;

use crate::engine::base::Progress;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::checkpoint::{IMATRIX, Imatrix, InputFile, SAMPLES};
use crate::engine::families::open_checkpoint;
use crate::engine::io::archive::Archive;
use crate::engine::io::{Destination, Scratch, Source};
use crate::engine::job::{Device, Work};
use crate::engine::options::{Format, Options, Scheme};
use crate::engine::plan::Plan;

/// This much of a tensor exercises its offsets, and is quick to read.
const READ_LIMIT: u64 = 256;
const UNPACK_LIMIT: u64 = 4 << 20;

fn expect_no_internal_error(outcome: Result<()>) {
    assert!(matches!(outcome, Ok(()) | Err(Error::Input { .. })), "{outcome:?}");
}

/// Opens a weight file of any format, reads both ends of each tensor, and plans jobs on it.
pub fn weight_file(bytes: &[u8]) {
    let file = file("input", bytes);
    let open = || open_checkpoint(vec![file.clone()], None);
    let read_and_plan = || {
        for tensor in open()?.tensors.iter().take(16) {
            let view = tensor.values()?.0;
            let count = view.elements().min(READ_LIMIT);
            view.read_vec(0, count as usize)?;
            view.read_vec(view.elements() - count, count as usize)?;
        }
        for (scheme, format) in [
            (Scheme::Int4, Format::Safetensors),
            (Scheme::Int8, Format::Burnpack),
            (Scheme::F16, Format::Safetensors),
            (Scheme::Q4KM, Format::Gguf),
        ] {
            let options = Options { scheme, format, ..Options::default() };
            Plan::new(open()?, &options, Default::default())?.summary();
        }
        Ok(())
    };
    expect_no_internal_error(read_and_plan());
}

pub fn archive(bytes: &[u8]) {
    let source: Arc<dyn Source> = Arc::new(bytes.to_vec());
    let mut total = 0u64;
    let mut unpack = || {
        let Some(archive) = Archive::detect(&source)? else { return Ok(()) };
        archive.unpack(&source, |mut member| {
            total = total.saturating_add(member.bytes);
            if total > UNPACK_LIMIT {
                return Err(Fault::LimitExceeded.because("the service has a limit here too"));
            }
            let mut read = 0;
            while let Some(chunk) = member.next_chunk()? {
                read += chunk.len() as u64;
            }
            assert_eq!(read, member.bytes);
            Ok(())
        })
    };
    expect_no_internal_error(unpack());
}

fn file(path: &str, bytes: &[u8]) -> InputFile {
    InputFile { path: path.into(), source: Arc::new(bytes.to_vec()) }
}

/// Reads an importance matrix in either of its forms, and the start of each entry.
pub fn imatrix(bytes: &[u8]) {
    let read = || {
        for entry in Imatrix::read(&file(IMATRIX, bytes))?.0.values().take(16) {
            entry.row(0, entry.values().min(READ_LIMIT))?;
        }
        Ok(())
    };
    expect_no_internal_error(read());
}

fn plan_graph(files: Vec<InputFile>, scheme: Scheme) -> Result<Plan> {
    let options = Options { scheme, format: Format::Onnx, ..Options::default() };
    let plan = Plan::new(open_checkpoint(files, None)?, &options, Default::default())?;
    plan.clone().summary();
    plan.runnable()
}

fn write(plan: &Plan) -> Result<Vec<InputFile>> {
    let (scratch, progress) = (&std::env::temp_dir(), &Progress::default());
    let destination = &Scratch::new(scratch);
    let work = Work {
        plan,
        destination,
        scratch,
        progress,
        calibration_cache: None,
        layers: None,
        batch_cache: None,
    };
    let written = Device::cpu(1).run(work)?.files.into_iter();
    written.map(|it| Ok(InputFile { source: destination.open(&it)?, path: it.path })).collect()
}

/// Quantizes an ONNX model, and dequantizes the result. Its external data is a mebibyte of one value.
pub fn graph(bytes: &[u8]) {
    let files = vec![file("model.onnx", bytes), file("model.onnx.data", &vec![0x3c; 1 << 20])];
    // A result of quantd's can only be dequantized.
    for scheme in [Scheme::Int8, Scheme::Int4, Scheme::F32] {
        let there_and_back = || {
            let plan = plan_graph(files.clone(), scheme)?;
            if plan.file_bytes() <= UNPACK_LIMIT {
                let result = write(&plan)?;
                let read_back = open_checkpoint(result.clone(), None);
                assert!(read_back.is_ok(), "the result cannot be read: {:?}", read_back.err());
                write(&plan_graph(result, Scheme::F32)?)?;
            }
            Ok(())
        };
        expect_no_internal_error(there_and_back());
    }
}

/// Plans a job on an ONNX model with its samples, and draws those. The graph has a process of its own, and
/// so is not run.
pub fn samples(model: &[u8], samples: &[u8]) {
    let draw = || {
        let plan =
            plan_graph(vec![file("model.onnx", model), file(SAMPLES, samples)], Scheme::Int4)?;
        let Some(graph) = plan.graph.filter(|graph| graph.samples.bytes <= UNPACK_LIMIT) else {
            return Ok(());
        };
        let (scratch, progress) = (std::env::temp_dir(), Progress::default());
        graph.samples.draw(graph.batches, graph.batch_size, &scratch, &progress).map(drop)
    };
    expect_no_internal_error(draw());
}

/// Plans jobs on a model's folder. None of them runs the tokenizer, which has a process of its own.
pub fn folder(files: &[(&str, &[u8])]) {
    let files = Vec::from_iter(files.iter().map(|(path, bytes)| file(path, bytes)));
    for options in [
        Options { scheme: Scheme::Q4KM, format: Format::Gguf, ..Options::default() },
        Options { format: Format::CompressedTensors, ..Options::default() },
    ] {
        let plan = open_checkpoint(files.clone(), None)
            .and_then(|model| Plan::new(model, &options, Default::default()));
        expect_no_internal_error(plan.map(|plan| drop(plan.summary())));
    }
}

#[cfg(test)]
#[path = "../tests/api/support/onnx.rs"]
mod seeds;

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Changes a few bytes near either end, where these files have their structure.
    fn mutated(file: &[u8], random: &mut SmallRng) -> Vec<u8> {
        let mut file = file.to_vec();
        for _ in 0..random.random_range(1..=3) {
            let distance = random.random_range(0..file.len().min(200));
            let place = if random.random() { distance } else { file.len() - 1 - distance };
            match random.random_range(0..8) {
                0 => file.insert(place, random.random()),
                1 => drop(file.remove(place)),
                2 => file[place] = [0, 0x7f, 0x80, 0xff][random.random_range(0..4)],
                3 | 4 => file[place] = random.random(),
                _ => file[place] ^= 1 << random.random_range(0..8),
            }
        }
        file
    }

    #[test]
    fn damaged_graphs_and_samples_cause_no_panic_and_no_internal_error() {
        let models = [None, Some("model.onnx.data")].map(|location| seeds::perceptron(location).0);
        let whole = write(&plan_graph(vec![file("model.onnx", &models[0])], Scheme::Int4).unwrap());
        assert!(whole.unwrap()[0].source.size() < models[0].len() as u64 / 4);
        let (arrays, mut random) = ([1, 2].map(seeds::samples), SmallRng::seed_from_u64(0));
        for round in 0..200 {
            graph(&mutated(&models[round % 2], &mut random));
            samples(&mutated(&models[0], &mut random), &arrays[1]);
            samples(&models[0], &mutated(&arrays[round % 2], &mut random));
        }
    }
}
