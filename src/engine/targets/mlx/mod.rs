//! MLX: a folder that mlx-lm and mlx-vlm load. It holds the language model alone.

mod convert;
mod head;
mod restore;
mod small_weights;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::{Value, json};

pub use convert::model_of;
pub use head::tie_copied_head;
pub use restore::{is_in_layout, restore_and_recognize, tensors_of};

use super::conversion::warn_of_drafts_left_out;
use super::{Request, Target, folder};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Reason, json};
use crate::engine::containers::mlx::{self, GROUPS, Settings};
use crate::engine::containers::safetensors::Array;
use crate::engine::io::Content;
use crate::engine::model::Model;
use crate::engine::options::{Runtime, Scheme};
use crate::engine::ports::mlx::{Head, MlxConfig};
use crate::engine::recipe::{
    Action, Decision, Findings, OutputFile, PlannedTensor, Recipe, dropped_by_rule, names_where,
    presets,
};
use crate::engine::runtimes::tested;
use crate::engine::scheme::{FloatType, Layout, ScaleType};
use crate::engine::spec::{ModelSpec, Place, Purpose, WeightId};
use crate::engine::tensor::{Codes, Tensor};

/// These vectors choose experts or set decay rates. They stay in F32, as they do in mlx-lm.
const PRECISE: [&str; 3] = [".e_score_correction_bias", ".expert_bias", ".A_log"];
/// These are the modules of a model with `Head::Copied`.
const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

struct Mlx {
    request: Arc<Request>,
    config: Value,
    /// Each of the model's weights has an entry, at its `WeightId`.
    places: Vec<Place>,
    purposes: HashMap<String, Purpose>,
    /// The model computes in this type. A wider scale would widen every activation after it.
    float: FloatType,
    /// Whether a quantized embedding is stored as the head too.
    copies_head: bool,
    /// These tensors take `int4` in place of `nvfp4`.
    too_small: HashSet<String>,
}

pub fn open(
    request: Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    request.check_tokenizer(findings)?;
    let Request { checkpoint, recognized, .. } = &*request;
    let recognized = recognized.as_ref().map_err(Error::repeat)?;
    let port = recognized.family.mlx_port()?;
    let model = Model::new(recognized.clone(), &checkpoint.tensors)?;
    let outer = checkpoint.config.as_ref().unwrap_or(&Value::Null);
    let config = MlxConfig::new(port, outer, &recognized.config, &recognized.spec, model.is_tied)?;
    let (tensors, places) = convert::convert(&model, &checkpoint.tensors)?;
    findings.warnings.extend(config.warnings);
    let model_type = recognized.family.model_type;
    if tested::row(Runtime::Mlx, model_type).is_none() {
        let reason = format!(
            "no `{model_type}` model has been tried in it; to try one, use format=mlx without `runtime`"
        );
        findings.mark_unsupported(Runtime::Mlx, &reason);
    }
    if tensors.iter().any(|tensor| tensor.unwanted == Some(Reason::VisionTower)) {
        let message = "the result holds only the language model; for images or audio, convert the original with mlx-vlm";
        findings.warn("tower_left_out", message);
    }
    findings.warnings.extend(warn_of_drafts_left_out(&tensors));
    // The order is reversed so that a tied embedding counts as an embedding, not as a head.
    let weights = places.iter().zip(&recognized.spec.weights).rev();
    let purposes =
        weights.map(|(place, weight)| (place.tensor.clone(), weight.purpose())).collect();
    let stored = FloatType::for_reading(model.weights[ModelSpec::EMBEDDING].dtype);
    let float = request.options.scheme.float().or(stored).unwrap_or(FloatType::F32);
    let config = config.file;
    let copies_head = model.is_tied && port.head == Head::Copied;
    let samples = request.reads_weights && request.options.uses(|scheme| scheme == Scheme::Nvfp4);
    let too_small = if samples { small_weights::find(&tensors)? } else { HashSet::new() };
    let target = Mlx { request, config, places, purposes, float, copies_head, too_small };
    Ok((Box::new(target), tensors))
}

impl Mlx {
    fn quantize(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        let table = match self.purposes[&tensor.name] {
            Purpose::Router => return self.keep_for(tensor, Reason::Router),
            Purpose::Sensitive if !is_by_rule => return self.keep_for(tensor, Reason::Sensitive),
            Purpose::NotLinear => return self.keep_for(tensor, Reason::NotLinear),
            Purpose::Embedding => Some(Reason::Embedding),
            Purpose::Head => Some(Reason::OutputHead),
            _ => None,
        };
        let replaced = match scheme {
            Scheme::Int2 | Scheme::Int3 if !is_by_rule => table,
            Scheme::Nvfp4 if self.too_small.contains(&tensor.name) => Some(Reason::SmallWeights),
            _ => None,
        };
        let Some(mut recipe) = self.recipe(tensor, replaced.map_or(scheme, |_| Scheme::Int4))
        else {
            return self.keep_for(tensor, Reason::ShapeMismatch);
        };
        // Logits magnify the few columns that a search would clip, unless calibration weighs them.
        if table.is_some() && recipe.layout.minimum && !self.request.options.is_calibrated() {
            presets::adapt_to_logits(&mut recipe, false);
        }
        (Action::Quantize(Arc::new(recipe)), replaced)
    }

    /// Returns `None` unless the tensor is a release's, and has or would have had its codes copied.
    fn carried(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Option<Decision> {
        let codes = self.request.codes(tensor)?;
        if !codes.runs_along_rows() && self.request.prefers_own_type(&codes, is_by_rule) {
            let (action, reason) = self.quantize(tensor, Scheme::Int8, false);
            return Some((action, reason.or(Some(Reason::Regrouped))));
        }
        let adapt = |Recipe { layout, .. }: &mut Recipe, codes: &Codes, is_free: bool| {
            let fits = |&group: &u64| {
                codes.has_scale_for(1, group) && layout.columns().is_multiple_of(group)
            };
            let is_open = layout.minimum && (is_free || self.request.options.group_size.is_none());
            if let Some(group) = GROUPS.into_iter().filter(fits).max().filter(|_| is_open) {
                layout.block[1] = group;
            }
        };
        let quantize = |scheme| self.quantize(tensor, scheme, is_by_rule);
        self.request.carried(tensor, (scheme, is_by_rule), quantize, adapt)
    }

    /// Returns `None` if no group that the job allows divides the rows.
    fn recipe(&self, tensor: &Tensor, scheme: Scheme) -> Option<Recipe> {
        let options = &self.request.options;
        let cols = tensor.shape[tensor.shape.len() - 1];
        let (recipe, _) = presets::named(scheme, [tensor.elements() / cols, cols], options)?;
        let mut settings = Settings::of(&recipe.layout);
        if scheme.is_integer() {
            let usual = || GROUPS.into_iter().find(|&group| cols.is_multiple_of(group));
            settings.group_size = options.group_size.or_else(usual)?;
        }
        let layout = settings.layout(&tensor.shape, ScaleType::of_float(self.float.dtype()))?;
        Some(Recipe { layout, ..recipe })
    }

    /// mlx-lm gives a norm's output the wider of its two types, so a gain has to have the model's.
    fn keep_for(&self, tensor: &Tensor, reason: Reason) -> Decision {
        let is_gain = tensor.shape.len() == 1 && tensor.name.ends_with(".weight");
        let has_wrong_type =
            tensor.dtype == Dtype::F64 || (is_gain && tensor.dtype != self.float.dtype());
        match has_wrong_type {
            true => (Action::Convert(self.float), Some(reason)),
            false => self.request.keep(tensor, reason),
        }
    }

    /// Returns the settings that most weights have, and an entry for each layer that has others.
    fn quantization(&self, tensors: &[PlannedTensor]) -> Option<Value> {
        let quantized =
            tensors.iter().filter_map(|p| Some((&p.tensor, Settings::of(&p.recipe()?.layout))));
        let mut weights = BTreeMap::<_, u64>::new();
        for (tensor, settings) in quantized.clone() {
            *weights.entry(settings).or_default() += tensor.elements();
        }
        let (usual, _) = weights.into_iter().max_by_key(|&(_, count)| count)?;
        let mut entries = json!(usual);
        for (tensor, settings) in quantized.filter(|&(_, settings)| settings != usual) {
            entries[module(tensor)] = json!(settings);
        }
        if let Some(own) = entries.get(EMBEDDING).filter(|_| self.copies_head).cloned() {
            entries[HEAD] = own;
        }
        Some(entries)
    }

    fn packing(&self) -> folder::PackedArrays {
        if self.copies_head { arrays_with_head } else { arrays }
    }
}

fn module(tensor: &Tensor) -> &str {
    tensor.name.trim_end_matches(".weight")
}

fn arrays(index: usize, tensor: &Tensor, layout: &Layout) -> Vec<Array> {
    let array = |(part, name, dtype, shape)| Array {
        name: format!("{}.{name}", module(tensor)),
        dtype,
        shape,
        content: Content::Tensor(index, part),
    };
    mlx::parts(layout, &tensor.shape).into_iter().map(array).collect()
}

fn arrays_with_head(index: usize, tensor: &Tensor, layout: &Layout) -> Vec<Array> {
    let mut all = arrays(index, tensor, layout);
    if module(tensor) == EMBEDDING {
        all.extend(arrays(index, &Tensor { name: HEAD.into(), ..tensor.clone() }, layout));
    }
    all
}

impl Target for Mlx {
    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        let needs_precision = tensor.dtype == Dtype::F32
            && PRECISE.iter().any(|ending| tensor.name.ends_with(ending));
        match scheme.float() {
            Some(_) if needs_precision && !is_by_rule => (Action::Keep, Some(Reason::Sensitive)),
            Some(float) if float.dtype() != tensor.dtype || tensor.is_quantized() => {
                (Action::Convert(float), is_by_rule.then_some(Reason::Rule))
            }
            Some(_) => (Action::Keep, Some(Reason::SameType)),
            None if tensor.shape.len() < 2 => self.keep_for(tensor, Reason::OneDimensional),
            None => {
                let carried = self.carried(tensor, scheme, is_by_rule);
                let (action, reason) =
                    carried.unwrap_or_else(|| self.quantize(tensor, scheme, is_by_rule));
                (action, reason.or(is_by_rule.then_some(Reason::Rule)))
            }
        }
    }

    fn keep(&self, tensor: &Tensor) -> Decision {
        self.keep_for(tensor, Reason::Rule)
    }

    fn choices(&self, tensor: &Tensor, _: &Action) -> Vec<Action> {
        self.request.ladder(self, tensor)
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        folder::tensor_bytes(tensor, action, self.packing())
    }

    /// mlx-lm fuses no layers, so each tensor may have a scheme of its own.
    fn budget_unit<'t>(&self, _: &'t PlannedTensor) -> Option<(&'t str, usize)> {
        None
    }

    fn place(&self, _: &ModelSpec, weight: WeightId) -> Place {
        self.places[weight].clone()
    }

    fn check(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        let message = "mlx-lm will not load a model that lacks a tensor";
        let dropped = dropped_by_rule(tensors);
        if !dropped.is_empty() {
            findings.mark_unsupported(Runtime::Mlx, message);
        }
        findings.warn_of("dropped_weights", message, dropped);
        let replaced = names_where(tensors, |planned| planned.reason == Some(Reason::SmallWeights));
        let problem =
            "nvfp4 has no global scale in MLX, and some tensors' weights are too small for it";
        if self.request.options.strict && !replaced.is_empty() {
            let message = format!("{problem}; `strict` refuses another scheme, so use int4");
            findings.block_for(Fault::StrictFallback, message, replaced);
        } else {
            findings.warn_of("fallback", format!("{problem}, so they take int4"), replaced);
        }
    }

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        let describe = |_: &_| Ok([("format".into(), "mlx".into())].into());
        let mut files = folder::shards(tensors, &self.request, self.packing(), &[], describe)?;
        let mut config = self.config.clone();
        if let Some(entries) = self.quantization(tensors) {
            config["quantization_config"] = entries.clone();
            config["quantization"] = entries;
        }
        let config = Some(json::to_pretty_bytes(&config));
        files.extend(folder::side_files(&self.request.checkpoint, config));
        Ok(files)
    }
}
