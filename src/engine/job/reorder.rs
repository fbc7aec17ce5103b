//! Stores codes and scales in an order other than the one in which the kernels make them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::engine::base::error::Result;
use crate::engine::io::{Axis, Part, Span, Spool, View};
use crate::engine::kernels::cpu::pack_lines;
use crate::engine::recipe::Order;
use crate::engine::scheme::{Layout, Packing};

/// The parts of one tensor that have to be complete before they can be written.
pub struct Reorder {
    scratch: PathBuf,
    held: HashMap<Part, Spool>,
}

impl Reorder {
    pub fn new(scratch: &Path) -> Self {
        Self { scratch: scratch.to_owned(), held: HashMap::new() }
    }

    /// Where a part waits, unless it can be written as it comes.
    pub fn spool_for(&mut self, layout: &Layout, part: Part) -> Option<&mut Spool> {
        let waits = match part {
            Part::Data => !Order::of(layout)?.packs_directly(layout),
            Part::Scales => layout.packing.axis != 0,
            Part::ZeroPoints => layout.zero_point && layout.packing.offset_binary,
            Part::GlobalScale | Part::Minimums => false,
        };
        waits.then(|| self.held.entry(part).or_insert_with(|| Spool::new(&self.scratch)))
    }

    pub fn flush(
        &mut self,
        layout: &Layout,
        chunk: u64,
        mut write: impl FnMut(Part, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let view =
            |spool: Spool, bits, axes| View { source: Arc::new(spool), offset: 0, bits, axes };
        if let Some((spool, order)) = self.held.remove(&Part::Data).zip(Order::of(layout)) {
            let line = layout.shape[layout.shape.len() - 1 - layout.packing.axis];
            let codes = view(spool, 8, order.stored_axes(layout));
            pack(&codes, line, layout.packing, chunk, |bytes| write(Part::Data, bytes))?;
        }
        if let Some(spool) = self.held.remove(&Part::ZeroPoints) {
            // compressed-tensors packs them down the rows: a word holds several rows of one group.
            let (rows, groups) = (layout.shape[0], layout.grid()[1]);
            let mut packed = Spool::new(&self.scratch);
            let by_group = view(spool, 8, Axis::transposed([rows, groups]));
            pack(&by_group, rows, layout.packing, chunk, |bytes| {
                Ok(packed.append(&bytes).map(drop)?)
            })?;
            let words = layout.packing.line_bytes(rows) / 4;
            let by_word = view(packed, 32, Axis::transposed([groups, words]));
            for span in Span::flat(by_word.elements(), chunk) {
                write(Part::ZeroPoints, by_word.read_vec(span.col, span.elements())?)?;
            }
        }
        if let Some(spool) = self.held.remove(&Part::Scales) {
            let scales =
                view(spool, layout.scale.bits(), layout.swapped(Axis::row_major(&layout.grid())));
            for span in Span::flat(scales.elements(), chunk) {
                write(Part::Scales, scales.read_vec(span.col, span.elements())?)?;
            }
        }
        Ok(())
    }
}

/// Packs one-byte codes in lines of `line`.
fn pack(
    codes: &View,
    line: u64,
    packing: Packing,
    chunk: u64,
    mut write: impl FnMut(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let multiples = (1, Span::column_multiple(line, line));
    for span in Span::covering(0..codes.elements() / line, line, multiples, chunk) {
        let unpacked = codes.read_vec(span.start(line), span.elements())?;
        let mut packed = vec![0; (span.rows * packing.line_bytes(span.cols)) as usize];
        pack_lines(packing, span.cols as usize, &unpacked, &mut packed);
        write(packed)?;
    }
    Ok(())
}
