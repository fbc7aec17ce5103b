//! Decisions that are shared by the formats which keep the input's tensor names.

use std::sync::Arc;

use safetensors::Dtype;

use super::{Request, Target};
use crate::engine::base::Reason;
use crate::engine::checkpoint::Quantization;
use crate::engine::families::{holds_statistics, unknown};
use crate::engine::options::{Options, Scheme};
use crate::engine::recipe::presets::{self, Fit};
use crate::engine::recipe::{Action, Decision};
use crate::engine::scheme::FloatType;
use crate::engine::spec::Purpose;
use crate::engine::tensor::Tensor;

/// Returns the reason if a tensor can be neither quantized nor cast.
pub fn why_not_floats(tensor: &Tensor) -> Option<Reason> {
    use Dtype::{BOOL, I8, I16, I32, I64, U8, U16, U32, U64};
    match tensor.dtype {
        _ if tensor.elements() == 0 => Some(Reason::Empty),
        _ if tensor.is_float() => None,
        BOOL => Some(Reason::Boolean),
        I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => Some(Reason::Integer),
        _ => Some(Reason::UnsupportedType),
    }
}

impl Request {
    /// A kept tensor of a release is decoded, since its codes are useless without their scales.
    pub(super) fn keep(&self, tensor: &Tensor, reason: Reason) -> Decision {
        let is_joined = tensor.is_quantized() && self.checkpoint.quantization.is_release();
        let float = FloatType::for_reading(tensor.dtype).unwrap_or(FloatType::Bf16);
        (if is_joined { Action::Convert(float) } else { Action::Keep }, Some(reason))
    }

    /// Handles casts, scalars and vectors, and leaves tensors of two axes or more to `quantize`.
    pub(super) fn decide(
        &self,
        tensor: &Tensor,
        scheme: Scheme,
        is_by_rule: bool,
        quantize: impl FnOnce() -> Decision,
    ) -> Decision {
        let by_rule = is_by_rule.then_some(Reason::Rule);
        let was_quantized = self.checkpoint.quantization != Quantization::None;
        match (scheme.float(), tensor.shape.len()) {
            // Dequantizing restores the quantized tensors and leaves the rest. Casting takes every float.
            (Some(float), _) if tensor.is_quantized() => (Action::Convert(float), by_rule),
            (Some(_), _) if was_quantized && !is_by_rule => {
                (Action::Keep, Some(Reason::NotQuantized))
            }
            (Some(float), _) if tensor.dtype == float.dtype() => {
                (Action::Keep, Some(Reason::SameType))
            }
            (Some(float), _) => (Action::Convert(float), by_rule),
            (None, 0) => self.keep(tensor, Reason::Scalar),
            (None, 1) => self.keep(tensor, Reason::OneDimensional),
            (None, _) => {
                let (action, reason) = quantize();
                (action, reason.or(by_rule))
            }
        }
    }

    /// A known family tells what each of its tensors is for, and names decide the rest.
    pub(super) fn holds_statistics(&self, tensor: &Tensor) -> bool {
        let bias =
            tensor.name.strip_suffix("weight").and_then(|module| self.bias_shapes.get(module));
        matches!(self.purpose(tensor), None | Some(Purpose::Tower))
            && tensor.shape.len() > 1
            && holds_statistics(&tensor.name, &tensor.shape, bias.map(Vec::as_slice))
    }

    /// Returns an action for each scheme that a budget may choose and that suits the tensor.
    pub(super) fn ladder(&self, target: &dyn Target, tensor: &Tensor) -> Vec<Action> {
        let decisions =
            self.options.ladder().iter().map(|&scheme| target.decide(tensor, scheme, false));
        let mut choices: Vec<_> = decisions.map(|(action, _)| action).collect();
        choices.retain(|action| matches!(action, Action::Quantize(_)));
        choices.dedup_by_key(|action| action.scheme_name());
        choices
    }
}

/// A format that can quantize any tensor, whatever loads it.
pub trait AnyModel: Target {
    /// Whether an embedding or a head may get shorter groups than its scheme has.
    const REGROUPS: bool;

    fn request(&self) -> &Request;

    /// Returns `None` if the scheme does not fit the tensor's shape.
    fn fit(&self, scheme: Scheme, tensor: &Tensor, options: &Options) -> Option<Fit>;

    /// Embeddings and heads get at least 8 bits, unless a rule names them.
    fn quantize(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        let request = self.request();
        let options = &request.options;
        let sensitive = match request.purpose(tensor) {
            _ if is_by_rule => None,
            Some(Purpose::Embedding) => Some(Reason::Embedding),
            Some(Purpose::Head) => Some(Reason::OutputHead),
            Some(Purpose::Router) => return request.keep(tensor, Reason::Router),
            Some(Purpose::Sensitive) => return request.keep(tensor, Reason::Sensitive),
            Some(Purpose::NotLinear) => return request.keep(tensor, Reason::NotLinear),
            Some(Purpose::Linear) => None,
            _ if request.holds_statistics(tensor) => {
                return request.keep(tensor, Reason::Statistics);
            }
            _ => unknown::sensitive(&tensor.name),
        };
        let mut reason = sensitive.filter(|_| presets::value_bits(scheme, options) < 8);
        let fit = match reason {
            Some(_) => self.fit(
                Scheme::Int8,
                tensor,
                &Options { group_size: None, symmetric: true, ..options.clone() },
            ),
            None => self.fit(scheme, tensor, options),
        };
        let Some(Fit { mut recipe, adjusted }) = fit else {
            return request.keep(tensor, Reason::ShapeMismatch);
        };
        if sensitive.is_some() && recipe.scheme == Scheme::Int8 {
            let regroups = Self::REGROUPS && (reason.is_some() || options.group_size.is_none());
            reason = reason.or(sensitive.filter(|_| regroups));
            presets::adapt_to_logits(&mut recipe, regroups);
        }
        let action = Action::Quantize(Arc::new(recipe));
        if self.tensor_bytes(tensor, &action) >= tensor.plain_bytes() {
            return request.keep(tensor, Reason::WouldGrow);
        }
        (action, reason.or(adjusted.then_some(Reason::BlockAdjusted)))
    }
}
