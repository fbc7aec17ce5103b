//! Decides whether a format can hold a release's codes as they are.

use std::sync::Arc;

use super::Request;
use crate::engine::base::Reason;
use crate::engine::options::Scheme;
use crate::engine::recipe::{Action, Decision, Order, Recipe};
use crate::engine::scheme::{GlobalScale, ScaleRule, ScaleType, ValueType};
use crate::engine::tensor::{Codes, Coding, Tensor};

/// Returns the scheme that has codes and scales of this kind, if they have under 8 bits.
pub(super) fn narrow_scheme(coding: Coding) -> Option<Scheme> {
    Some(match (coding.value, coding.scale) {
        (ValueType::E2M1, ScaleType::Ue8m0) => Scheme::Mxfp4,
        (ValueType::E2M1, ScaleType::Ue4m3) => Scheme::Nvfp4,
        (ValueType::Q2F, _) => Scheme::Int2,
        (ValueType::Q3F, _) => Scheme::Int3,
        (ValueType::Q4F, _) => Scheme::Int4,
        (ValueType::Q5F, _) => Scheme::Int5,
        (ValueType::Q6F, _) => Scheme::Int6,
        _ => return None,
    })
}

/// Whether the recipe stores every code unchanged, beside its scale or the nearest float to that.
fn holds(Recipe { layout, method, .. }: &Recipe, tensor: &Tensor, codes: &Codes) -> bool {
    let Coding { value, scale, global, zero_point } = codes.coding;
    let (&[block_rows, block_cols], Some(order)) = (&layout.block[..], Order::of(layout)) else {
        return false;
    };
    let holds_scales = match layout.scale {
        _ if method.rule == ScaleRule::SharedExponent => scale == ScaleType::Ue8m0,
        ScaleType::Ue8m0 | ScaleType::Ue4m3 => scale == layout.scale,
        ScaleType::F32 | ScaleType::F16 | ScaleType::Bf16 => true,
    };
    layout.value == value
        && holds_scales
        && (layout.global == GlobalScale::None) == (global == GlobalScale::None)
        && (!zero_point || layout.zero_point || layout.minimum)
        && tensor.shape.last() == Some(&layout.columns())
        && matches!(order, Order::Tiles(_))
        && order.packs_directly(layout)
        && codes.has_scale_for(block_rows, block_cols)
}

impl Request {
    /// Returns a tensor's codes, if it is a release's and the plan may copy them.
    pub(super) fn codes(&self, tensor: &Tensor) -> Option<Arc<Codes>> {
        let may_carry = self.may_carry && self.checkpoint.quantization.is_release();
        may_carry.then(|| tensor.codes()).flatten()
    }

    /// Whether the codes' own type takes the place of the job's scheme.
    pub(super) fn prefers_own_type(&self, codes: &Codes, is_by_rule: bool) -> bool {
        self.options.carries_over() && !is_by_rule && narrow_scheme(codes.coding).is_some()
    }

    /// Returns `None` if the tensor has to be rounded. `quantize` is the format's usual decision for
    /// a scheme, and `adapt` brings that recipe as near to the codes as the format allows. It is told
    /// whether it may depart from the job's `group_size` and `symmetric`.
    pub(super) fn carried(
        &self,
        tensor: &Tensor,
        (scheme, is_by_rule): (Scheme, bool),
        quantize: impl Fn(Scheme) -> Decision,
        adapt: impl Fn(&mut Recipe, &Codes, bool),
    ) -> Option<Decision> {
        let codes = self.codes(tensor)?;
        let is_free = self.prefers_own_type(&codes, is_by_rule);
        let scheme = narrow_scheme(codes.coding).filter(|_| is_free).unwrap_or(scheme);
        let Action::Quantize(recipe) = quantize(scheme).0 else { return None };
        let mut recipe = Recipe { carried: true, ..Arc::unwrap_or_clone(recipe) };
        // Calibration takes only the matrices whose scales are searched.
        recipe.method.search = false;
        adapt(&mut recipe, &codes, is_free);
        let is_held = recipe.scheme != Scheme::Custom && holds(&recipe, tensor, &codes);
        is_held.then(|| (Action::Quantize(Arc::new(recipe)), Some(Reason::CarriedOver)))
    }
}
