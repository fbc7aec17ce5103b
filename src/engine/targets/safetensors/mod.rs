//! quantd's own layout in safetensors files, which takes any model.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::any_model::AnyModel;
use super::{Request, Target, compressed, folder};
use crate::engine::base::error::Result;
use crate::engine::base::{Reason, json};
use crate::engine::checkpoint::{CONFIG, guard, side_files};
use crate::engine::containers::packed;
use crate::engine::options::{Options, Scheme};
use crate::engine::recipe::presets::{self, Fit};
use crate::engine::recipe::{Action, Decision, Findings, OutputFile, PlannedTensor, Recipe};
use crate::engine::spec::Purpose;
use crate::engine::tensor::{Codes, Coding, Tensor};

struct Safetensors(Arc<Request>);

pub fn open(
    request: Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    request.warn_of_gguf_metadata(findings);
    request.warn_of_burn_scalars(findings);
    request.check_tokenizer(findings)?;
    let tensors = request.checkpoint.tensors.clone();
    Ok((Box::new(Safetensors(request)), tensors))
}

impl Safetensors {
    /// The layout takes the release's own groups and type of scale.
    fn carried(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Option<Decision> {
        let adapt = |Recipe { scheme, layout, .. }: &mut Recipe, codes: &Codes, is_free: bool| {
            let Coding { value, scale, zero_point, .. } = codes.coding;
            if scheme.is_integer()
                && value.minifloat().is_none()
                && value.bits() == layout.value.bits()
            {
                layout.value = value;
                layout.zero_point |= is_free && zero_point;
                if is_free || self.0.options.group_size.is_none() {
                    layout.block[1] = codes.group.min(layout.columns());
                }
            }
            if scale.bits() > 8 && layout.scale.bits() > 8 {
                layout.scale = scale;
            }
        };
        // Codes lose nothing, so an embedding or a head needs no more bits than it came with.
        let quantize = |scheme| self.quantize(tensor, scheme, true);
        self.0.carried(tensor, (scheme, is_by_rule), quantize, adapt)
    }
}

impl AnyModel for Safetensors {
    const REGROUPS: bool = true;

    fn request(&self) -> &Request {
        &self.0
    }

    fn fit(&self, scheme: Scheme, tensor: &Tensor, options: &Options) -> Option<Fit> {
        let matrix = match tensor.shape[..] {
            // A stack is treated as one tall matrix, so each expert's rows get their own scales.
            [experts, rows, cols] if self.0.purpose(tensor) == Some(Purpose::Linear) => {
                [experts * rows, cols]
            }
            _ => presets::matrix_shape(tensor),
        };
        presets::fit(scheme, tensor, matrix, options, |recipe, _| Fit { recipe, adjusted: false })
    }
}

impl Target for Safetensors {
    fn needs_explicit_rule(&self, tensor: &Tensor) -> bool {
        self.request().holds_statistics(tensor)
    }

    fn cast_needs_explicit_rule(&self) -> bool {
        false
    }

    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        self.0.decide(tensor, scheme, is_by_rule, || {
            let carried = self.carried(tensor, scheme, is_by_rule);
            carried.unwrap_or_else(|| self.quantize(tensor, scheme, is_by_rule))
        })
    }

    fn keep(&self, tensor: &Tensor) -> Decision {
        self.0.keep(tensor, Reason::Rule)
    }

    fn choices(&self, tensor: &Tensor, _: &Action) -> Vec<Action> {
        self.0.ladder(self, tensor)
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        folder::tensor_bytes(tensor, action, packed::arrays)
    }

    /// Tensors that share their storage and their scheme share their codes too.
    fn link(&mut self, tensors: &mut [PlannedTensor], _: &mut Findings) {
        let quantized = tensors.iter().filter(|planned| planned.tensor.tied_to.is_none());
        let layouts: HashMap<_, _> = quantized
            .filter_map(|p| {
                Some(((p.tensor.file, p.tensor.name.clone()), p.recipe()?.layout.clone()))
            })
            .collect();
        for planned in tensors {
            let first = planned
                .tensor
                .tied_to
                .clone()
                .and_then(|name| layouts.get(&(planned.tensor.file, name)));
            if first.is_some() && first == planned.recipe().map(|recipe| &recipe.layout) {
                planned.action = Action::Tie;
                planned.reason = Some(Reason::Tied);
                planned.output_bytes = 0;
                planned.choices.clear();
            }
        }
    }

    fn check(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        compressed::check_own_layout(&self.0, tensors, findings);
    }

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        let mut files = folder::shards(tensors, &self.0, packed::arrays, &[], layout_metadata)?;
        files.extend(compressed::side_files(&self.0, tensors, config_file(&self.0, tensors)?));
        Ok(files)
    }
}

/// Returns `None` if the input's `config.json` can be copied unchanged.
fn config_file(request: &Request, tensors: &[PlannedTensor]) -> Result<Option<Vec<u8>>> {
    let checkpoint = &request.checkpoint;
    let plain = folder::config_without_quantization(checkpoint);
    let notice = if tensors.iter().any(PlannedTensor::is_quantized) {
        checkpoint.is_for_transformers().then(|| guard::OWN_LAYOUT.to_owned())
    } else if checkpoint.has_setting("model_type") {
        let check = |findings: &mut _| compressed::check_own_layout(request, tensors, findings);
        compressed::why_guarded(check).map(|reason| guard::notice(&reason))
    } else {
        None
    };
    let Some((file, notice)) = side_files::find(&checkpoint.side_files, CONFIG).zip(notice) else {
        return Ok(plain);
    };
    let plain = plain.map_or_else(|| side_files::read_whole(file), Ok)?;
    Ok(Some(guard::guarded(&json::decode_text(&plain)?, &notice).into_bytes()))
}

fn layout_metadata(tensors: &[PlannedTensor]) -> Result<BTreeMap<String, String>> {
    let quantized = tensors.iter().filter_map(|planned| {
        let recipe = planned.recipe()?;
        Some((&planned.tensor, recipe.scheme.to_string(), &recipe.layout))
    });
    let tied = tensors.iter().filter(|planned| matches!(planned.action, Action::Tie));
    packed::metadata(quantized, tied.map(|planned| &planned.tensor))
}
