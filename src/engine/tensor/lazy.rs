//! Tensors that are transformed, cast or joined as they are read.

use std::io;
use std::sync::Arc;

use safetensors::Dtype;

use super::transform::Interleaved;
use super::{Codes, FloatReader, Function, Storage, Tensor, Transform};
use crate::engine::base::error::Result;
use crate::engine::io::{Source, View};
use crate::engine::kernels::cpu::narrow;
use crate::engine::scheme::FloatType;

impl Tensor {
    /// Applies each of `steps` in turn. The tensor's elements have to be whole bytes.
    pub fn transformed(&self, steps: &[Transform]) -> Result<Self> {
        steps.iter().try_fold(self.clone(), |tensor, step| tensor.after(step))
    }

    fn after(self, step: &Transform) -> Result<Self> {
        let shape = step.shape_after(&self.shape);
        if let Transform::Map(function) = *step {
            let reader = FloatReader::new(&self)?;
            let source = Arc::new(Mapped { reader, function, output: FloatType::F32 });
            let storage = Storage::Plain(View::contiguous(source, 0, 32, &shape));
            return Ok(Self { dtype: Dtype::F32, storage, ..self });
        }
        let view = step.rearrange(self.values()?.0, &shape);
        let codes = self.codes().and_then(|codes| codes.after(step));
        let share = u128::from(self.stored_bytes) * u128::from(view.elements());
        Ok(Self {
            stored_bytes: (share / u128::from(self.elements().max(1))) as u64,
            storage: storage_like(&self, view, codes),
            shape,
            ..self
        })
    }

    /// Casts the tensor to the float type of `other`, as loading it into that tensor would.
    pub fn cast_like(&self, other: &Self) -> Result<Self> {
        let output =
            FloatType::for_reading(other.dtype).filter(|float| float.dtype() != self.dtype);
        let Some(output) = output else { return Ok(self.clone()) };
        let reader = FloatReader::new(self)?;
        let source = Arc::new(Mapped { reader, function: Function::Add(-0.0), output });
        let view = View::contiguous(source, 0, 8 * output.bytes() as u32, &self.shape);
        Ok(Self { dtype: output.dtype(), storage: Storage::Plain(view), ..self.clone() })
    }

    /// Stacks one or more float tensors of one shape along a new first axis.
    pub fn stack(entries: &[Self]) -> Result<Self> {
        let with_axis =
            |it: &Self| it.transformed(&[Transform::Reshape([&[1], &it.shape[..]].concat())]);
        Self::concatenate(&entries.iter().map(with_axis).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Joins one or more float tensors whose shapes differ along `axis` alone. The result takes its
    /// name and its file from the first.
    pub fn concatenate(parts: &[Self], axis: usize) -> Result<Self> {
        let first = &parts[0];
        if parts.len() == 1 {
            return Ok(first.clone());
        }
        let kind = |part: &Self| (part.dtype, part.is_quantized());
        if parts.iter().any(|part| kind(part) != kind(first)) {
            let widen = |part: &Self| part.transformed(&[Transform::Map(Function::Add(0.0))]);
            return Self::concatenate(&parts.iter().map(widen).collect::<Result<Vec<_>>>()?, axis);
        }
        let mut shape = first.shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let views = parts.iter().map(|part| Ok(part.values()?.0)).collect::<Result<Vec<_>>>()?;
        let bits = views[0].bits;
        let source = Arc::new(Interleaved::new(views, shape[..axis].iter().product()));
        let codes = parts.iter().map(Self::codes).collect::<Option<Vec<_>>>();
        let codes = codes.and_then(|codes| Codes::concatenate(&codes, axis, &shape));
        Ok(Self {
            storage: storage_like(first, View::contiguous(source, 0, bits, &shape), codes),
            stored_bytes: parts.iter().map(|part| part.stored_bytes).sum(),
            shape,
            ..first.clone()
        })
    }
}

/// A view of decoded values still counts as quantized.
pub(super) fn storage_like(original: &Tensor, view: View, codes: Option<Codes>) -> Storage {
    match codes {
        Some(codes) => Storage::Rearranged(view, Arc::new(codes)),
        None if original.is_quantized() => Storage::Decoded(view),
        None => Storage::Plain(view),
    }
}

struct Mapped {
    reader: FloatReader,
    function: Function,
    output: FloatType,
}

impl Source for Mapped {
    fn size(&self) -> u64 {
        self.output.bytes() as u64 * self.reader.view.elements()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut buffers = Default::default();
        let size = self.output.bytes() as u64;
        let range = offset / size..(offset + buffer.len() as u64) / size;
        let values = self.reader.read_f32(range, &mut buffers).map_err(io::Error::other)?;
        let mapped = Vec::from_iter(values.iter().map(|&value| self.function.apply(value)));
        narrow(self.output, &mapped, buffer);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each value is its own position.
    fn counting(shape: &[u64]) -> Tensor {
        let values: Vec<_> = (0..shape.iter().product::<u64>()).map(|at| at as f32).collect();
        let source: Arc<dyn Source> = Arc::new(bytemuck::cast_slice(&values).to_vec());
        Tensor::plain("w".into(), shape.to_vec(), Dtype::F32, &source, 0)
    }

    /// Reads in pieces of five, so that reads begin in the middle of rows.
    fn values(tensor: &Tensor) -> Vec<u32> {
        let view = tensor.values().unwrap().0;
        let read = |start| view.read_vec(start, 5.min(view.elements() - start) as usize).unwrap();
        let bytes: Vec<_> = (0..view.elements()).step_by(5).flat_map(read).collect();
        bytemuck::pod_collect_to_vec(&bytes).into_iter().map(|value: f32| value as u32).collect()
    }

    #[test]
    fn each_transform_moves_values_as_its_name_says() {
        let after = |steps: &[Transform]| values(&counting(&[2, 2, 3]).transformed(steps).unwrap());
        let columns = Transform::Permute { axis: 2, order: [2, 0, 1].into() };
        assert_eq!(after(&[Transform::Index(1), Transform::Transpose]), [6, 9, 7, 10, 8, 11]);
        assert_eq!(after(&[columns]), [2, 0, 1, 5, 3, 4, 8, 6, 7, 11, 9, 10]);
        let odd = Transform::Slice { axis: 0, range: 1..12, step: 4 };
        assert_eq!(after(&[Transform::Transpose, Transform::Reshape(vec![12]), odd]), [3, 5, 10]);
        let pairs = Transform::transpose_positions(0, [2, 2, 3]);
        let steps = [Transform::Reshape(vec![12]), pairs, Transform::Map(Function::Add(1.0))];
        assert_eq!(after(&steps), [1, 4, 2, 5, 3, 6, 7, 10, 8, 11, 9, 12]);
        let joined = Tensor::concatenate(&[counting(&[2, 3]), counting(&[2, 1])], 1).unwrap();
        assert_eq!(values(&joined), [0, 1, 2, 0, 3, 4, 5, 1]);
    }

    #[test]
    fn an_inverse_restores_the_tensor() {
        let tensor = counting(&[6, 20_000]);
        for step in [
            Transform::transpose_positions(0, [1, 2, 3]),
            Transform::transpose_positions(1, [10, 50, 40]),
            Transform::Map(Function::Add(1.0)),
        ] {
            let back = step.inverse(&tensor.shape).unwrap();
            assert_eq!(values(&tensor.transformed(&[step, back]).unwrap()), values(&tensor));
        }
    }
}
