//! Cuts a result into files.

use std::ops::Range;

use crate::engine::base::error::{Result, invalid};
use crate::engine::options::Options;
use crate::engine::recipe::{Action, PlannedTensor};

const MAX_SHARDS: usize = 1000;

/// Cuts each of `files`, which are all the plan's tensors in order, into runs of at most
/// `max_shard_bytes` or of one tensor. A file with ties stays whole, since a tie names a tensor of
/// its own file.
pub fn ranges<'a>(
    files: impl IntoIterator<Item = &'a [PlannedTensor]>,
    options: &Options,
) -> Result<Vec<Range<usize>>> {
    let limit = options.max_shard_bytes.unwrap_or(u64::MAX);
    let (mut ranges, mut end) = (Vec::new(), 0);
    for file in files {
        let has_ties = file.iter().any(|planned| matches!(planned.action, Action::Tie));
        let (mut start, mut bytes) = (end, 0);
        for size in file.iter().map(|planned| planned.output_bytes) {
            if !has_ties && bytes > 0 && size > 0 && bytes + size > limit {
                ranges.push(start..end);
                (start, bytes) = (end, 0);
            }
            (end, bytes) = (end + 1, bytes + size);
        }
        if file.iter().any(|planned| !matches!(planned.action, Action::Drop)) {
            ranges.push(start..end);
        }
    }
    if options.max_shard_bytes.is_some() && ranges.len() > MAX_SHARDS {
        let problem = format!("it makes {} files; the limit is {MAX_SHARDS}", ranges.len());
        return Err(invalid("max_shard_bytes", problem));
    }
    Ok(ranges)
}

/// `number` counts from 1.
pub fn path(number: usize, count: usize, extension: &str) -> String {
    match count {
        1 => format!("model.{extension}"),
        _ => format!("model-{number:05}-of-{count:05}.{extension}"),
    }
}
