//! A strided array inside a [`Source`], read in row-major order with bounded memory.
//!
//! Transposes, block-major orders, padded lines and repeated scales are all views, so the kernels
//! only ever see plain matrices.

use std::io;
use std::sync::Arc;

use super::Source;

/// Below this, skipping bytes costs more in system calls than reading them.
const SMALL_READ_BYTES: u64 = 4096;
const LARGE_READ_BYTES: u64 = 1 << 20;

/// The stride counts elements; zero repeats them.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub len: u64,
    pub stride: u64,
}

impl Axis {
    pub fn row_major(shape: &[u64]) -> Vec<Self> {
        let mut stride = 1u64;
        let mut axes = Vec::with_capacity(shape.len());
        for &len in shape.iter().rev() {
            axes.push(Self { len, stride });
            stride = stride.saturating_mul(len);
        }
        axes.reverse();
        axes
    }

    /// Reads a row-major matrix column by column.
    pub fn transposed([rows, cols]: [u64; 2]) -> Vec<Self> {
        vec![Self { len: cols, stride: 1 }, Self { len: rows, stride: cols }]
    }
}

#[derive(Clone)]
pub struct View {
    pub source: Arc<dyn Source>,
    /// The byte at which the first element starts.
    pub offset: u64,
    /// Bits per element. Elements under 8 bits fill each byte from its low end.
    pub bits: u32,
    pub axes: Vec<Axis>,
}

/// One dimension of a box being copied, with its stride on each side.
#[derive(Clone, Copy)]
struct Edge {
    len: u64,
    from: u64,
    to: u64,
}

impl View {
    pub fn contiguous(source: Arc<dyn Source>, offset: u64, bits: u32, shape: &[u64]) -> Self {
        Self { source, offset, bits, axes: Axis::row_major(shape) }
    }

    pub fn with_axes(&self, axes: Vec<Axis>) -> Self {
        Self { source: self.source.clone(), offset: self.offset, bits: self.bits, axes }
    }

    pub fn elements(&self) -> u64 {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// [`Self::read`] gives each element this many bytes, so one under 8 bits gets a whole byte.
    pub fn element_bytes(&self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.axes.iter().rev().all(|axis| {
            let dense = axis.len == 1 || axis.stride == expected;
            expected *= axis.len;
            dense
        })
    }

    /// Fills `out` with the elements from position `start` on, in row-major order.
    pub fn read(&self, start: u64, out: &mut [u8]) -> io::Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        if self.bits >= 8 && self.is_contiguous() {
            return self.source.read_at(self.offset + start * self.element_bytes() as u64, out);
        }
        self.read_range(&self.axes, 0, start, out, &mut Vec::new())
    }

    pub fn read_vec(&self, start: u64, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count * self.element_bytes()];
        self.read(start, &mut bytes)?;
        Ok(bytes)
    }

    /// Cuts a row-major range into boxes: a partial slice, whole slices, and a partial slice.
    fn read_range(
        &self,
        axes: &[Axis],
        base: u64,
        mut start: u64,
        mut out: &mut [u8],
        window: &mut Vec<u8>,
    ) -> io::Result<()> {
        let Some((outer, inner)) = axes.split_first() else {
            return self.gather(&mut [], base, out, window);
        };
        let size = self.element_bytes() as u64;
        let slice: u64 = inner.iter().map(|axis| axis.len).product();
        while !out.is_empty() {
            let (wanted, within) = (out.len() as u64 / size, start % slice);
            let first = base + start / slice * outer.stride;
            let whole_slices = if within == 0 { wanted / slice } else { 0 };
            let count =
                if whole_slices > 0 { whole_slices * slice } else { wanted.min(slice - within) };
            let (now, later) = out.split_at_mut((count * size) as usize);
            if whole_slices > 0 {
                self.gather(&mut edges(whole_slices, axes), first, now, window)?;
            } else {
                self.read_range(inner, first, within, now, window)?;
            }
            (start, out) = (start + count, later);
        }
        Ok(())
    }

    /// Copies a box, halving it until one read covers it without much waste.
    fn gather(
        &self,
        edges: &mut [Edge],
        base: u64,
        out: &mut [u8],
        window: &mut Vec<u8>,
    ) -> io::Result<()> {
        let bits = u64::from(self.bits);
        let span = 1 + edges.iter().map(|edge| (edge.len - 1) * edge.from).sum::<u64>();
        let count: u64 = edges.iter().map(|edge| edge.len).product();
        let first_byte = base * bits / 8;
        let bytes = ((base + span) * bits).div_ceil(8) - first_byte;
        let worth_one_read =
            bytes <= SMALL_READ_BYTES || (bytes <= LARGE_READ_BYTES && span <= 4 * count);
        let widest = (0..edges.len()).filter(|&i| edges[i].len > 1).max_by_key(|&i| edges[i].from);
        let Some(cut) = widest.filter(|_| !worth_one_read) else {
            window.resize(bytes as usize, 0);
            self.source.read_at(self.offset + first_byte, window)?;
            self.scatter(edges, window, base - first_byte * 8 / bits, out);
            return Ok(());
        };
        let whole = edges[cut];
        let half = whole.len / 2;
        edges[cut].len = half;
        self.gather(edges, base, out, window)?;
        edges[cut].len = whole.len - half;
        let rest = &mut out[(half * whole.to) as usize * self.element_bytes()..];
        self.gather(edges, base + half * whole.from, rest, window)?;
        edges[cut] = whole;
        Ok(())
    }

    fn scatter(&self, edges: &[Edge], window: &[u8], first: u64, out: &mut [u8]) {
        let line = match edges {
            [] => Edge { len: 1, from: 0, to: 1 },
            [line] => *line,
            [outer, inner @ ..] => {
                for index in 0..outer.len {
                    let slice = &mut out[(index * outer.to) as usize * self.element_bytes()..];
                    self.scatter(inner, window, first + index * outer.from, slice);
                }
                return;
            }
        };
        let positions = (0..line.len).map(|index| (first + index * line.from) as usize);
        match self.bits as usize {
            bits @ 8.. if line.from == 1 => {
                let bytes = line.len as usize * bits / 8;
                out[..bytes].copy_from_slice(&window[first as usize * bits / 8..][..bytes]);
            }
            8 => copy_elements::<1>(window, positions, out),
            16 => copy_elements::<2>(window, positions, out),
            32 => copy_elements::<4>(window, positions, out),
            64 => copy_elements::<8>(window, positions, out),
            bits => {
                for (byte, position) in out.iter_mut().zip(positions) {
                    let bit = position * bits;
                    *byte = (window[bit / 8] >> (bit % 8)) & ((1 << bits) - 1);
                }
            }
        }
    }
}

/// The box of `slices` outermost slices of `axes`, less the dimensions of length one.
fn edges(slices: u64, axes: &[Axis]) -> Vec<Edge> {
    let mut shape: Vec<u64> = axes.iter().map(|axis| axis.len).collect();
    shape[0] = slices;
    let pairs = Axis::row_major(&shape).into_iter().zip(axes);
    pairs
        .filter(|(to, _)| to.len > 1)
        .map(|(to, from)| Edge { len: to.len, from: from.stride, to: to.stride })
        .collect()
}

fn copy_elements<const SIZE: usize>(
    window: &[u8],
    positions: impl Iterator<Item = usize>,
    out: &mut [u8],
) {
    let elements = window.as_chunks::<SIZE>().0;
    for (slot, position) in out.as_chunks_mut::<SIZE>().0.iter_mut().zip(positions) {
        *slot = elements[position];
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn any_range_of_any_view_matches_indexing_by_hand() {
        let mut rng = StdRng::seed_from_u64(1);
        let bytes: Arc<Vec<u8>> = Arc::new((0..1 << 20).map(|_| rng.random()).collect());
        for _ in 0..300 {
            let bits = *[2, 4, 8, 16, 32, 64].choose(&mut rng).unwrap();
            let axes: Vec<_> = (0..rng.random_range(1..5))
                .map(|_| Axis {
                    len: rng.random_range(1..9),
                    stride: *[0, 1, 3, 8, 50, 3001].choose(&mut rng).unwrap(),
                })
                .collect();
            let view = View { source: bytes.clone(), offset: 3, bits, axes };
            let start = rng.random_range(0..view.elements());
            let end = rng.random_range(start..=view.elements());

            let mut expected = Vec::new();
            for mut index in start..end {
                let mut bit = 24;
                for axis in view.axes.iter().rev() {
                    bit += (index % axis.len * axis.stride) as usize * bits as usize;
                    index /= axis.len;
                }
                match bits {
                    2 | 4 => expected.push((bytes[bit / 8] >> (bit % 8)) % (1 << bits)),
                    _ => expected.extend(&bytes[bit / 8..][..bits as usize / 8]),
                }
            }
            let found = view.read_vec(start, (end - start) as usize).unwrap();
            assert_eq!(found, expected, "{bits} bits, {:?}, {start}..{end}", view.axes);
        }
    }
}
