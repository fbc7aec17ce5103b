//! Which of a release's codes compressed-tensors can hold, given what its loaders need.

use std::collections::{HashMap, HashSet};

use super::{CompressedTensors, layout};
use crate::engine::base::error::Result;
use crate::engine::base::{Reason, supervisor};
use crate::engine::families::fusion::sibling_key;
use crate::engine::options::Scheme;
use crate::engine::recipe::presets::DEFAULT_GROUPS;
use crate::engine::recipe::{Decision, Recipe};
use crate::engine::scheme::{GlobalScale, ScaleType};
use crate::engine::targets::Request;
use crate::engine::targets::carrying::narrow_scheme;
use crate::engine::tensor::{Codes, Tensor};

/// vLLM gives the matrices that it fuses one global scale. This returns the names of those whose own
/// differ, which have to be rounded anew. A plan that reads no weights takes the scales to be equal.
pub fn with_unshared_globals(request: &Request, tensors: &[Tensor]) -> Result<HashSet<String>> {
    let mut fused_sets = HashMap::<_, Vec<_>>::new();
    for tensor in tensors.iter().filter(|tensor| tensor.unwanted.is_none()) {
        if let Some(key) = sibling_key(&tensor.name) {
            fused_sets.entry(key).or_default().push(tensor);
        }
    }
    let global_of = |tensor: &&Tensor| -> Result<_> {
        let has_global = |codes: &Codes| codes.coding.global != GlobalScale::None;
        let Some(codes) = request.codes(tensor).filter(|codes| has_global(codes)) else {
            return Ok(None);
        };
        let read = request.reads_weights.then(|| supervisor::streaming(|| codes.global_scale(0)));
        Ok(Some((codes.coding, codes.group, read.transpose()?.map(f32::to_bits))))
    };
    let mut names = HashSet::new();
    for set in fused_sets.values() {
        let globals = set.iter().map(global_of).collect::<Result<Vec<_>>>()?;
        if globals.iter().any(|global| *global != globals[0]) {
            names.extend(set.iter().map(|tensor| tensor.name.clone()));
        }
    }
    Ok(names)
}

/// Returns the largest default group that lies within the groups of all the release's integers.
pub fn common_group(request: &Request, tensors: &[Tensor]) -> Option<u64> {
    let is_grouped = |codes: &Codes| narrow_scheme(codes.coding).is_some_and(Scheme::is_integer);
    let all = tensors.iter().filter_map(|tensor| request.codes(tensor));
    let all = Vec::from_iter(all.filter(|codes| is_grouped(codes)));
    let fits = |&group: &u64| all.iter().all(|codes| codes.has_scale_for(1, group));
    DEFAULT_GROUPS.into_iter().find(fits)
}

impl CompressedTensors {
    /// Returns `None` unless the tensor is a release's, and keeps its codes or at least their type.
    pub(super) fn carried(
        &self,
        tensor: &Tensor,
        scheme: Scheme,
        is_by_rule: bool,
    ) -> Option<Decision> {
        let options = &self.request.options;
        let codes = self.request.codes(tensor)?;
        let is_nvfp4 = narrow_scheme(codes.coding) == Some(Scheme::Nvfp4);
        // Only a job that names `nvfp4` measures the scales that 4-bit activations need.
        let is_named = options.uses(|scheme| scheme == Scheme::Nvfp4);
        if is_nvfp4 && options.quantizes_activations(Scheme::Nvfp4) && !is_named {
            return None;
        }
        if self.unshared_globals.contains(&tensor.name) {
            // The search finds nearly the same scales again, and a layer's experts need one scheme.
            let keeps_type = is_nvfp4 && self.request.prefers_own_type(&codes, is_by_rule);
            let (action, reason) =
                keeps_type.then(|| self.quantize(tensor, Scheme::Nvfp4, false))?;
            return Some((action, reason.or(Some(Reason::SharedScale))));
        }
        let adapt = |recipe: &mut Recipe, codes: &Codes, is_free: bool| {
            let is_expert = self.model().is_expert(tensor);
            let takes_groups = recipe.scheme == Scheme::Int8
                && !options.quantizes_activations(Scheme::Int8)
                && layout::has_row_scales(recipe, is_expert, options);
            let Recipe { scheme, layout, .. } = recipe;
            if takes_groups && DEFAULT_GROUPS.contains(&codes.group) {
                layout.block[1] = codes.group;
            }
            if is_free && scheme.is_narrow_integer() {
                layout.block[1] = self.default_group;
                layout.zero_point = codes.coding.zero_point;
            }
            // vLLM keeps the scales of FP8 in F32, and so uses the release's very own.
            let is_fp8 = matches!(scheme, Scheme::Fp8 | Scheme::Fp8Block);
            if is_fp8 && codes.coding.scale == ScaleType::F32 {
                layout.scale = ScaleType::F32;
            }
        };
        let quantize = |scheme| self.quantize(tensor, scheme, is_by_rule);
        self.request.carried(tensor, (scheme, is_by_rule), quantize, adapt)
    }
}
