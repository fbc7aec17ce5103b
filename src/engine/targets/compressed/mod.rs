//! compressed-tensors: a Hugging Face folder that vLLM and transformers load.
//!
//! A loader that misreads such a folder usually says nothing and runs with random weights, so most
//! of this module is about knowing what it will do.

mod checks;
mod config;
mod layout;
mod model;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub use checks::suggestion;

use self::model::{Model, Role, fusion_key, sibling_key};
use super::{Request, Target, folder, not_numbers};
use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::options::{Scheme, Treatment};
use crate::engine::recipe::presets::DEFAULT_GROUPS;
use crate::engine::recipe::{Action, Decision, Findings, OutputFile, PlannedTensor};
use crate::engine::tensor::Tensor;

struct CompressedTensors {
    request: Arc<Request>,
    /// One for all layers, which servers need.
    default_group: u64,
}

pub fn open(
    request: Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    request.warn_of_gguf_metadata(findings);
    request.warn_of_burn_scalars(findings);
    let target = CompressedTensors { request, default_group: DEFAULT_GROUPS[0] };
    let tensors = target.request.checkpoint.tensors.iter().cloned();
    let split = tensors.map(|tensor| target.model().split_experts(target.drop_if_tied(tensor)));
    let tensors = split.collect::<Result<Vec<_>>>()?.concat();
    Ok((Box::new(target), tensors))
}

impl CompressedTensors {
    fn model(&self) -> Model<'_> {
        Model(self.request.checkpoint.config.as_ref().unwrap_or(&Value::Null))
    }

    /// Loaders tie a head themselves.
    fn drop_if_tied(&self, tensor: Tensor) -> Tensor {
        let is_tied_head = tensor.tied_to.is_some()
            && self.model().role(&tensor) == Role::Untouchable(Reason::TiedHead)
            && self.model().setting("tie_word_embeddings") == true;
        Tensor { unwanted: tensor.unwanted.or(is_tied_head.then_some(Reason::TiedHead)), ..tensor }
    }

    fn quantize(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        match self.model().role(tensor) {
            Role::Untouchable(reason) => self.request.keep(tensor, reason),
            Role::Optional(reason) if !is_by_rule => self.request.keep(tensor, reason),
            Role::Linear | Role::Optional(_) => {
                let recipe =
                    layout::recipe(scheme, tensor, &self.request.options, self.default_group);
                (recipe.map_or(Action::Keep, |recipe| Action::Quantize(Arc::new(recipe))), None)
            }
        }
    }
}

impl Target for CompressedTensors {
    fn prepare(&mut self, tensors: &[Tensor], rules: &[Option<Treatment>]) {
        let options = &self.request.options;
        let narrowest = options.ladder().first().copied().unwrap_or(options.scheme);
        let is_grouped = |(tensor, rule): &(&Tensor, &Option<Treatment>)| {
            let treatment = rule.unwrap_or(Treatment::Scheme(narrowest));
            let Treatment::Scheme(scheme @ (Scheme::Int4 | Scheme::Int2)) = treatment else {
                return false;
            };
            tensor.unwanted.is_none()
                && not_numbers(tensor).is_none()
                && matches!(self.decide(tensor, scheme, rule.is_some()).0, Action::Quantize(_))
        };
        let grouped =
            Vec::from_iter(tensors.iter().zip(rules).filter(is_grouped).map(|(tensor, _)| tensor));
        self.default_group = checks::default_group(&grouped, options.tensor_parallel.unwrap_or(1));
    }

    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        self.request
            .decide(tensor, scheme, is_by_rule, || self.quantize(tensor, scheme, is_by_rule))
    }

    fn keep(&self, tensor: &Tensor) -> Decision {
        self.request.keep(tensor, Reason::Rule)
    }

    fn choices(&self, tensor: &Tensor, _: &Action) -> Vec<Action> {
        let mut choices = self.request.ladder(self, tensor);
        choices.retain(|action| {
            matches!(action, Action::Quantize(recipe) if checks::can_split(tensor, recipe, &self.request.options))
        });
        choices
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        folder::tensor_bytes(tensor, action, layout::arrays)
    }

    fn link(&mut self, tensors: &mut [PlannedTensor], _: &mut Findings) {
        link_siblings(tensors);
    }

    fn budget_unit<'t>(&self, planned: &'t PlannedTensor) -> Option<(&'t str, usize)> {
        fusion_key(&planned.tensor.name)
            .filter(|_| planned.is_quantized() || !planned.choices.is_empty())
    }

    fn check(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        let Request { checkpoint, options, .. } = &*self.request;
        checks::check(tensors, checkpoint.config.as_ref(), options, findings);
    }

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        let Request { checkpoint, options, .. } = &*self.request;
        let describe = |_: &_| Ok([("format".into(), "pt".into())].into());
        let mut files = folder::shards(tensors, &self.request, layout::arrays, describe)?;
        let config =
            checkpoint.config.as_ref().map(|config| config::config_file(config, tensors, options));
        files.extend(folder::side_files(checkpoint, config));
        Ok(files)
    }
}

/// The matrices that a server fuses share one global scale.
fn link_siblings(tensors: &mut [PlannedTensor]) {
    let mut families = HashMap::<_, Vec<usize>>::new();
    for (index, planned) in
        tensors.iter().enumerate().filter(|(_, planned)| planned.recipe().is_some())
    {
        if let Some(key) = sibling_key(&planned.tensor.name) {
            families.entry(key).or_default().push(index);
        }
    }
    for family in families.into_values().collect::<Vec<_>>() {
        family.iter().for_each(|&index| tensors[index].siblings = family.clone());
    }
}
