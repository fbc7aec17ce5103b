//! NumPy's `.npy` files, and the zips of them that are named `.npz`.
//!
//! A file has six magic bytes, a version of two, the header's length, and the header, which is a Python
//! dict of `descr`, `fortran_order` and `shape`. The values follow.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use safetensors::Dtype;

use super::{little_endian, truncated};
use crate::engine::base::Progress;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::io::archive::{Archive, Member};
use crate::engine::io::{Axis, Source, SourceExt, Spool, View};
use crate::engine::tensor::{Storage, Tensor, check_name_and_shape};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself refuses a header of over 10,000 bytes.
const MAX_HEADER_BYTES: u64 = 1 << 16;
const MAX_ARRAYS: usize = 1000;

static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"^\{\s*'descr':\s*(.*?),\s*'fortran_order':\s*(True|False),\s*'shape':\s*\(([\d\s,]*)\)";
    Regex::new(pattern).expect("the pattern is valid")
});

const TYPES: [(&str, Dtype); 12] = [
    ("'<f2'", Dtype::F16),
    ("'<f4'", Dtype::F32),
    ("'<f8'", Dtype::F64),
    ("'|b1'", Dtype::BOOL),
    ("'|i1'", Dtype::I8),
    ("'|u1'", Dtype::U8),
    ("'<i2'", Dtype::I16),
    ("'<u2'", Dtype::U16),
    ("'<i4'", Dtype::I32),
    ("'<u4'", Dtype::U32),
    ("'<i8'", Dtype::I64),
    ("'<u8'", Dtype::U64),
];

/// An array's name, with the array or with the reason why it cannot be used.
pub type Entry = (String, Result<Tensor>);

pub fn read_array(source: &Arc<dyn Source>) -> Result<Tensor> {
    array(&source.read_up_to(0, MAX_HEADER_BYTES)?, source.size(), source)
}

/// Reads only the headers, so the arrays have no values.
pub fn list_zip(source: &Arc<dyn Source>) -> Result<Vec<Entry>> {
    let no_values: Arc<dyn Source> = Arc::new(Vec::new());
    each_member(source, |_, mut member| {
        let start = member.next_chunk()?.unwrap_or_default();
        Ok(Some(array(&start, member.bytes, &no_values)))
    })
}

/// Unpacks the `wanted` arrays into the `scratch` folder.
pub fn unpack_zip(
    source: &Arc<dyn Source>,
    wanted: &[&str],
    scratch: &Path,
    progress: &Progress,
) -> Result<Vec<Entry>> {
    each_member(source, |name, mut member| {
        if !wanted.contains(&name) {
            return Ok(None);
        }
        let mut copy = Spool::new(scratch);
        while let Some(chunk) = member.next_chunk()? {
            progress.check()?;
            copy.append(&chunk)?;
        }
        Ok(Some(read_array(&(Arc::new(copy) as Arc<dyn Source>))))
    })
}

fn each_member(
    source: &Arc<dyn Source>,
    read: impl Fn(&str, Member) -> Result<Option<Result<Tensor>>>,
) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    Archive::Zip.unpack(source, |member| {
        if entries.len() == MAX_ARRAYS {
            return Err(
                Fault::LimitExceeded.because(format!("it has more than {MAX_ARRAYS} arrays"))
            );
        }
        let name = member.path.strip_suffix(".npy").unwrap_or(&member.path).to_owned();
        entries.extend(read(&name, member)?.map(|array| (name, array)));
        Ok::<_, Error>(())
    })?;
    Ok(entries)
}

/// `start` is the start of a file of `size` bytes.
fn array(start: &[u8], size: u64, values: &Arc<dyn Source>) -> Result<Tensor> {
    let invalid = || Fault::InvalidHeader.because("it is not an array as numpy.save writes them");
    let (length_bytes, rest) = match start.strip_prefix(MAGIC).ok_or_else(invalid)? {
        [1, _, rest @ ..] => (2, rest),
        [2 | 3, _, rest @ ..] => (4, rest),
        _ => return Err(invalid()),
    };
    let (length, rest) = rest.split_at_checked(length_bytes).ok_or_else(invalid)?;
    let header = rest.get(..little_endian(length) as usize).ok_or_else(invalid)?;
    let offset = (start.len() - rest.len() + header.len()) as u64;
    let header = String::from_utf8_lossy(header);
    let (_, [descr, fortran_order, shape]) =
        HEADER.captures(&header).ok_or_else(invalid)?.extract();
    let sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty());
    let shape: Vec<u64> = sizes.map(str::parse).collect::<Result<_, _>>().map_err(|_| invalid())?;
    check_name_and_shape("", &shape)?;
    let mut tensor = Tensor::plain(String::new(), shape.clone(), dtype(descr)?, values, offset);
    if offset + tensor.stored_bytes > size {
        return Err(truncated(size, offset + tensor.stored_bytes));
    }
    if let (Storage::Plain(View { axes, .. }), "True") = (&mut tensor.storage, fortran_order) {
        *axes = Axis::row_major(&Vec::from_iter(shape.into_iter().rev()));
        axes.reverse();
    }
    Ok(tensor)
}

fn dtype(descr: &str) -> Result<Dtype> {
    let advice = match descr {
        "'|O'" => {
            "it holds Python objects, as rows of unequal length become; pad them to one length"
        }
        _ => "convert it to little-endian floats, integers or booleans",
    };
    let unknown =
        || Fault::UnsupportedTensor.because(format!("its type is {}: {advice}", excerpt(descr)));
    TYPES.iter().find(|known| known.0 == descr).map(|known| known.1).ok_or_else(unknown)
}
