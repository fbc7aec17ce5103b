//! Feeds arbitrary bytes to the parsers, for the targets in `fuzz/`. Any error is fine, except one
//! that the service would answer with a 500.

use std::sync::Arc;

use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::checkpoint::{IMATRIX, Imatrix, InputFile};
use crate::engine::families::open_checkpoint;
use crate::engine::io::Source;
use crate::engine::io::archive::Archive;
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
