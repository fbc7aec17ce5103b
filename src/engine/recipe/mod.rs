//! The terms in which a plan says what happens to each tensor.

mod findings;
mod order;
pub mod presets;
mod serving;

use std::ops::Range;
use std::sync::Arc;

pub use findings::{Blocker, Findings};
pub use order::{Order, Tiles};
pub use serving::{Served, StoredScale};

use super::base::Reason;
use super::checkpoint::Importance;
use super::io::{BandCache, Piece};
use super::options::Scheme;
use super::scheme::{BlockType, FloatType, Layout, Method};
use super::tensor::Tensor;

/// How to quantize one tensor.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub scheme: Scheme,
    pub layout: Layout,
    pub method: Method,
    /// Burn distinguishes a per-tensor scale from one block that happens to cover the tensor.
    pub per_tensor: bool,
    /// True if the layout holds a release's own codes, which are then copied.
    pub carried: bool,
    /// This is present if the layout is that of the tensor's transpose, which is then read through it.
    pub transposed: Option<Arc<BandCache>>,
}

/// How to quantize one tensor into GGUF's blocks.
#[derive(Clone)]
pub struct BlockRecipe {
    pub kind: BlockType,
    pub search: bool,
    /// True if the blocks hold a release's own codes, which are then copied.
    pub carried: bool,
    pub importance: Option<Importance>,
}

#[derive(Clone)]
pub enum Action {
    Keep,
    Drop,
    /// The tensor is stored once, under the name of the tensor whose storage it shares.
    Tie,
    Quantize(Arc<Recipe>),
    Blocks(BlockRecipe),
    /// The tensor is dequantized or cast.
    Convert(FloatType),
}

/// What happens to a tensor, and why it does not simply take the job's scheme.
pub type Decision = (Action, Option<Reason>);

#[derive(Clone)]
pub struct PlannedTensor {
    pub tensor: Tensor,
    pub action: Action,
    pub reason: Option<Reason>,
    pub output_bytes: u64,
    /// The tensors at these positions, this one included, share a global scale. It may be empty.
    pub siblings: Vec<usize>,
    /// `target_bytes` chooses among these actions. The list is empty if there is no choice.
    pub choices: Vec<Action>,
}

impl Action {
    pub fn is_carried(&self) -> bool {
        match self {
            Self::Quantize(recipe) => recipe.carried,
            Self::Blocks(recipe) => recipe.carried,
            _ => false,
        }
    }

    pub fn scheme_name(&self) -> Option<String> {
        match self {
            Self::Keep | Self::Drop | Self::Tie => None,
            Self::Quantize(recipe) => Some(recipe.scheme.to_string()),
            Self::Blocks(recipe) => Some(recipe.kind.to_string()),
            Self::Convert(float) => Some(float.dtype().to_string().to_lowercase()),
        }
    }
}

impl PlannedTensor {
    pub fn is_written(&self) -> bool {
        !matches!(self.action, Action::Drop | Action::Tie)
    }

    pub fn action_name(&self) -> &'static str {
        match self.action {
            Action::Keep => "kept",
            Action::Drop => "dropped",
            Action::Tie => "tied",
            Action::Quantize(_) | Action::Blocks(_) => "quantized",
            Action::Convert(_) if self.tensor.is_quantized() => "dequantized",
            Action::Convert(_) => "cast",
        }
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self.action, Action::Quantize(_) | Action::Blocks(_))
    }

    pub fn is_under_8_bits(&self) -> bool {
        match &self.action {
            Action::Quantize(recipe) => recipe.layout.value.bits() < 8,
            Action::Blocks(recipe) => (recipe.kind.shape().bytes as u64) < recipe.kind.weights(),
            _ => false,
        }
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        match &self.action {
            Action::Quantize(recipe) => Some(recipe),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct OutputFile {
    pub path: String,
    pub pieces: Vec<Piece>,
    /// The file holds these of the plan's tensors. The range is empty for a side file.
    pub tensors: Range<usize>,
}

impl OutputFile {
    pub fn side_file(path: &str, piece: Piece) -> Self {
        Self { path: path.to_owned(), pieces: vec![piece], tensors: 0..0 }
    }

    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }
}

pub fn names_where(
    tensors: &[PlannedTensor],
    wanted: impl Fn(&PlannedTensor) -> bool,
) -> Vec<String> {
    let chosen = tensors.iter().filter(|planned| wanted(planned));
    chosen.map(|planned| planned.tensor.name.clone()).collect()
}

pub fn dropped_by_rule(tensors: &[PlannedTensor]) -> Vec<String> {
    names_where(tensors, |planned| {
        matches!(planned.action, Action::Drop) && planned.reason == Some(Reason::Rule)
    })
}
