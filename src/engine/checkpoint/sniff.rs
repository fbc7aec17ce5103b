//! Identifies a weight file by its content, and explains the files that people send by mistake.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{InputFile, kinds};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{names, text};
use crate::engine::containers::onnx::{self, Resolver};
use crate::engine::containers::{Weights, burnpack, gguf, packed, safetensors, torch};
use crate::engine::io::{Source, SourceExt};

const SUPPORTED: &str = "quantd reads safetensors, GGUF, ONNX, Burnpack and files from torch.save";

/// Reads a file that is named as an ONNX model, or that starts as one. `resolve` finds its external data.
pub fn read_graph(source: &Arc<dyn Source>, resolve: Resolver) -> Result<Weights> {
    check_is_graph(source).and_then(|()| onnx::read(source, resolve))
}

/// Lists the files of external data that an ONNX model names, by their paths from its folder.
pub fn graph_data_paths(source: &Arc<dyn Source>) -> Result<BTreeSet<String>> {
    check_is_graph(source).and_then(|()| onnx::external_paths(source))
}

fn check_is_graph(source: &Arc<dyn Source>) -> Result<()> {
    let start = source.first_bytes()?;
    explain_other_format(&start).filter(|_| !onnx::is_onnx(&start)).map_or(Ok(()), Err)
}

/// The content decides, and the name only where the content is of no format that is known.
pub fn is_graph(file: &InputFile) -> Result<bool> {
    let start = file.source.first_bytes()?;
    Ok(!is_weights(&start) && (onnx::is_onnx(&start) || kinds::is_graph(&file.path)))
}

pub fn read(source: &Arc<dyn Source>, state_key: Option<&str>) -> Result<Weights> {
    let start = source.first_bytes()?;
    if is_safetensors(&start) {
        packed::unpack(safetensors::read(source)?)
    } else if start.starts_with(burnpack::MAGIC) {
        burnpack::read(source)
    } else if start.starts_with(gguf::MAGIC) {
        gguf::read(source)
    } else if is_torch(&start) {
        torch::read(source, state_key)
    } else if let Some(error) = explain_other_format(&start) {
        Err(error)
    } else {
        // What is left may be a damaged safetensors file, and that reader says how.
        safetensors::read(source).and_then(packed::unpack)
    }
}

pub fn is_weights(start: &[u8]) -> bool {
    is_safetensors(start)
        || [burnpack::MAGIC, gguf::MAGIC].iter().any(|magic| start.starts_with(magic))
        || is_torch(start)
}

/// Any zip is taken for a PyTorch file until its directory has been read.
fn is_torch(start: &[u8]) -> bool {
    start.starts_with(b"PK\x03\x04") || torch::is_legacy(start)
}

/// The file starts with a length that fits 32 bits, and then a JSON object.
fn is_safetensors(start: &[u8]) -> bool {
    matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

fn as_text(start: &[u8]) -> String {
    text::decode(start).text.trim_start().to_lowercase()
}

pub fn lfs_pointer(start: &[u8]) -> Option<Error> {
    as_text(start).starts_with("version https://git-lfs").then(|| {
        Fault::GitLfsPointer.because(
            "this is a Git LFS pointer, not the file itself; run `git lfs pull` and upload it again",
        )
    })
}

fn explain_other_format(start: &[u8]) -> Option<Error> {
    let text = as_text(start);
    let html_tags = ["<!doctype", "<html", "<head", "<body", "<!--"];
    let is_printable = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let other_format = match start {
        [] => return Some(Fault::EmptyFile.because("the file is empty")),
        _ if html_tags.iter().any(|tag| text.starts_with(tag)) => {
            return Some(Fault::HtmlPage.because(
                "this is an HTML page, not a checkpoint; the download probably met a login or error \
                 page, or used a link to the file's web page (`/blob/` instead of `/resolve/`)",
            ));
        }
        [0x1f, 0x8b, 8, ..] => {
            "gzip data, which is unpacked only if it is sent by itself".to_owned()
        }
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file".to_owned(),
        [0x80, 2..=5, _, _, rest @ ..] if !rest.starts_with(&[0; 4]) => {
            "a plain Python pickle".to_owned()
        }
        _ if start.iter().take(16).all(is_printable) => {
            let first_line = String::from_utf8_lossy(start).lines().next().map(names::excerpt);
            format!("text that starts with {:?}", first_line.unwrap_or_default())
        }
        _ => return lfs_pointer(start),
    };
    let unknown = || Fault::UnknownFormat.because(format!("this is {other_format}; {SUPPORTED}"));
    Some(lfs_pointer(start).unwrap_or_else(unknown))
}
