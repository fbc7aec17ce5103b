//! Chooses the type of each tensor.

use super::mixes::{MixRules, is_quantizable, layer_of};
use super::{Gguf, projector};
use crate::engine::base::Reason;
use crate::engine::containers::gguf::Metadata;
use crate::engine::options::{Effort, Runtime, Scheme};
use crate::engine::recipe::{Action, BlockRecipe, Decision};
use crate::engine::runtimes::tested;
use crate::engine::scheme::{BlockType, FloatType, GlobalScale, ScaleType, ValueType};
use crate::engine::tensor::{Coding, Tensor};

impl Gguf {
    /// `scheme` is `None` for a tensor that a rule keeps.
    pub(super) fn choose(
        &self,
        tensor: &Tensor,
        scheme: Option<Scheme>,
        is_by_rule: bool,
    ) -> Decision {
        let by_rule = is_by_rule.then_some(Reason::Rule);
        if let Some(metadata) = self.projector.as_ref().filter(|_| projector::holds(&tensor.name)) {
            return self.in_tower(metadata, tensor, scheme, by_rule);
        }
        let is_release = tensor.is_quantized() && self.request.checkpoint.quantization.is_release();
        let own = self.own_type(tensor);
        let keep = |reason| match own {
            Some(kind) => self.carried(kind),
            None if is_release => (Action::Convert(FloatType::Bf16), reason),
            None => (Action::Keep, reason),
        };
        let scheme = match scheme {
            _ if !is_quantizable(tensor) => return self.in_floats(tensor),
            None => return keep(by_rule),
            Some(scheme) => scheme,
        };
        let Some((base, _)) = scheme.gguf_mix() else {
            return cast(tensor, scheme.float().unwrap_or(FloatType::F32), by_rule);
        };
        if !is_by_rule && self.sensitive.contains(&tensor.name) {
            return keep(Some(Reason::Sensitive));
        }
        let cols = tensor.shape[tensor.shape.len() - 1];
        let wanted = match scheme {
            _ if !is_by_rule => self.mix.wanted(base, tensor),
            // The mix IQ2_S is mostly of the type IQ2_XS, but a rule means the type IQ2_S itself.
            Scheme::Iq2S => BlockType::Iq2S,
            _ => base,
        };
        let codes = self.request.codes(tensor);
        let codes = codes.filter(|codes| self.request.prefers_own_type(codes, is_by_rule));
        let Some(kind) = MixRules::fitting(wanted, cols) else {
            return cast(tensor, FloatType::F16, Some(Reason::ShapeMismatch));
        };
        let bytes = |kind: BlockType| kind.bytes_for(tensor.elements());
        let is_better = |&own: &BlockType| match is_by_rule {
            true => own == kind,
            false => codes.is_some() || bytes(own) <= bytes(kind),
        };
        if let Some(own) = own.filter(is_better) {
            return self.carried(own);
        }
        if codes.is_some_and(|codes| !codes.runs_along_rows()) {
            return (self.in_blocks(BlockType::Q8_0), Some(Reason::Regrouped));
        }
        let reason = if kind != wanted {
            Some(Reason::ShapeMismatch)
        } else {
            by_rule.or((kind != base).then_some(Reason::Mix))
        };
        (self.in_blocks(kind), reason)
    }

    fn in_tower(
        &self,
        metadata: &Metadata,
        tensor: &Tensor,
        scheme: Option<Scheme>,
        by_rule: Option<Reason>,
    ) -> Decision {
        if let Some(kind) =
            by_rule.and(scheme).and_then(|it| projector::block_type(metadata, tensor, it))
        {
            return (self.in_blocks(kind), by_rule);
        }
        let wanted = scheme.map_or(FloatType::for_reading(tensor.dtype), Scheme::float);
        cast(
            tensor,
            projector::float_type(metadata, tensor, wanted),
            by_rule.or(Some(Reason::VisionTower)),
        )
    }

    fn in_blocks(&self, kind: BlockType) -> Action {
        let search = self.request.options.effort != Effort::Fast;
        Action::Blocks(BlockRecipe { kind, search, carried: false, importance: None })
    }

    fn carried(&self, kind: BlockType) -> Decision {
        let search = self.request.options.effort != Effort::Fast;
        let recipe = BlockRecipe { kind, search, carried: true, importance: None };
        (Action::Blocks(recipe), Some(Reason::CarriedOver))
    }

    /// Returns the smallest type whose blocks hold a release's codes.
    pub(super) fn own_type(&self, tensor: &Tensor) -> Option<BlockType> {
        use ValueType::{E2M1, Q2F, Q3F, Q4F, Q5F, Q6F, Q8F};
        let codes = self.request.codes(tensor)?;
        let Coding { value, scale, global, zero_point } = codes.coding;
        if value == E2M1 && scale == ScaleType::Ue4m3 && global != GlobalScale::None {
            let shape = BlockType::Nvfp4.shape();
            let fits = tensor.shape.last()?.is_multiple_of(shape.weights as u64)
                && codes.has_global_scale_per_matrix(shape.group as u64);
            return (fits && self.takes_global_scale(tensor)).then_some(BlockType::Nvfp4);
        }
        let kind = match (value, zero_point) {
            _ if global != GlobalScale::None => return None,
            (E2M1, _) if scale == ScaleType::Ue8m0 => BlockType::Mxfp4,
            (Q2F | Q3F | Q4F, false) => BlockType::Q4_0,
            (Q2F | Q3F | Q4F, true) => BlockType::Q4_1,
            (Q5F, false) => BlockType::Q5_0,
            (Q5F, true) => BlockType::Q5_1,
            // A 6-bit code less its zero point still fits in a byte.
            (Q6F, _) | (Q8F, false) => BlockType::Q8_0,
            _ => return None,
        };
        let fits = tensor.shape.last()?.is_multiple_of(kind.weights());
        (fits && codes.has_scale_for(1, kind.weights())).then_some(kind)
    }

    /// llama.cpp loads a global scale for most matrices, and many of its graphs then ignore it.
    fn takes_global_scale(&self, tensor: &Tensor) -> bool {
        let Ok(known) = self.request.recognized.as_deref() else { return false };
        let is_in_draft = layer_of(&tensor.name) >= self.metadata.setting("block_count");
        let kind = tensor.name.split('.').nth(2).unwrap_or_default();
        self.request.options.runtime != Some(Runtime::Ollama)
            && !is_in_draft
            && tested::applies_global_scale(known.family.model_type, kind)
    }

    /// llama.cpp's norms and biases have to be F32. A GGUF file already has the types that it needs.
    fn in_floats(&self, tensor: &Tensor) -> Decision {
        let reason =
            Some(if tensor.shape.len() < 2 { Reason::OneDimensional } else { Reason::NeedsFloats });
        if self.request.checkpoint.gguf.is_some() && !tensor.is_quantized() {
            (Action::Keep, reason)
        } else {
            cast(tensor, FloatType::F32, reason)
        }
    }
}

fn cast(tensor: &Tensor, float: FloatType, reason: Option<Reason>) -> Decision {
    if tensor.dtype == float.dtype() && !tensor.is_quantized() {
        (Action::Keep, reason.or(Some(Reason::SameType)))
    } else {
        (Action::Convert(float), reason)
    }
}
