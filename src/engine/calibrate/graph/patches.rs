//! Presents a node's input as the rows that its weight multiplies.

use crate::engine::containers::onnx::Node;

/// One spatial axis of a convolution.
struct Sweep {
    input: usize,
    output: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
}

/// A product's rows are runs of its input. A convolution's are the patches under its kernel, with
/// the channels outermost as in the weight.
pub struct Patches {
    channels: usize,
    sweeps: Vec<Sweep>,
    pub rows: usize,
}

impl Sweep {
    fn new(node: &Node, axis: usize, axes: usize, [input, kernel]: [usize; 2]) -> Option<Self> {
        let setting = |name, at: usize, usual| {
            let value = node.ints(name).map_or(Some(usual), |values| values.get(at).copied())?;
            u16::try_from(value).ok().map(usize::from)
        };
        let (stride, dilation) =
            (setting("strides", axis, 1)?.max(1), setting("dilations", axis, 1)?);
        let reach = dilation * (kernel - 1) + 1;
        let needed =
            (input.div_ceil(stride).checked_sub(1)? * stride + reach).saturating_sub(input);
        let [padding, after] = match node.text("auto_pad") {
            Some("SAME_UPPER") => [needed / 2, needed.div_ceil(2)],
            Some("SAME_LOWER") => [needed.div_ceil(2), needed / 2],
            Some("VALID") => [0, 0],
            _ => [setting("pads", axis, 0)?, setting("pads", axes + axis, 0)?],
        };
        let output = (padding + input + after).checked_sub(reach)? / stride + 1;
        Some(Self { input, output, kernel, stride, dilation, padding })
    }
}

impl Patches {
    /// Returns `None` if an input of this `shape` does not suit the weight.
    pub fn of_product(shape: &[usize], width: usize) -> Option<Self> {
        let rows = shape.iter().product::<usize>() / width;
        (shape.last() == Some(&width)).then_some(Self { channels: width, sweeps: Vec::new(), rows })
    }

    pub fn of_convolution(shape: &[usize], node: &Node, kernel: &[u64]) -> Option<Self> {
        let ([batch, channels, sizes @ ..], [_, inputs, taps @ ..]) = (shape, kernel) else {
            return None;
        };
        (sizes.len() == taps.len() && *channels as u64 == *inputs).then_some(())?;
        let sweep =
            |axis: usize| Sweep::new(node, axis, sizes.len(), [sizes[axis], taps[axis] as usize]);
        let sweeps: Vec<_> = (0..sizes.len()).map(sweep).collect::<Option<_>>()?;
        let rows = batch * sweeps.iter().map(|sweep| sweep.output).product::<usize>();
        Some(Self { channels: *channels, sweeps, rows })
    }

    /// Appends one row.
    pub fn append(&self, values: &[f32], row: usize, out: &mut Vec<f32>) {
        // Each tap has its place within a channel, or none where it meets the padding.
        let (mut taps, mut sample, mut area) = (vec![Some(0)], row, 1);
        for sweep in self.sweeps.iter().rev() {
            let start = sample % sweep.output * sweep.stride;
            let along = |tap: usize| {
                (start + tap * sweep.dilation)
                    .checked_sub(sweep.padding)
                    .filter(|&at| at < sweep.input)
            };
            let line = |at: Option<usize>| taps.iter().map(move |&inner| Some(at? * area + inner?));
            taps = (0..sweep.kernel).map(along).flat_map(line).collect();
            sample /= sweep.output;
            area *= sweep.input;
        }
        for channel in values[sample * self.channels * area..].chunks(area).take(self.channels) {
            out.extend(taps.iter().map(|tap| tap.map_or(0.0, |at| channel[at])));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(patches: &Patches, count: usize) -> Vec<Vec<f32>> {
        let values = Vec::from_iter((1..=count).map(|value| value as f32));
        let row = |row| {
            let mut out = Vec::new();
            patches.append(&values, row, &mut out);
            out
        };
        (0..patches.rows).map(row).collect()
    }

    #[test]
    fn a_patch_follows_the_strides_the_padding_and_the_dilation() {
        let node =
            Node::new("Conv", &[]).with_ints("strides", &[2, 1]).with_ints("pads", &[1, 0, 0, 0]);
        let patches = Patches::of_convolution(
            &[1, 2, 3, 3],
            &node.with_ints("dilations", &[1, 2]),
            &[9, 2, 2, 2],
        );
        let expected = [[0., 0., 1., 3., 0., 0., 10., 12.], [4., 6., 7., 9., 13., 15., 16., 18.]];
        assert_eq!(rows(&patches.unwrap(), 18), expected);

        let patches = Patches::of_convolution(&[2, 1, 3], &Node::new("Conv", &[]), &[9, 1, 2]);
        assert_eq!(rows(&patches.unwrap(), 6), [[1., 2.], [2., 3.], [4., 5.], [5., 6.]]);
        assert_eq!(rows(&Patches::of_product(&[2, 1, 2], 2).unwrap(), 4), [[1., 2.], [3., 4.]]);
        assert!(Patches::of_convolution(&[1, 3, 1], &Node::new("Conv", &[]), &[9, 3, 2]).is_none());
    }
}
