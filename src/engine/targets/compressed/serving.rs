//! Which activations a server rounds, and where their scales are stored.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{CompressedTensors, LoaderView, layout, model};
use crate::engine::base::error::Fault;
use crate::engine::base::names;
use crate::engine::families::fusion::sibling_key;
use crate::engine::math::{ActivationFormat, ActivationScale};
use crate::engine::options::{Activations, Options, Runtime, Scheme};
use crate::engine::recipe::{Findings, PlannedTensor, Recipe, Served, StoredScale, names_where};
use crate::engine::runtimes::tested::{self, LayerScheme};
use crate::engine::scheme::ValueType;
use crate::engine::spec::{Activation, ModelSpec, Op, Role};
use crate::engine::targets::Target;
use crate::engine::tensor::Tensor;

/// All values share one scale, which is known once the calibration text has been run.
pub const STATIC_FP8: ActivationFormat =
    ActivationFormat { value: ValueType::E4M3, run: None, scale: ActivationScale::Fixed(1.0) };

/// FP8 tiles quantize activations in groups of 128, which have to divide every input.
pub fn tiles_divide_inputs(tensors: &[PlannedTensor]) -> bool {
    let mut tiled = tensors
        .iter()
        .filter_map(PlannedTensor::recipe)
        .filter(|recipe| recipe.scheme == Scheme::Fp8Block);
    tiled.all(|recipe| recipe.layout.columns().is_multiple_of(128))
}

/// Tells how loaders round the inputs of a tensor's layer.
pub fn input_formats(
    tensors: &[PlannedTensor],
    model: LoaderView,
) -> impl Fn(&PlannedTensor) -> Option<ActivationFormat> {
    let tiles_divide = tiles_divide_inputs(tensors);
    move |planned| {
        let recipe =
            planned.recipe().filter(|it| model.options.quantizes_activations(it.scheme))?;
        let (run, scale) = match recipe.scheme {
            Scheme::Fp8 if is_static(model.options) && !model.is_expert(&planned.tensor) => {
                return Some(STATIC_FP8);
            }
            Scheme::Fp8Block if !tiles_divide => return None,
            Scheme::Fp8Block => (Some(128), ActivationScale::Peak),
            Scheme::Mxfp4 | Scheme::Mxfp8 => (Some(32), ActivationScale::PowerOfTwo),
            Scheme::Nvfp4 => (Some(16), ActivationScale::E4m3(1.0)),
            _ => (None, ActivationScale::Peak),
        };
        Some(ActivationFormat { value: recipe.layout.value, run, scale })
    }
}

pub fn layer_scheme(
    tensor: &Tensor,
    recipe: &Recipe,
    activations: Option<Activations>,
    model: LoaderView,
) -> LayerScheme {
    let Recipe { scheme, layout, .. } = recipe;
    let by_row = *scheme == Scheme::Int8
        && (activations.is_some()
            || layout::has_row_scales(recipe, model.is_expert(tensor), model.options));
    let group = if scheme.is_integer() && !by_row { layout.block[1] } else { 0 };
    LayerScheme { scheme: *scheme, activations, group, zero_point: layout.zero_point }
}

/// Tells how a tensor's layer is stored and run, if it is quantized.
pub fn layer_schemes(
    tensors: &[PlannedTensor],
    model: LoaderView,
) -> impl Fn(&PlannedTensor) -> Option<LayerScheme> {
    let inputs_of = input_formats(tensors, model);
    move |planned| {
        let activations = inputs_of(planned).map(|format| match format == STATIC_FP8 {
            true => Activations::Static,
            false => Activations::Dynamic,
        });
        Some(layer_scheme(&planned.tensor, planned.recipe()?, activations, model))
    }
}

/// `None` stands for experts that are left in floats.
pub fn expert_schemes(
    tensors: &[PlannedTensor],
    model: LoaderView,
) -> BTreeSet<Option<LayerScheme>> {
    let experts = tensors.iter().filter(|planned| model.is_expert(&planned.tensor));
    experts.map(layer_schemes(tensors, model)).collect()
}

fn is_static(options: &Options) -> bool {
    options.activations == Some(Activations::Static)
}

fn scale_name(format: ActivationFormat) -> Option<&'static str> {
    match format.scale {
        ActivationScale::Fixed(_) => Some("input_scale"),
        ActivationScale::E4m3(_) => Some("input_global_scale"),
        ActivationScale::Peak | ActivationScale::PowerOfTwo => None,
    }
}

/// Layers with the same key share a scale. All experts of a layer do, since the few tokens that
/// reach one of them say little of how large its inputs can get.
fn sharing_key(name: &str) -> (&str, Option<usize>) {
    let siblings = sibling_key(name);
    let experts = name.split_once(".experts.").map(|(layer, _)| layer);
    (experts.or(siblings.map(|(parent, _)| parent)).unwrap_or(name), siblings.map(|(_, set)| set))
}

impl CompressedTensors {
    pub(super) fn served_inputs(&self, spec: &ModelSpec, tensors: &[PlannedTensor]) -> Vec<Served> {
        let mut inputs = HashMap::<_, Vec<_>>::new();
        for id in 0..spec.weights.len() {
            inputs.entry(self.place(spec, id).tensor).or_default().push(Activation::InputOf(id));
        }
        let format_of = input_formats(tensors, self.model());
        let mut by_key = BTreeMap::new();
        for (beside, planned) in tensors.iter().enumerate() {
            let Some(format) = format_of(planned) else { continue };
            let empty = Served { activations: Vec::new(), format, scales: Vec::new() };
            let served = by_key.entry(sharing_key(&planned.tensor.name)).or_insert(empty);
            served.activations.extend(inputs.remove(&planned.tensor.name).unwrap_or_default());
            if let Some((module, scale)) = model::module(&planned.tensor).zip(scale_name(format)) {
                served.scales.push(StoredScale { name: format!("{module}.{scale}"), beside });
            }
        }
        by_key.into_values().collect()
    }

    pub(super) fn check_serving(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        let (model, options) = (self.model(), &self.request.options);
        let served = self.served(tensors);
        let unreached = served.iter().filter(|served| served.activations.is_empty());
        let unreached = unreached.flat_map(|served| &served.scales);
        let unreached = Vec::from_iter(unreached.map(|it| tensors[it.beside].tensor.name.clone()));
        if !unreached.is_empty() {
            let message = format!(
                "the calibration text never reaches {}, so their inputs can get no scales; give them another scheme, or keep them",
                names::list(&unreached)
            );
            findings.block_for(Fault::InvalidOption, message, unreached);
        }
        let experts = names_where(tensors, |planned| {
            let is_fp8 = planned.recipe().is_some_and(|recipe| recipe.scheme == Scheme::Fp8);
            is_static(options) && is_fp8 && model.is_expert(&planned.tensor)
        });
        let message = "vLLM takes no static scales for experts that have a scale for each row, so their activations are dynamic";
        findings.warn_of("experts_stay_dynamic", message, experts);
        if let Some(problem) = options.kv_cache.and_then(|_| why_no_cache_scales(model)) {
            findings.block(Fault::InvalidOption, format!("`kv_cache`: {problem}"));
        }
        let unloadable = names_where(tensors, |planned| {
            let is_w4a4 = planned.recipe().is_some_and(|recipe| recipe.scheme == Scheme::Nvfp4)
                && options.quantizes_activations(Scheme::Nvfp4);
            is_w4a4
                && !model.stated_port().loads_expert_input_scales
                && model.is_expert(&planned.tensor)
        });
        if !unloadable.is_empty() {
            let message = format!(
                "vLLM {} cannot load scales for the inputs of this family's experts; use activations=none, or keep the experts",
                tested::version(Runtime::Vllm)
            );
            findings.block_for(Fault::InvalidOption, message, unloadable);
        }
    }
}

/// Returns the reason if a model's KV cache can get no stored scales.
fn why_no_cache_scales(model: LoaderView) -> Option<&'static str> {
    let spec = model.spec()?;
    let has = |role| spec.weights.iter().any(|weight| weight.role == role);
    if has(Role::KeyUp) {
        Some(
            "with latent attention a server caches no keys and values, but a latent that takes no stored scale",
        )
    } else if !has(Role::AttentionOutput) {
        Some("this model has no attention, and so no such cache")
    } else if !model.port().loads_cache_scales {
        Some("vLLM cannot load stored scales for this family's cache; leave the option out")
    } else {
        None
    }
}

/// The scales belong to the module that holds the output projection.
pub fn served_cache(spec: &ModelSpec, tensors: &[PlannedTensor]) -> Vec<Served> {
    let steps = spec.steps().filter(|step| matches!(step.op, Op::Attend { .. }));
    let outputs = spec.weights.iter().filter(|it| it.role == Role::AttentionOutput && !it.is_bias);
    let mut served = Vec::new();
    for (step, output) in steps.zip(outputs) {
        let module = output.name.rsplitn(3, '.').last().unwrap_or_default();
        let beside = tensors.iter().position(|planned| planned.tensor.name == output.name);
        let id = step.output.id;
        // vLLM multiplies the cached keys in FP8, so it rounds the queries too, with a scale of 1.
        let activations = vec![Activation::Queries(id)];
        served.push(Served { activations, format: STATIC_FP8, scales: Vec::new() });
        for (activation, scale) in
            [(Activation::Keys(id), "k_scale"), (Activation::Values(id), "v_scale")]
        {
            let scale =
                StoredScale { name: format!("{module}.{scale}"), beside: beside.unwrap_or(0) };
            served.push(Served {
                activations: vec![activation],
                format: STATIC_FP8,
                scales: vec![scale],
            });
        }
    }
    served
}
