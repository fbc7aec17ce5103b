//! Puts the scales of activations into a plan's files, and reads them back.

use std::collections::HashMap;

use super::Plan;
use crate::engine::base::error::Result;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::io::{Content, Piece};
use crate::engine::math::ActivationFormat;
use crate::engine::model::Peaks;
use crate::engine::spec::Activation;

impl Plan {
    pub fn fix_activation_scales(&mut self, peaks: &Peaks) {
        let scales = Vec::from_iter(self.served.iter().map(|served| served.scale(peaks)));
        for piece in self.files.iter_mut().flat_map(|file| &mut file.pieces) {
            if let Content::ActivationScale(index) = piece.content {
                *piece = Piece::literal(scales[index].to_le_bytes().to_vec());
            }
        }
    }

    /// Returns how a server rounds each activation, given the scales that were `written`.
    pub fn activation_formats(
        &self,
        written: &Checkpoint,
    ) -> Result<HashMap<Activation, ActivationFormat>> {
        let by_name: HashMap<_, _> = written.tensors.iter().map(|it| (&it.name, it)).collect();
        let mut formats = HashMap::new();
        for served in &self.served {
            let mut format = served.format;
            if let Some(scale) = served.scales.first() {
                let lost = || std::io::Error::other(format!("`{}` does not read back", scale.name));
                let bytes =
                    by_name.get(&scale.name).ok_or_else(lost)?.values()?.0.read_vec(0, 1)?;
                format = format.with_stored_scale(bytemuck::pod_read_unaligned(&bytes));
            }
            formats.extend(served.activations.iter().map(|&activation| (activation, format)));
        }
        Ok(formats)
    }
}
