//! Cuts a result into files.

use std::ops::Range;

use crate::engine::base::error::{Result, invalid};
use crate::engine::options::Options;
use crate::engine::recipe::{Action, PlannedTensor};

const MAX_SHARDS: usize = 1000;
/// One core hashes each file, so a result that has several anyway gets about this many. The number is
/// fixed, since a result must not depend on the machine that makes it.
const DEFAULT_SHARDS: usize = 32;
/// A file of this size is hashed in a twentieth of a second, so smaller ones would gain little.
const MIN_DEFAULT_BYTES: u64 = 64 << 20;

/// Cuts each of `files`, which are all the plan's tensors in order, into runs. With `max_shard_bytes`
/// each has at most that size, or one tensor. Without it, a lone file stays whole.
pub fn ranges<'a>(
    files: impl IntoIterator<Item = &'a [PlannedTensor]>,
    options: &Options,
) -> Result<Vec<Range<usize>>> {
    let (mut kept, mut end) = (Vec::new(), 0);
    for tensors in files {
        if tensors.iter().any(|planned| !matches!(planned.action, Action::Drop)) {
            kept.push(Uncut { first: end, tensors });
        }
        end += tensors.len();
    }
    let Some(limit) = options.max_shard_bytes else {
        let wanted = default_bytes(kept.len(), kept.iter().map(Uncut::bytes).sum());
        return Ok(kept.iter().flat_map(|file| file.cut_evenly(wanted)).collect());
    };
    let ranges = Vec::from_iter(kept.iter().flat_map(|file| file.cut_within(limit)));
    if ranges.len() > MAX_SHARDS {
        let problem = format!("it makes {} files; the limit is {MAX_SHARDS}", ranges.len());
        return Err(invalid("max_shard_bytes", problem));
    }
    Ok(ranges)
}

/// Returns the size to aim for. Each cut that it leads to stands for at least so many bytes, which
/// keeps the number of files within the limit.
fn default_bytes(files: usize, total_bytes: u64) -> u64 {
    let cuts = DEFAULT_SHARDS.min(MAX_SHARDS.saturating_sub(files)) as u64;
    if files < 2 || cuts == 0 {
        return u64::MAX;
    }
    total_bytes.div_ceil(cuts).max(MIN_DEFAULT_BYTES)
}

/// These are the tensors of one input file.
struct Uncut<'a> {
    /// This is the position of the first tensor in the plan.
    first: usize,
    tensors: &'a [PlannedTensor],
}

impl Uncut<'_> {
    fn bytes(&self) -> u64 {
        self.tensors.iter().map(|planned| planned.output_bytes).sum()
    }

    fn cut_within(&self, limit: u64) -> Vec<Range<usize>> {
        self.cut(|_, bytes, next| bytes.end - bytes.start + next.output_bytes > limit)
    }

    /// Divides the bytes into equal shares, and gives each tensor to the share that holds its middle.
    /// Tensors that share a global scale are read together, so the next joins its sibling in any case.
    fn cut_evenly(&self, wanted: u64) -> Vec<Range<usize>> {
        let total = self.bytes();
        let shares = (total.saturating_add(wanted / 2) / wanted).max(1);
        let share_at = |offset: u64| offset / total.div_ceil(shares);
        let mut current = None;
        self.cut(|run, bytes, next| {
            let share = share_at(bytes.end + next.output_bytes / 2);
            let is_new = share > *current.get_or_insert(share_at(bytes.end / 2))
                && !next.siblings.iter().any(|sibling| run.contains(sibling));
            if is_new {
                current = Some(share);
            }
            is_new
        })
    }

    /// `ends_before` gets the current run's positions in the plan, its place among this file's bytes, and
    /// the next tensor. A file with ties stays whole, since a tie names a tensor of its own file.
    fn cut(
        &self,
        mut ends_before: impl FnMut(&Range<usize>, &Range<u64>, &PlannedTensor) -> bool,
    ) -> Vec<Range<usize>> {
        let has_ties = self.tensors.iter().any(|planned| matches!(planned.action, Action::Tie));
        let (mut ranges, mut run, mut bytes) = (Vec::new(), self.first..self.first, 0..0);
        for next in self.tensors {
            let may_cut = !has_ties && !bytes.is_empty() && next.output_bytes > 0;
            if may_cut && ends_before(&run, &bytes, next) {
                ranges.push(run.clone());
                (run.start, bytes.start) = (run.end, bytes.end);
            }
            run.end += 1;
            bytes.end += next.output_bytes;
        }
        ranges.push(run);
        ranges
    }
}

/// `number` counts from 1.
pub fn path(number: usize, count: usize, extension: &str) -> String {
    match count {
        1 => format!("model.{extension}"),
        _ => format!("model-{number:05}-of-{count:05}.{extension}"),
    }
}
