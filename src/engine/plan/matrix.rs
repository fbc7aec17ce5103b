//! Which rows of the planned tensors multiply each of the model's inputs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::model::{PlannedModel, StoredWeight};
use crate::engine::base::error::Result;
use crate::engine::io::Source;
use crate::engine::recipe::{Action, Order, PlannedTensor};
use crate::engine::scheme::VECTOR;
use crate::engine::spec::{ModelSpec, WeightId};
use crate::engine::tensor::{FloatReader, Tensor, Transform};

/// A matrix that calibration rounds: a whole tensor, or one expert of a stack. However it is
/// stored, calibration sees it as outputs by inputs.
pub struct CalibratedMatrix {
    /// This is the tensor's position in the plan.
    pub tensor: usize,
    /// Rows are counted through all axes but the last.
    pub rows: Range<u64>,
    pub columns: Columns,
    pub has_codebook: bool,
    shape: Vec<u64>,
    /// The matrix holds these weights, each with the steps that extract it.
    weights: Vec<(WeightId, Vec<Transform>)>,
}

impl CalibratedMatrix {
    /// Takes a whole tensor that is quantized as a matrix of this shape, with a row for each output.
    pub fn whole(tensor: usize, shape: [u64; 2]) -> Self {
        let (rows, weights) = (0..shape[0], vec![(0, Vec::new())]);
        Self {
            tensor,
            rows,
            columns: Columns::Same,
            has_codebook: false,
            shape: shape.into(),
            weights,
        }
    }

    /// Returns the number of rows, given the number of inputs.
    pub fn height(&self, inputs: usize) -> usize {
        self.shape.iter().product::<u64>() as usize / inputs
    }

    pub fn holds(&self, weight: WeightId) -> bool {
        self.weights.iter().any(|(id, _)| *id == weight)
    }

    /// Maps each row of each weight to the output of this matrix that it computes.
    pub fn outputs(&self) -> Result<Vec<(WeightId, Vec<u32>)>> {
        let [.., height, cols] = self.shape[..] else {
            unreachable!("a calibrated matrix has two axes")
        };
        let numbers = OutputNumbers {
            elements: self.shape.iter().product(),
            cols,
            transposed_height: (self.columns == Columns::Transposed).then_some(height),
        };
        let whole = Tensor::of_floats(self.shape.clone(), numbers);
        let of_weight = |(id, steps): &(WeightId, Vec<Transform>)| {
            if steps.is_empty() {
                return Ok((*id, (0..height as u32).collect()));
            }
            let first_column = Transform::Slice { axis: 1, range: 0..1, step: 1 };
            let column = whole.transformed(steps)?.transformed(&[first_column])?;
            let mut buffers = Default::default();
            let numbers =
                FloatReader::new(&column)?.read_f32(0..column.elements(), &mut buffers)?;
            Ok((*id, numbers.iter().map(|number| number.to_bits()).collect()))
        };
        self.weights.iter().map(of_weight).collect()
    }
}

/// A virtual tensor that holds, in place of each stored value, the number of the output it adds to.
struct OutputNumbers {
    elements: u64,
    cols: u64,
    transposed_height: Option<u64>,
}

impl Source for OutputNumbers {
    fn size(&self) -> u64 {
        4 * self.elements
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (mut at, mut rest) = (offset / 4, buffer.as_chunks_mut().0);
        while !rest.is_empty() {
            let (row, col) = (at / self.cols, at % self.cols);
            let (slots, later) = rest.split_at_mut(rest.len().min((self.cols - col) as usize));
            match self.transposed_height {
                None => slots.fill((row as u32).to_le_bytes()),
                Some(height) => {
                    let outputs = (row / height * self.cols + col) as u32..;
                    slots.iter_mut().zip(outputs).for_each(|(slot, it)| *slot = it.to_le_bytes());
                }
            }
            (at, rest) = (at + slots.len() as u64, later);
        }
        Ok(())
    }
}

/// How a stored matrix's columns relate to the input's.
#[derive(PartialEq)]
pub enum Columns {
    Same,
    /// Each entry is the stored position of one of the input's columns.
    Permuted(Arc<[u32]>),
    /// The input's columns are the stored rows.
    Transposed,
}

impl Columns {
    /// `steps` extract a weight from a tensor of this shape.
    pub fn of(steps: &[Transform], shape: &[u64]) -> Self {
        let mut shape = shape.to_vec();
        for step in steps {
            match step {
                Transform::Transpose => return Self::Transposed,
                Transform::Permute { axis, order } if axis + 1 == shape.len() => {
                    return Self::Permuted(order.clone());
                }
                _ => shape = step.shape_after(&shape),
            }
        }
        Self::Same
    }

    /// Whether the stored order keeps each codebook vector's columns together and in order.
    fn keeps_vectors_whole(&self) -> bool {
        let is_whole = |vector: &[u32]| {
            let first = vector[0] - vector[0] % VECTOR as u32;
            vector.iter().copied().eq(first..first + VECTOR as u32)
        };
        match self {
            Self::Same => true,
            Self::Permuted(order) => order.chunks(VECTOR).all(is_whole),
            Self::Transposed => false,
        }
    }

    /// Reorders one figure per input column into the stored order. Returns none if transposed.
    pub fn stored(&self, figures: &[f32]) -> Vec<f32> {
        match self {
            Self::Transposed => Vec::new(),
            _ => self.as_stored(figures.to_vec(), figures.len()),
        }
    }

    /// Rearranges a stored matrix to have a row for each output, and a column for each of `inputs`.
    pub fn by_output<T: Copy>(&self, stored: Vec<T>, inputs: usize) -> Vec<T> {
        match self {
            Self::Same => stored,
            Self::Permuted(order) => {
                let rows = stored.chunks(inputs);
                rows.flat_map(|row| order.iter().map(|&col| row[col as usize])).collect()
            }
            Self::Transposed => transposed(&stored, stored.len() / inputs),
        }
    }

    /// Undoes [`Self::by_output`].
    pub fn as_stored<T: Copy>(&self, matrix: Vec<T>, inputs: usize) -> Vec<T> {
        match self {
            Self::Same => matrix,
            Self::Permuted(order) => {
                let mut stored = matrix.clone();
                for (stored, row) in stored.chunks_mut(inputs).zip(matrix.chunks(inputs)) {
                    order.iter().zip(row).for_each(|(&col, &value)| stored[col as usize] = value);
                }
                stored
            }
            Self::Transposed => transposed(&matrix, inputs),
        }
    }
}

fn transposed<T: Copy>(matrix: &[T], cols: usize) -> Vec<T> {
    (0..cols).flat_map(|col| matrix[col..].iter().step_by(cols).copied()).collect()
}

/// Returns, for each of a spec's inputs, the matrices that multiply it and can be calibrated.
fn by_input<'a>(
    spec: &ModelSpec,
    stored: impl Fn(WeightId) -> Option<&'a StoredWeight>,
    tensors: &[PlannedTensor],
) -> Vec<Vec<CalibratedMatrix>> {
    let of_input = |weights: &[WeightId]| {
        let mut matrices = Vec::<CalibratedMatrix>::new();
        for matrix in weights.iter().filter_map(|&id| stored(id)?.calibrated_matrix(id, tensors)) {
            let is_same = |known: &&mut CalibratedMatrix| {
                known.tensor == matrix.tensor && known.rows == matrix.rows
            };
            match matrices.iter_mut().find(is_same) {
                Some(known) => known.weights.extend(matrix.weights),
                None => matrices.push(matrix),
            }
        }
        matrices
    };
    spec.inputs.iter().map(|input| of_input(&input.weights)).collect()
}

impl PlannedModel {
    /// Returns the matrices to calibrate for each of the model's inputs, and then for each of its draft's.
    pub fn calibrated_matrices(&self, tensors: &[PlannedTensor]) -> Vec<Vec<CalibratedMatrix>> {
        let mut matrices = by_input(self.original.spec(), |id| self.stored.get(id), tensors);
        if let Some(draft) = &self.draft {
            matrices.extend(by_input(draft.model.spec(), |id| draft.stored[id].as_ref(), tensors));
        }
        matrices
    }
}

impl StoredWeight {
    /// Returns `None` if the weight's scales are not searched, if its blocks straddle the experts
    /// of a stack, or if the stored order breaks up its codebook's vectors.
    pub(super) fn calibrated_matrix(
        &self,
        weight: WeightId,
        tensors: &[PlannedTensor],
    ) -> Option<CalibratedMatrix> {
        let PlannedTensor { tensor, action, .. } = &tensors[self.index];
        let cols = tensor.shape[tensor.shape.len() - 1];
        let height = tensor.shape[tensor.shape.len() - 2];
        let columns = Columns::of(&self.place.steps, &tensor.shape);
        let has_codebook =
            matches!(action, Action::Blocks(recipe) if recipe.kind.codebook().is_some());
        match action {
            // A release's codes are copied, so there is no error to compensate.
            _ if action.is_carried() => return None,
            Action::Blocks(_) if !has_codebook || columns.keeps_vectors_whole() => {}
            Action::Quantize(recipe) if recipe.method.search => {
                let Order::Tiles(tiles) = Order::of(&recipe.layout)? else { return None };
                let is_aligned = tiles.rows == height || height.is_multiple_of(tiles.block_rows);
                (tiles.cols == cols && is_aligned).then_some(())?;
            }
            _ => return None,
        }
        let (rows, shape, steps) = match &self.place.steps[..] {
            [Transform::Index(slot), steps @ ..] => {
                (slot * height..(slot + 1) * height, &tensor.shape[1..], steps)
            }
            steps => (0..tensor.elements() / cols, &tensor.shape[..], steps),
        };
        Some(CalibratedMatrix {
            tensor: self.index,
            rows,
            columns,
            has_codebook,
            shape: shape.to_vec(),
            weights: vec![(weight, steps.to_vec())],
        })
    }
}
