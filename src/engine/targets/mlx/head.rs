//! Recognizes a head that is only a copy of the embedding, which mlx-vlm needs for `Head::Copied`.

use crate::engine::base::error::Result;
use crate::engine::checkpoint::{Checkpoint, differ_anywhere};
use crate::engine::families::Recognized;
use crate::engine::ports::mlx::Head;
use crate::engine::spec::ModelSpec;

/// Ties a stored head that equals the embedding, as it does in MLX's folders and in many fine-tunes.
/// Calibration would otherwise round the two apart. Unless it `reads_weights`, this trusts the settings.
pub fn tie_copied_head(
    checkpoint: &mut Checkpoint,
    Recognized { family, spec, .. }: &Recognized,
    reads_weights: bool,
) -> Result<()> {
    if family.mlx.as_ref().is_none_or(|port| port.head != Head::Copied) {
        return Ok(());
    }
    let tensors = &mut checkpoint.tensors;
    let find = |id: usize| tensors.iter().position(|it| it.name == spec.weights[id].name);
    let (Some(embedding), Some(head)) = (find(ModelSpec::EMBEDDING), find(spec.head_weight()))
    else {
        return Ok(());
    };
    let is_copy = match reads_weights {
        true => !differ_anywhere(&tensors[embedding], &tensors[head])?,
        false => spec.ties_head,
    };
    if is_copy {
        tensors[head].tied_to = Some(tensors[embedding].name.clone());
    }
    Ok(())
}
