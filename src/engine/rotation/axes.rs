//! Follows a weight's axes back to those of the tensor that stores it, which may be a stack of experts,
//! several fused matrices, or transposed.

use crate::engine::spec::Weight;
use crate::engine::tensor::Transform;

/// Both axes are counted from the last. Returns `None` unless the weight has the whole of a stored axis,
/// in its stored order and with its stored values.
pub fn stored_axis(weight: &Weight, mut axis: usize) -> Option<usize> {
    let mut shapes = vec![weight.stored_shape.clone()];
    for step in &weight.place.steps {
        shapes.push(step.shape_after(&shapes[shapes.len() - 1]));
    }
    for (step, pair) in weight.place.steps.iter().zip(shapes.windows(2)).rev() {
        let (before, after) = (&pair[0], &pair[1]);
        match step {
            Transform::Index(_) => {}
            Transform::Transpose => axis = 1 - axis,
            Transform::Reshape(_) if axis == 0 && before.last() == after.last() => {}
            Transform::Slice { axis: cut, .. } if cut + axis + 1 != before.len() => {}
            _ => return None,
        }
    }
    Some(axis)
}
